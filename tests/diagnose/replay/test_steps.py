"""A replay gives each step's values as the run had them, whatever the shape of its loops."""

import json
import shutil
import subprocess

import pytest
from diagnosing import CLI, LOOP, assert_refused, command, line_of, plain
from harness import ROOT, environment, reference, runs, train
from replaying import SHAPES, edit, needs_views, project, replay, rows

from rewriter.diagnose.replay.past import Start
from rewriter.diagnose.replay.stretches import divide
from rewriter.engine.selfcheck import reached
from rewriter.store import open_run, retention


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("shapes"), SHAPES)
    whole = reference(folder, every=2, DETRAIN_KEEP=50)
    return folder, whole, (folder / "steps.txt").read_text().split()


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


@pytest.mark.parametrize("jobs", [1, pytest.param(7, marks=needs_views)])
def test_each_step_has_its_row_in_order(finished, jobs):
    folder, _, logged = finished
    done = replay(folder, f"--jobs={jobs}", "--print", "w")
    assert rows(done) == [[str(step), value] for step, value in enumerate(logged, 1)]
    assert done.stdout.startswith("step\tw\n") and "30 steps to run" in done.stderr
    assert "matched the run's digests" in done.stderr and ("jobs" in done.stderr) == (jobs > 1)


@needs_views
def test_the_scripts_own_output_is_shown_once_across_jobs(finished):
    folder, whole, _ = finished
    assert replay(folder, "--jobs=5").stdout == whole.stdout.partition("\n@result")[0]


def test_a_new_log_line_gives_its_values_for_the_past(finished, copy):
    edit(copy, 'print("validated", epoch)', 'print("validated", epoch, w)')
    done = replay(copy, "--steps=8")
    said = [line for line in done.stdout.splitlines() if line and line[0] != "@"]
    assert said == [f"step {finished[2][7]}", f"validated 1 {finished[2][7]}"]
    assert "from the checkpoint at step 6: 2 steps to run" in done.stderr and "matched" in done.stderr


def test_an_edit_that_changes_the_run_is_told(copy):
    edit(copy, "w += random.random()", "w += 2 * random.random()")
    done = replay(copy, "--steps=7:9", "--print=w")
    assert len(rows(done)) == 3 and "step 7 differs from the run's in `w`" in done.stderr
    assert_refused(replay(copy, "--steps=7", DETRAIN_STRICT=1), "DETRAIN_STRICT")


def test_drawing_from_any_rng_does_no_harm_and_odd_values_stay_in_their_cells(finished):
    folder, _, logged = finished
    draws = "random.random() + own.random() + random.Random().random()"
    table = rows(replay(folder, "--print", draws, "--print", r"'a\tb\n\x1b[2J'", "--print", "w"))
    assert [row[2:] for row in table] == [[r"a\tb\n\x1b[2J", value] for value in logged]


def test_json_and_a_chart(finished, tmp_path):
    folder, _, logged = finished
    chart, odd = tmp_path / "chart.svg", "[float('nan'), '$\\t$'][batch]"
    done = replay(folder, "--steps=:2", "--json", "--print=w", "--print", odd, f"--plot={chart}")
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"step": 1, "values": {"w": float(logged[0]), odd: "nan"}},
        {"step": 2, "values": {"w": float(logged[1]), odd: "$\t$"}},
    ]
    assert "not finite from step 1" in chart.read_text()


@pytest.mark.parametrize(
    ("options", "line", "step"),
    [(["--steps=8"], "for batch", 8), (["--steps=9"], "for batch", 9), (["--until=w == {}"], "while count", 13)],
)
def test_the_debugger_opens_at_the_start_of_the_step(finished, options, line, step):
    folder, _, logged = finished
    line = line_of(folder / "train.py", line.replace("while ", "loop_while(")) + 1
    arguments = [*CLI, "replay", "--pdb", options[0].format(logged[step - 1]), "train.py"]
    done = subprocess.run(
        arguments, cwd=folder, env=environment(), input="p w, batch\nq\n", text=True, capture_output=True
    )
    assert done.returncode == 0 and f"train.py({line})<module>()" in done.stdout, done.stderr
    assert f"({logged[step - 2]}, {min(step - 1, 11) % 4})" in done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--steps=29:31"], "never reached step 31: it has 30 steps"),
        (["--steps=0:3"], "count from 1"),
        (["--run=absent"], "there is no run 'absent'"),
        (["--print=w +"], "not a Python expression"),
        (["--print=1 / (2 - batch)"], "`1 / (2 - batch)` raised at step 3: ZeroDivisionError"),
        (["--until=exit()"], "SystemExit"),
        (["--print=w", "--plot=absent/chart.png"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(finished, options, words):
    done = replay(finished[0], *options)
    assert_refused(done, words)
    assert "Traceback" not in done.stderr


def test_damaged_checkpoints_give_way_to_earlier_states(finished, copy):
    for file in runs(copy)[0].glob("checkpoints/*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    for options in ([], ["--in-place"]):
        done = replay(copy, *options, "--steps=7", "--print=w")
        assert rows(done) == [["7", finished[2][6]]] and "[damaged]" in done.stderr


@pytest.mark.parametrize(("how", "every"), [("kill", None), ("crash", 2), ("term", 2)])
def test_an_unfinished_run_is_replayed_as_far_as_it_came(finished, tmp_path, how, every):
    _, whole, logged = finished
    train(project(tmp_path, SHAPES), every=every, stop_at=whole.steps[14], how=how)
    done = replay(tmp_path, "--print=w")
    assert [value for _, value in rows(done)] == logged[:15] and "matched" in done.stderr
    assert_refused(replay(tmp_path, "--steps=16"), "never reached step 16")


def test_the_crash_that_ended_a_run_comes_again(finished, tmp_path):
    crash = {"stop_at": finished[1].steps[6], "how": "crash"}
    train(project(tmp_path, SHAPES), **crash)
    done = replay(tmp_path, "--print=w", **crash)
    assert len(rows(done)) == 7 and "MemoryError" in done.stderr and "in step 7, which is where" in done.stderr
    assert_refused(replay(tmp_path, "--steps=7", **crash), "exited with status 1 in step 7")


@pytest.mark.parametrize("ending", ["exit()", "1 / 0"])
def test_the_step_in_which_a_while_loop_ends_the_script_has_its_row(tmp_path, ending):
    train(project(tmp_path, f"n = 0\nwhile True:  # wrapped\n    n += 1\n    if n == 3:\n        {ending}\n"))
    done = replay(tmp_path, "--print=n")
    assert rows(done) == [[n, n] for n in "123"] and ("ZeroDivisionError" in done.stderr) == (ending == "1 / 0")


def test_an_expression_that_changes_the_run_is_refused(tmp_path):
    train(project(tmp_path, "import numpy\nw = numpy.ones(3)\nfor step in range(4):  # wrapped\n    w *= 0.9\n"))
    assert_refused(replay(tmp_path, "--print=w.fill(0)"), "an expression changed `w` at step 1")


def test_a_run_is_found_by_its_arguments_or_its_name_and_keeps_its_seed(tmp_path):
    script = LOOP.replace("lr = random.random(), 0.1", "lr = random.random(), float(__import__('sys').argv[1])")
    plain(tmp_path, script.replace("report.step(w)", "print(w)"))
    first = command(tmp_path, "run", "train.py", "0.1", DETRAIN_SEED="random", DETRAIN_RUN="first")
    second = command(tmp_path, "run", "train.py", "0.2")
    for whole, options, target in ((first, ["--run=first"], []), (second, [], ["0.2"])):
        table = rows(replay(tmp_path, *options, "--print=w", target=["train.py", *target]))
        assert [value for _, value in table] == whole.stdout.split()[:8]
    assert_refused(replay(tmp_path, target=["train.py", "0.3"]), "no run has these arguments")


def test_a_set_number_of_checkpoints_outlasts_the_run(finished):
    assert len(open_run(runs(finished[0])[0]).checkpoints()) > 14
    kept = []
    for number in range(1, 501):
        kept = retention.thin([number, *kept], 10)
    assert len(kept) == 12 and min(abs(number - 250) for number in kept) < 50


def test_stretches_are_as_even_as_the_checkpoints_allow():
    starts = [Start(step) for step in (95, 90, 55, 40, 10, 0)]
    assert [each[1:] for each in divide(starts, 12, 100, 2)] == [(12, 55), (56, 100)]
    assert [each[1:] for each in divide(starts, 12, 100, 9)] == [(12, 40), (41, 55), (56, 90), (91, 100)]
    assert divide(starts, 41, 41, 3) == [(Start(40), 41, 41)]


def test_the_stored_note_of_the_step_is_read():
    assert reached.read(ROOT / "fixtures/formats/reached-1") == (72, 73)
