import pytest
from harness import assert_resumes, project, reference, train

SCRIPT = """
import os, random, signal, sys, time
import report

w, lr, stop = 0.0, 0.1, False
{before}
try:
    for epoch in range(3):
        for step in range(5):
            grad = w - random.random()
            w -= lr * grad
            report.step(w)
            {inside}
        if stop:
            break
except KeyboardInterrupt:
    {interrupted}
{after}
report.result(w)
"""


def script(before="", inside="pass", interrupted="raise", after=""):
    return SCRIPT.format(before=before, inside=inside, interrupted=interrupted, after=after)


def stop_and_resume(tmp_path, source, how, at=7, **options):
    folder = project(tmp_path, source)
    whole = reference(folder, **options)
    return whole, train(folder, stop_at=whole.steps[at - 1], how=how, **options), train(folder, **options)


@pytest.mark.parametrize("every", [100, None, "1h"])
def test_sigterm_loses_no_step_and_ends_the_process(tmp_path, every):
    _, runs = assert_resumes(tmp_path, script(), (1, 7), every=every, how="term")
    assert [run.status for run in runs] == [-15, -15, 0]


def test_the_scripts_own_handler_decides_and_its_flag_is_not_saved(tmp_path):
    handler = "def handle(*_):\n    global stop\n    stop = True\n"
    handler += "assert signal.signal(signal.SIGTERM, handle) == signal.SIG_DFL"
    whole, first, second = stop_and_resume(tmp_path, script(before=handler), "term", every=1)
    assert (first.status, first.steps) == (0, whole.steps[:10])
    assert (second.steps, second.result) == (whole.steps[7:], whole.result)


def test_an_ignored_sigterm_saves_and_training_goes_on(tmp_path):
    source = script(before="signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    whole, first, _ = stop_and_resume(tmp_path, source, "term", every=100)
    assert (first.status, first.result) == (0, whole.result)
    assert "saved at step 7" in first.stderr


def test_a_notice_that_the_script_handles_saves_first(tmp_path):
    before = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))"
    inside = "(epoch, step) == (1, 2) and not os.path.exists('once')"
    inside += " and (os.mkfifo('once'), signal.raise_signal(signal.SIGUSR1))"
    folder = project(tmp_path, script(before=before, inside=inside))
    first, second = train(folder, every=100), train(folder, every=100)
    assert (first.status, len(first.steps), len(second.steps)) == (0, 8, 7)


def test_outside_a_loop_sigterm_acts_at_once_and_the_training_is_not_done_again(tmp_path):
    after = "if 'STOP' in os.environ:\n    os.kill(os.getpid(), signal.SIGTERM)\n    time.sleep(30)"
    folder = project(tmp_path, script(after=after))
    whole = reference(folder)
    assert train(folder, STOP=1, timeout=25).status == -15
    second = train(folder)
    assert (second.steps, second.result) == ([], whole.result)


def test_sigterm_in_the_step_that_breaks_out_of_a_while_loop(tmp_path):
    source = """
        import random, time, report
        w, lr = 0.0, 0.1
        while True:
            grad = w - 1
            w -= lr * grad
            report.step(w)
            if w > 0.3:
                break
        report.result(w)
        time.sleep(2)
    """
    folder = project(tmp_path, source)
    whole = reference(folder)
    assert train(folder, stop_at=whole.steps[-1], how="term").status == -15


@pytest.mark.parametrize(("interrupted", "status"), [("raise", -2), ("print('stopped early')", 0)])
def test_ctrl_c_behaves_as_it_did_and_leaves_the_run_unfinished(tmp_path, interrupted, status):
    whole, first, second = stop_and_resume(tmp_path, script(interrupted=interrupted), "int", every=3)
    assert (first.status, len(first.steps)) == (status, 7)
    assert (second.steps, second.result) == (whole.steps[6:], whole.result)


@pytest.mark.parametrize(
    ("ending", "finished"),
    [("sys.exit()", True), ("sys.exit(3)", False), ("raise SystemExit(0)", True), ("1 / 0", False)],
)
def test_only_a_script_that_ends_normally_is_finished(tmp_path, ending, finished):
    folder = project(tmp_path, script(after=ending))
    train(folder)
    assert len(train(folder).steps) == (15 if finished else 0)
