"""JAX, MXNet and Horovod may not be installed. Small packages that answer as their documented calls do stand in."""

import importlib.metadata
import json
import shutil
from collections import namedtuple

import pytest
from diagnosing import assert_refused, command, write

from rewriter.diagnose.doctor.storage import examine_folder

JAX = {
    "jaxlib/__init__.py": "__version__ = '0.4.30'\n",
    "jax/__init__.py": """
        from types import SimpleNamespace
        __version__ = "0.4.31"
        config = SimpleNamespace(jax_enable_x64=False, jax_default_prng_impl="threefry2x32")
        devices = lambda: [SimpleNamespace(platform="gpu", id=0, device_kind="Test GPU")]
        default_backend = lambda: "gpu"
        """,
}
MXNET = {
    "mxnet/__init__.py": """
        from types import SimpleNamespace as Of
        __version__ = "1.9.1"
        context = Of(num_gpus=lambda: 2)
        runtime = Of(Features=lambda: {"NCCL": Of(enabled=True), "CUDA": Of(enabled=True), "CUDNN": Of(enabled=False)})
        """
}


def horovod(version, extensions, **built):
    functions = "".join(f"def {name}_built(verbose=False): return {answer}\n" for name, answer in built.items())
    functions += f"def extension_available(name, verbose=False): return name in {extensions}\n"
    return {"horovod/__init__.py": f"__version__ = {version!r}\n", "horovod/common/util.py": functions}


def doctor(tmp_path, packages, *words, **env):
    outcome = command(tmp_path, "doctor", "--json", *words, PYTHONPATH=write(tmp_path / "site", packages), **env)
    assert outcome.status == 0, outcome.stderr
    report = json.loads(outcome.stdout)
    assert all(problem["problem"] and problem["remedy"] for problem in report["problems"])
    return {row["module"]: row for row in report["frameworks"]}, " ".join(map(str, report["problems"])), report


@pytest.mark.slow
def test_the_installed_frameworks(tmp_path):
    rows, problems, report = doctor(
        tmp_path, {}, "torch", "tensorflow", "keras", OMP_NUM_THREADS=1, MY_TOKEN="hush-hush"
    )
    assert [(row["status"], row["adapter"]) for row in rows.values()] == [("ok", "fits")] * 3, problems
    assert rows["torch"]["version"] == importlib.metadata.version("torch")
    assert rows["torch"]["built_with"]["Gloo"] is True and rows["torch"]["threads"]["intra-op"] == 1
    assert (rows["torch"]["devices"][0], rows["tensorflow"]["devices"][0]) == ("cpu", "cpu:0")
    assert rows["keras"]["built_with"] == {"backend": "tensorflow"}
    assert report["environment"]["OMP_NUM_THREADS"] == "1" and "hush-hush" not in json.dumps(report)
    assert not (tmp_path / ".detrain").exists()


def test_jax_and_mxnet(tmp_path):
    rows, problems, _ = doctor(tmp_path, JAX | MXNET, "jax", "mxnet", XLA_FLAGS=None)
    assert (rows["jax"]["version"], rows["jax"]["devices"]) == ("0.4.31", ["gpu:0 Test GPU"])
    assert rows["jax"]["adapter"] == "does not fit" and "xla_gpu_deterministic_ops" in problems
    assert rows["mxnet"]["devices"] == ["cpu", "gpu:0", "gpu:1"] and "MXNET_ENFORCE_DETERMINISM=1" in problems
    assert [rows["mxnet"]["built_with"][name] for name in ("NCCL", "cuDNN", "MPI")] == [True, False, None]


@pytest.mark.parametrize(
    ("package", "expected", "problem"),
    [
        (
            horovod("0.18.2", ["torch"], mpi=True, gloo=False, nccl=20708, ddl=False, mlsl=True),
            {"MPI": True, "NCCL": True, "DDL": False, "MLSL": True, "CCL": None, "PyTorch extension": True},
            "no adapter",
        ),
        (
            horovod("0.28.1", ["tensorflow"], mpi=False, gloo=False, nccl=0, ddl=False, ccl=True),
            {"NCCL": False, "MLSL": None, "CCL": True, "PyTorch extension": False, "TensorFlow extension": True},
            "neither MPI nor Gloo",
        ),
        (horovod("0.28.1", [], mpi=None, gloo=None), {"MPI": None, "MXNet extension": False}, "no framework extension"),
        ({"horovod/__init__.py": "__version__ = '0.15'\n"}, {"MPI": None, "PyTorch extension": None}, "no adapter"),
    ],
)
def test_horovod_tells_what_its_release_can(tmp_path, package, expected, problem):
    rows, problems, _ = doctor(tmp_path, package, "horovod")
    assert {name: rows["horovod"]["built_with"][name] for name in expected} == expected
    assert problem in problems


def test_a_crash_a_hang_and_a_broken_import_are_rows(tmp_path):
    packages = {
        "torch/__init__.py": "import os, signal\nos.kill(os.getpid(), signal.SIGKILL)\n",
        "tensorflow/__init__.py": "raise ImportError('libcudart.so: cannot open')\n",
        "mxnet/__init__.py": MXNET["mxnet/__init__.py"].replace("lambda: 2", "lambda: __import__('time').sleep(600)"),
    }
    rows, problems, _ = doctor(tmp_path, packages, "--timeout", "6", "torch", "tensorflow", "mxnet")
    assert [row["status"] for row in rows.values()] == ["crashed", "broken", "hung"]
    assert "killed by SIGKILL while being imported" in problems and "libcudart.so" in problems
    assert "while listing its devices" in problems and rows["mxnet"]["version"] == "1.9.1"


def test_an_adapter_that_does_not_fit_is_a_problem(tmp_path):
    rows, problems, _ = doctor(tmp_path, {"torch/__init__.py": "__version__ = '99.0'\n"}, "torch")
    assert (rows["torch"]["version"], rows["torch"]["adapter"]) == ("99.0", "does not fit")
    assert "upgrade detrain-rewrite" in problems


def test_the_table_names_each_problem_with_its_remedy(tmp_path):
    write(tmp_path, {"file": "", "jax.py": "open('ran', 'w')\n"})
    outcome = command(tmp_path, "doctor", "jax", CKPT_DIR=tmp_path / "file" / "runs", DETRAIN_SEED="lucky")
    lines = outcome.stdout.splitlines()
    assert outcome.status == 0 and not (tmp_path / "ran").exists() and any(line.startswith("JAX ") for line in lines)
    for subject, remedy in (("CKPT_DIR: cannot write", "another folder"), ("settings: DETRAIN_SEED", "whole number")):
        place = next(index for index, line in enumerate(lines) if line.startswith(f"problem: {subject}"))
        assert remedy in lines[place + 1]


def test_a_full_disk_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**7))
    folder = examine_folder(tmp_path / "not" / "yet")
    assert folder["writable"] and not folder["exists"] and "only 0.01 GB" in folder["problems"][0]["problem"]
    assert not list(tmp_path.iterdir())


def test_bad_input(tmp_path):
    assert_refused(command(tmp_path, "doctor", "theano"), "does not know")
