import json
import signal
import subprocess
import sys
import time

import harness
import launchers
import pytest
from diagnosing import CLI, LOOP, NUMPY, TENSORFLOW, TORCH, assert_refused, command, contents, line_of, plain, write


def verify(folder, *words, **options):
    outcome = command(folder, "verify", "--json", *words, **options)
    assert outcome.status in (0, 1), outcome.stderr
    verdict = json.loads(outcome.stdout)
    assert verdict["ok"] == (outcome.status == 0) == (verdict["difference"] is None)
    return verdict


def test_a_sound_script_passes_although_its_timers_differ(tmp_path):
    folder = plain(tmp_path, NUMPY)
    before, outcome = contents(folder), command(folder, "verify", "train.py")
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert "agree at each of 18 steps" in outcome.stdout and "resumed from step 10" in outcome.stdout
    assert "from the clock: began, took" in outcome.stdout
    assert len(outcome.stderr.splitlines()) == 4, "each run is announced"
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("fault", "check", "step", "source"),
    [
        ("clock", "repeat", 4, "time.perf_counter()"),
        ("entropy", "repeat", 4, "os.urandom(4)"),
        ("thread", "repeat", 4, "arrivals.append"),
        ("unsaved", "resume", 6, None),
    ],
)
def test_a_planted_fault_is_found(tmp_path, fault, check, step, source):
    script = plain(tmp_path, NUMPY) / "train.py"
    found = verify(tmp_path, "--steps", "8", "train.py", "--fault", fault)["difference"]
    assert (found["check"], found["step"], found["variable"]) == (check, step, "noise")
    assert (found["operation"]["file"], found["operation"]["line"]) == ("train.py", line_of(script, "error = "))
    assert found["cause"]["kind"] == fault
    assert found["cause"]["line"] == line_of(script, source) if source else "`hasher`" in found["cause"]["text"]


@pytest.mark.slow
def test_pytorch_passes_and_its_saved_model_stays(tmp_path):
    folder = write(plain(tmp_path, TORCH), {"last.pt": "the user's model"})
    before = contents(folder)
    assert verify(folder, "--steps", "9", "train.py")["resumed_from"] == 5
    assert contents(folder) == before


@pytest.mark.slow
def test_pytorch_names_the_operation(tmp_path):
    script = plain(tmp_path, TORCH) / "train.py"
    outcome = command(tmp_path, "verify", "--steps", "4", "train.py", "--fault")
    assert outcome.status == 1 and "two runs differ at step 3" in outcome.stdout
    assert "variable      shift (" in outcome.stdout and "model.head.weight" in outcome.stdout
    assert f"aten.add.Tensor at train.py:{line_of(script, 'x + shift')}" in outcome.stdout
    assert f"os.urandom(3) at train.py:{line_of(script, 'os.urandom')}" in outcome.stdout


@pytest.mark.slow
def test_tensorflow_passes_and_leaves_no_files(tmp_path):
    folder = write(plain(tmp_path, TENSORFLOW), {"saved/state-1.index": "the user's", "saved/checkpoint": "theirs too"})
    before = contents(folder)
    assert verify(folder, "--steps", "8", "train.py")["resumed_from"] == 5
    assert contents(folder) == before


def test_an_instrumented_scripts_unfinished_run_is_left_to_resume(tmp_path):
    folder = harness.project(tmp_path, LOOP, "--seed", "random")
    killed = harness.train(folder, every=1, stop_at=harness.train(folder, DETRAIN_SEED=5).steps[4], DETRAIN_SEED=5)
    before = contents(folder)
    assert verify(folder, "train.py", DETRAIN_RESUME="never", DETRAIN_DISABLE=1)["ok"]
    assert contents(folder) == before
    assert killed.status and harness.train(folder, every=1, DETRAIN_SEED=5).resumed


def test_a_seed_from_the_clock_shows_before_the_first_step(tmp_path):
    folder = plain(tmp_path, "import random, time\nrandom.seed(time.time_ns())\n" + LOOP)
    found = verify(folder, "--steps", "3", "train.py")["difference"]
    assert (found["step"], found["cause"]["kind"], found["cause"]["line"]) == (0, "clock", 2)


def test_a_value_that_trains_nothing_counts_unless_it_is_ignored(tmp_path):
    folder = plain(
        tmp_path, "import os\nsalts = []\n" + LOOP.replace("    grad", "    salts.append(os.urandom(8))\n    grad")
    )
    found = verify(folder, "--steps", "3", "train.py")["difference"]
    assert (found["step"], found["variable"], found["cause"]["kind"]) == (1, "salts[0]", "entropy")
    assert verify(folder, "--steps", "3", "--ignore", "sal*", "--", sys.executable, "train.py")["ok"]


def test_state_that_hides_in_a_library_is_found_by_the_resume(tmp_path):
    counting = "    json.calls = getattr(json, 'calls', 0) + 1\n    grad = json.calls + w"
    folder = plain(tmp_path, "import json\n" + LOOP.replace("    grad = w", counting))
    found = verify(folder, "train.py")["difference"]
    assert (found["check"], found["step"], found["variable"], found["cause"]["kind"]) == (
        "resume",
        6,
        "grad",
        "unsaved",
    )


def test_a_resumed_run_that_fails_is_a_finding(tmp_path):
    loop = LOOP.replace("    grad", "    json.ready = step == 0 or json.ready\n    grad")
    found = verify(plain(tmp_path, "import json\n" + loop), "train.py")["difference"]
    assert found["check"] == "resume" and "has no attribute 'ready'" in found["mishap"]


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("raise OSError('no data')\n" + LOOP, [], "no data"),
        (LOOP.replace("range(8)", "range(1)"), [], "a resume needs 2"),
        ("print(1)\n", [], "no training loop found"),
        (LOOP, ["--steps", "1"], "--steps 2 or more"),
    ],
)
def test_what_cannot_be_verified_is_an_error(tmp_path, script, words, message):
    before = contents(plain(tmp_path, script))
    assert_refused(command(tmp_path, "verify", *words, "train.py"), message)
    assert contents(tmp_path) == before


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


STALLS = "import time\nopen('log.txt', 'w').write('new')\n" + LOOP.replace("    grad", "    time.sleep(60)\n    grad")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_verification_puts_the_files_back(tmp_path, number):
    before = contents(write(plain(tmp_path, STALLS), {"log.txt": "old"}))
    with subprocess.Popen([*CLI, "verify", "train.py"], cwd=tmp_path, env=harness.environment()) as process:
        wait_for(lambda: (tmp_path / "log.txt").read_text() == "new")
        process.send_signal(number)
    assert process.returncode == 130 and contents(tmp_path) == before


def test_it_will_not_run_beside_a_live_run_of_the_script(tmp_path):
    folder = harness.project(tmp_path, STALLS)
    with subprocess.Popen(harness.PYTHON, cwd=folder, env=harness.environment()) as process:
        try:
            wait_for((folder / "log.txt").exists)
            assert_refused(command(folder, "verify", "train.py"), "is running now")
        finally:
            process.kill()


def test_ranks_under_a_launcher_are_verified_together(tmp_path):
    verdict = verify(plain(tmp_path, f"{launchers.ENGINES}/plain"), "--steps", "6", "--", *launchers.ranks(2))
    assert (verdict["ok"], verdict["ranks"], verdict["resumed_from"]) == (True, 2, 4), verdict
