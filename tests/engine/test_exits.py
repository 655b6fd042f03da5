"""A loop that is left by `break` or `return` is not trained again."""

import sys
import textwrap

import pytest
from harness import project, reference, runs, train

from rewriter.store import open_run

HEAD = """
import contextlib, itertools, os, random, signal, sys
import report

class Net:
    w, modes = 0.0, []

    def learn(self):
        grad = self.w - random.random()
        self.w -= 0.1 * grad
        report.step(self.w)
        return self.w

@contextlib.contextmanager
def evaluating():
    net.modes.append("in")
    yield
    net.modes.append("out")

net, last = Net(), int(sys.argv[1]) if sys.argv[1:] else 7
"""
TAIL = """
if os.path.exists(os.path.join(os.path.dirname(__file__), "..", "crash")):
    raise RuntimeError("in the evaluation")
report.result(net.w, net.modes, random.random(), got)
"""
SHAPES = {
    "while": """
        got = 0
        while True:  # train
            net.learn()
            got += 1
            if got == last:
                break
    """,
    "for": """
        for got in itertools.count(1):  # train
            net.learn()
            if got == last: break
    """,
    "with and finally": """
        def main():
            step = 0
            while True:  # train
                try:
                    step += 1
                    net.learn()
                    with evaluating():
                        if step == last:
                            break
                finally:
                    net.modes.append(step)
        got = main()
    """,
    "except": """
        source = iter(range(last))
        while True:  # train
            try:
                got = next(source)
            except StopIteration:
                break
            net.learn()
    """,
    "else": """
        for step, (a, b) in enumerate(zip(range(99), range(99))):  # train
            net.learn()
            if step + 1 == last:
                got = "early", a
                break
        else:
            got = "late"
    """,
    "return": """
        def main():
            for step in range(99):  # train
                best = net.learn()
                if step + 1 == last:
                    net.modes.append("done")
                    return best + random.random()
            return "late"
        got = main()
    """,
    "return on one line of a while": """
        def main():
            step = 0
            while step < 99:  # train
                if step == last: return step + random.random()
                step += 1
                net.learn()
        got = main()
    """,
    "return from an inner loop": """
        def main():
            step = 0
            for epoch in range(99):  # train
                for _ in range(3):  # train
                    step += 1
                    net.learn()
                    if step == last:
                        return epoch
        got = main()
    """,
    "two breaks": """
        got = 0
        for epoch in range(99):  # train
            for _ in range(3):  # train
                got += 1
                net.learn()
                if got >= last:
                    break
            if got >= last:
                break
    """,
}


def made(tmp_path, body, instrument=True):
    source = HEAD + textwrap.dedent(body) + TAIL
    lines = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# train")]
    flags = [f"--loop={tmp_path / 'project/train.py'}:{line}" for line in lines]
    return project(tmp_path / "project", source, *flags, instrument=instrument), flags


def crash_and_resume(tmp_path, folder, **options):
    (tmp_path / "crash").touch()
    first = train(folder, **options)
    (tmp_path / "crash").unlink()
    assert "in the evaluation" in first.stderr and not first.warnings, first.stderr
    return train(folder, **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_crash_after_the_loop_trains_nothing_again(tmp_path, shape):
    folder, _ = made(tmp_path, SHAPES[shape])
    plain = reference(folder, every=1000)
    resumed = crash_and_resume(tmp_path, folder, every=None)
    assert (resumed.steps, resumed.result, resumed.warnings) == ([], plain.result, []), resumed.stderr


@pytest.mark.parametrize("shape", ["while", "return"])
def test_run_does_the_same_with_no_file_touched(tmp_path, shape):
    folder, flags = made(tmp_path, SHAPES[shape], instrument=False)
    command = (sys.executable, "-m", "rewriter", "run", *flags, "train.py")
    whole = reference(folder, command=command)
    resumed = crash_and_resume(tmp_path, folder, command=command)
    assert (resumed.steps, resumed.result) == ([], whole.result), resumed.stderr


@pytest.mark.parametrize("every", [3, None])
@pytest.mark.parametrize("shape", ["while", "return", "two breaks"])
def test_a_finished_run_is_extended_from_before_its_exit(tmp_path, shape, every):
    folder, _ = made(tmp_path, SHAPES[shape])
    whole = reference(folder, "12", every=every)
    reference(folder, every=every)
    longer = train(folder, "12", every=every, DETRAIN_RESUME="last")
    assert longer.result == whole.result and longer.steps == whole.steps[-len(longer.steps) :], longer.stderr
    assert len(longer.steps) <= (6 if every else 12)


def test_the_last_checkpoint_is_of_the_last_step(tmp_path):
    folder, _ = made(tmp_path, SHAPES["while"])
    reference(folder)
    assert open_run(runs(folder)[0]).checkpoints()[0].meta["step"] == 7


def test_a_return_that_no_jump_can_reach_goes_on_from_the_last_checkpoint(tmp_path):
    body = """
        def main():
            for step in range(99):  # train
                net.learn()
                with evaluating():
                    if step + 1 == last:
                        return step
        got = main()
    """
    folder, _ = made(tmp_path, body)
    whole = reference(folder)
    resumed = crash_and_resume(tmp_path, folder)
    assert (resumed.steps, resumed.result) == (whole.steps[5:], whole.result)
    assert "going back to step 5" in resumed.stderr
    assert open_run(runs(folder)[0]).checkpoints()[0].meta["step"] == 7, "export would give stale weights"


BY_THE_CLOCK = """
    import time
    began = time.monotonic()
    for got in range(12):  # train
        net.learn()
        if got == 6 and time.monotonic() - began > (-1 if os.path.exists("../crash") else 1e9):
            break
    if got < 11:
        sys.exit(99)
"""


def test_a_script_that_stops_by_the_clock_and_asks_to_be_requeued_trains_on(tmp_path):
    folder, _ = made(tmp_path, BY_THE_CLOCK)
    whole = reference(folder)
    (tmp_path / "crash").touch()
    assert train(folder).status == 99
    (tmp_path / "crash").unlink()
    resumed = train(folder)
    assert (resumed.steps, resumed.result) == (whole.steps[5:], whole.result), resumed.stderr


def test_a_branch_that_stops_by_the_clock_trains_on_and_leaves_its_source_alone(tmp_path):
    folder, _ = made(tmp_path, BY_THE_CLOCK)
    whole = reference(folder)
    train(folder, every=1, stop_at=whole.steps[3], how="term")
    (source,) = (run for run in map(open_run, runs(folder)) if run.record["state"] == "unfinished")
    older = source.checkpoints()[1].path
    (tmp_path / "crash").touch()
    assert train(folder, DETRAIN_RESUME=older).status == 99
    (tmp_path / "crash").unlink()
    resumed = train(folder, DETRAIN_RESUME=older)
    assert (resumed.steps, resumed.result) == (whole.steps[5:], whole.result), resumed.stderr
    assert open_run(source.folder).record == source.record


def test_a_break_that_ctrl_c_caused_is_not_the_end_of_the_training(tmp_path):
    body = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for got in range(last):  # train
            try:
                net.learn()
            except KeyboardInterrupt:
                break
    """
    folder, _ = made(tmp_path, body)
    whole = reference(folder, every=2)
    train(folder, every=2, stop_at=whole.steps[2], how="int")
    resumed = train(folder, every=2)
    assert (resumed.steps, resumed.result) == (whole.steps[2:], whole.result)
