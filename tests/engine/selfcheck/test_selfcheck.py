import json
import textwrap

import pytest
from harness import ROOT, project, runs, train
from launchers import ranks

from rewriter.cli.runs import self_check
from rewriter.engine.selfcheck.log import DigestLog
from rewriter.record import events
from rewriter.store import open_run

# `hidden` stands for state that nothing can save.
HEAD = """
import os, random, signal, threading, time
import numpy as np
import report
hidden = lambda: int.from_bytes(os.urandom(4), "little") / 2**32 * float(os.environ.get("NOISE", 1))

def die(step):
    if os.path.exists("die") and step == 11:
        os.unlink("die")
        time.sleep(0.5 * ("RANK" in os.environ))
        [thread.join() for thread in threading.enumerate() if thread.name == "detrain-writer"]
        os.killpg(int(os.environ.get("REPORT_GROUP") or os.getpgrp()), signal.SIGKILL)
"""
PLAIN = """
    w = np.zeros(3)
    for step in range(16):
        die(step)
        w -= 0.1 * (w - hidden())
"""
SHAPES = {
    "`w`": PLAIN,
    "`model.w`": """
        class Model:
            def __init__(self):
                self.w = np.zeros(300_000)
            def learn(self):
                loss = hidden()
                self.w -= 0.1 * (self.w - loss)
        model = Model()
        for step in range(16):
            die(step)
            model.learn()
    """,
    "`params['w'][*]`": """
        def main():
            params = {"w": [np.zeros(2), np.zeros(3)]}
            for step in range(16):
                die(step)
                params["w"][1] += hidden()
        main()
    """,
    "`table`": """
        table = np.zeros((100_000, 8))
        for step in range(16):
            die(step)
            table[1000 + step] -= hidden()
    """,
    "`v`": """
        v = np.zeros(3)
        for step in range(16):
            die(step)
            v += time.time_ns() % 999_983
    """,
    "`total`": """
        total = 0.0
        for step in range(16):
            die(step)
            total += hidden()
    """,
    "the global RNG of numpy": """
        for step in range(16):
            die(step)
            np.random.rand(int(1e6 * hidden()))
    """,
    "`rng.bit_generator`": """
        rng = np.random.default_rng()
        for step in range(16):
            die(step)
            rng.random(1 + int(1e6 * hidden()))
    """,
}


def killed(folder, body, **options):
    """Leave a run that saved at step 8 and died in step 12."""
    script = HEAD + textwrap.dedent(body)
    lines = [number for number, line in enumerate(script.splitlines(), 1) if "for step in" in line]
    project(folder, script, *(f"--loop={folder / 'train.py'}:{line}" for line in lines))
    (folder / "die").touch()
    assert train(folder, every=8, DETRAIN_OUTPUTS=0, **options).status != 0
    return lambda **more: train(folder, every=8, DETRAIN_OUTPUTS=0, **options, **more)


def outcome(folder):
    return self_check(open_run(runs(folder)[-1]))


@pytest.mark.parametrize("name", SHAPES)
def test_a_resume_that_differs_names_the_step_and_the_variable(tmp_path, name):
    resumed = killed(tmp_path, SHAPES[name])()
    assert resumed.status == 0
    (warning,) = resumed.warnings
    assert f"step 9 differs from the interrupted run's in {name}," in warning and warning.endswith("[diverged]")
    assert outcome(tmp_path) == f"not exact: a resume diverged at step 9, in {name}"


def test_a_resume_that_matches_says_so(tmp_path):
    resumed = killed(tmp_path, PLAIN, NOISE=0)()
    assert not resumed.warnings and "the redone steps matched the interrupted run's, up to step 10" in resumed.stderr
    (event,) = events.read(runs(tmp_path)[0], "check")
    assert (event["outcome"], event["after"], event["steps"]) == ("matched", 8, [9, 10])
    assert outcome(tmp_path) == "the redone steps matched (1 of 1 resumes)"


def test_under_strict_it_is_an_error_each_time(tmp_path):
    resume = killed(tmp_path, PLAIN)
    for _ in range(2):
        resumed = resume(DETRAIN_STRICT=1)
        assert resumed.status == 2 and "[diverged; an error under DETRAIN_STRICT]" in resumed.stderr


def test_a_forced_change_is_expected_to_differ(tmp_path):
    resume = killed(tmp_path, PLAIN, NOISE=0)
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("hidden())", "hidden() - 1)"))
    resumed = resume(DETRAIN_RESUME="force")
    assert not resumed.warnings and "after the change that was forced" in resumed.stderr


def test_forcing_a_script_that_has_not_changed_hides_nothing(tmp_path):
    assert "[diverged]" in killed(tmp_path, PLAIN)(DETRAIN_RESUME="force").stderr


@pytest.mark.parametrize("content", [None, b"", b'\xff{"version": 1, "step"\n[1]\n{"version": 2, "step": 9}\n'])
def test_with_no_digests_it_says_that_nothing_was_compared(tmp_path, content):
    resume = killed(tmp_path, PLAIN)
    log = runs(tmp_path)[0] / "checks/rank0.jsonl"
    log.unlink() if content is None else log.write_bytes(content)
    resumed = resume()
    assert resumed.status == 0 and not resumed.warnings and "could not be checked" in resumed.stderr
    assert outcome(tmp_path) == "nothing could be compared (1 of 1 resumes)"


def timers(noise):
    source = (ROOT / "fixtures/scripts/selfcheck/timers.py").read_text()
    return source.replace("randn(3))", f"randn(3) + {noise})").replace("    with Stop", "    die(step)\n    with Stop")


def test_timers_and_meters_raise_no_alarm(tmp_path):
    resumed = killed(tmp_path, timers(0))()
    assert not resumed.warnings and "steps matched" in resumed.stderr
    assert "`table`" in resumed.stderr.partition("leaving aside")[2]


DRAWS_AHEAD = """
    from concurrent.futures import ThreadPoolExecutor

    def draw():
        time.sleep(0.05 * os.path.exists("die"))  # It ends after the step at first, and within it on a resume.
        return np.random.rand() + np.add(counts, rng.random(), out=counts).sum()

    pool, rng, counts = ThreadPoolExecutor(1), np.random.default_rng(0), np.zeros(3)
    {set_up}
    ahead = pool.submit(draw)
    for step in range(16):
        die(step)
        w -= 0.1 * ahead.result() + hidden()
        ahead = pool.submit(draw)
        time.sleep(0.01)
"""


def test_what_a_running_task_changes_raises_no_alarm(tmp_path):
    resumed = killed(tmp_path, DRAWS_AHEAD.format(set_up="w = np.zeros(3)"), NOISE=0)()
    assert resumed.resumed and not resumed.warnings, resumed.stderr


@pytest.mark.slow
def test_weights_are_compared_while_a_task_runs(tmp_path):
    set_up = "import torch; model = torch.nn.Linear(1, 1, bias=False); w = model.weight.data"
    (warning,) = killed(tmp_path, DRAWS_AHEAD.format(set_up=set_up))().warnings
    assert "step 9 differs from the interrupted run's in `model.weight`" in warning


def test_what_a_loop_over_a_set_leaves_behind_raises_no_alarm(tmp_path):
    body = """
        class Layer:
            def __init__(self, n):
                self.n, self.w = n, np.zeros(3)
            def __hash__(self):  # Like an address, it is another in the next process.
                return self.n * direction % 8
        direction = 1 if os.path.exists("die") else -1
        layers = [Layer(n) for n in range(1, 5)]
        decayed = set(layers)
        for step in range(16):
            die(step)
            for layer in decayed:
                change = layer.w * 0.1 + layer.n
                layer.w -= change
    """
    resumed = killed(tmp_path, body)()
    assert not resumed.warnings and "steps matched" in resumed.stderr


def test_timers_do_not_hide_a_divergence_beside_them(tmp_path):
    (warning,) = killed(tmp_path, timers("hidden()"))().warnings
    assert "in `w`, so" in warning


def test_the_stored_sample_is_read_and_the_log_stays_short(tmp_path):
    steps = DigestLog(ROOT / "fixtures/formats/checks-1", 0).read()
    assert list(steps) == [9, 10] and "module __main__||w" in steps[9]
    log = DigestLog(tmp_path, 0)
    for step in range(1000):
        log.append(step, steps[9], after=step // 10)
    lines = (tmp_path / "checks/rank0.jsonl").read_text().splitlines()
    assert 70 <= len(lines) <= 130 and json.loads(lines[-1])["step"] == 999
    assert [step for step in log.read() if step < 800] == list(range(10))  # A replay from set-up compares these.


@pytest.mark.slow
def test_a_devices_bytes_are_sampled_as_the_hosts_are():
    import torch

    from rewriter.adapters.torch.tensors import DEVICE, HOST

    storage, spans = torch.arange(100, dtype=torch.uint8).untyped_storage(), [(3, 5), (98, 100)]
    assert DEVICE.peek(storage, spans) == HOST.peek(storage, spans) == bytes([3, 4, 98, 99])


@pytest.mark.slow
@pytest.mark.parametrize("wrap", ["torch.nn.parallel.DistributedDataParallel", "fully_shard"])
def test_under_ddp_and_fsdp_with_the_loss_in_a_helper(tmp_path, wrap):
    body = f"""
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        model = {wrap}(torch.nn.Linear(3, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def learn():
            loss = (model(torch.randn(4, 3)) - hidden() * dist.get_rank()).pow(2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        for step in range(16):
            die(step if dist.get_rank() == 0 else 0)
            learn()
        dist.destroy_process_group()
    """
    resumed = killed(tmp_path, body, command=ranks(2, "torch"))()
    assert len(resumed.warnings) == 2 and all("step 9 " in w and ".weight`" in w for w in resumed.warnings)


@pytest.mark.slow
def test_inside_a_trainer(tmp_path):
    body = """
        import torch, lightning
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(3, 1)
            def training_step(self, batch, index):
                die(index)
                self.log("seconds", time.perf_counter())
                return (self.layer(batch) - hidden()).pow(2).mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(16, 3)))
    """
    (warning,) = killed(tmp_path, body)().warnings
    assert "step 9 " in warning and "layer.weight`" in warning
