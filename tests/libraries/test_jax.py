"""JAX, Optax and Flax, and Keras on JAX and on torch."""

import json

import ml_dtypes  # noqa: F401  # It teaches NumPy the name bfloat16.
import numpy as np
import pytest
from diagnosing import CLI
from harness import assert_resumes, project, runs, train
from launchers import free_port, ranks
from safetensors.numpy import load_file

from rewriter.cli.main import main

pytestmark = pytest.mark.libraries
SCRIPTS = "fixtures/scripts/jax"


def exported(folder, monkeypatch, *words):
    monkeypatch.chdir(folder)
    assert main(["checkpoints", "export", *words, "-o", "weights.safetensors"]) == 0
    return load_file(folder / "weights.safetensors")


def test_every_sort_of_array(tmp_path, monkeypatch):
    """The script reports each array's sharding, layout, weak type and so on, beside its values."""
    assert_resumes(tmp_path, f"{SCRIPTS}/sharded.py", [7], how="term")
    weights = exported(tmp_path / "broken", monkeypatch, "params")
    assert (weights["w"].dtype.name, weights["w"].shape) == ("bfloat16", (8, 6))
    assert weights["w"].tobytes() == np.load(tmp_path / "whole" / "w.npy").tobytes()
    # The frozen weights and the data, 384 KiB, are left to set-up.
    stored = [path.stat().st_size for path in runs(tmp_path / "broken")[0].rglob("*.safetensors")]
    assert 0 < max(stored) < 100_000


def test_linen(tmp_path, monkeypatch):
    _, (_, resumed) = assert_resumes(tmp_path, f"{SCRIPTS}/linen.py", [8], every=3)
    assert "matched" in resumed.stderr
    weights = exported(tmp_path / "broken", monkeypatch, "state")
    assert np.array_equal(weights["params.Dense_0.kernel"], np.load(tmp_path / "whole" / "kernel.npy"))
    assert "batch_stats.BatchNorm_0.mean" in weights and not any("opt_state" in name for name in weights)


def test_nnx(tmp_path, monkeypatch):
    assert_resumes(tmp_path, f"{SCRIPTS}/nnx_folds.py", [14], how="term")
    weights = exported(tmp_path / "broken", monkeypatch, "model")
    assert np.array_equal(weights["last.kernel"], np.load(tmp_path / "whole" / "kernel.npy"))
    assert "layers.1.mean" in weights and not any("rngs" in name for name in weights)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_fit(tmp_path, backend):
    """It stops on an epoch's last batch, and in the middle of a second `fit`."""
    assert_resumes(tmp_path, f"{SCRIPTS}/keras_fit.py", [6, 14], how="term", KERAS_BACKEND=backend)


DESCENT = """
import jax, jax.numpy as jnp, numpy as np
import report

rate = 0.1

@jax.jit
def step(w, x, given):
    return w - {rate} * jax.grad(lambda w: ((w - x) ** 2).sum())(w)

key, w = jax.random.key(0), jnp.zeros(3)
for epoch in range(3):
    for _ in range(3):
        key, sub = jax.random.split(key)
        gone = w
        w = step(w, jax.random.normal(sub, (3,)) + {noise}, rate)
        gone.delete()
        report.step(w)
    rate *= 0.5
report.result(w)
"""


def test_a_captured_value_that_changes_is_named(tmp_path):
    outcome = train(project(tmp_path, DESCENT.format(rate="rate", noise=0)), every=1)
    (warning,) = outcome.warnings
    assert outcome.status == 0 and "jax-retrace" in warning and "`rate`" in warning and "train.py:" in warning


def test_verify_passes_and_the_self_check_finds_what_is_not_saved(tmp_path):
    folder = project(tmp_path / "sound", DESCENT.format(rate="given", noise=0), instrument=False)
    verdict = train(folder, command=(*CLI, "verify", "train.py"), every=None)
    assert verdict.status == 0 and "warning" not in verdict.stderr, verdict.stdout + verdict.stderr

    folder = project(tmp_path / "noisy", DESCENT.format(rate="given", noise="NOISE").replace("rate = 0.1", NOISE))
    assert train(folder, every=4).status != 0
    resumed = train(folder, every=4)
    assert resumed.resumed and any("diverged" in line and "`w`" in line for line in resumed.warnings), resumed.stderr


NOISE = """
import os, signal, time
rate = 0.1
class Noise:
    '''It differs between processes, and ends the first one in its seventh step.'''
    calls = 0
    def __radd__(self, other):
        self.calls += 1
        if self.calls == 7 and not os.system("mkdir killed 2>/dev/null"):
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        return other + time.perf_counter() % 1
NOISE = Noise()
"""

FLAGS = """
import os
import jax
{own}
jax.devices()
print("@flags", os.environ.get("XLA_FLAGS"))
"""


@pytest.mark.parametrize(
    ("own", "env", "expected"),
    [
        ("--xla_cpu_enable_fast_math=false", {}, "--xla_cpu_enable_fast_math=false --xla_gpu_deterministic_ops=true"),
        ("--xla_gpu_deterministic_ops=false", {}, "--xla_gpu_deterministic_ops=false"),
        (None, {"DETRAIN_DETERMINISTIC": 0}, "None"),
    ],
)
def test_the_flag_for_gpus(tmp_path, own, env, expected):
    """An empty plug-in stands for CUDA's. XLA itself reads the flags, and would end the process on one it lacks."""
    plugin = tmp_path / "site" / "jax_plugins" / "xla_cuda_stand_in.py"
    plugin.parent.mkdir(parents=True)
    plugin.write_text("def initialize():\n    pass\n")
    script = FLAGS.format(own=f"os.environ['XLA_FLAGS'] = {own!r}" if own else "")
    folder = project(tmp_path / "work", script, "--seed-only")
    outcome = train(folder, PYTHONPATH=tmp_path / "site", XLA_FLAGS=None, **env)
    assert outcome.status == 0 and f"@flags {expected}\n" in outcome.stdout, outcome.stdout + outcome.stderr


def test_doctor(tmp_path):
    outcome = train(tmp_path, command=(*CLI, "doctor", "--json", "jax"), every=None)
    (row,) = json.loads(outcome.stdout)["frameworks"]
    assert (row["status"], row["adapter"], row["devices"]) == ("ok", "fits", ["cpu:0"]), outcome.stdout


RANKS = """
import os
import jax, numpy as np
import report

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", None)
address, rank = "127.0.0.1:" + os.environ["PORT"], int(os.environ["RANK"])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("rows",)), jax.P("rows"))
w = jax.make_array_from_callback((8, 2), rows, lambda index: np.arange(16.0, dtype="f").reshape(8, 2)[index])
for step in range(6):
    grads = [np.random.rand(2, 2).astype("f") for _ in w.addressable_shards]
    shards = [shard.data - 0.1 * grad for shard, grad in zip(w.addressable_shards, grads)]
    w = jax.make_array_from_single_device_arrays(w.shape, w.sharding, shards)
    report.step([np.array(shard.data) for shard in w.addressable_shards])
report.result([np.array(shard.data) for shard in w.addressable_shards])
"""


def test_an_array_that_spans_processes(tmp_path):
    assert_resumes(tmp_path, RANKS, [4], command=ranks(2), redo=4, PORT=free_port())
