"""A resumed set-up gets the first one's names and seeds, and the true clock for everything else."""

import copy
import datetime
import hashlib
import json
import os
import pickle
import shutil
import sys
import time

import pytest
from harness import ROOT, project, reference, runs, train
from launchers import ranks

from rewriter.determinism.readings import stored, timers
from rewriter.store import NewerFormat

STAMPED = "fixtures/scripts/readings/stamped.py"
SMALL = """
    import os, time
    import numpy as np
    import report

    out = f"runs/{time.time_ns()}"
    os.makedirs(out)
    print("@told", '{"folder":"%s"}' % out, flush=True)
    if os.path.exists("../stop"):
        os._exit(9)
    data = np.random.default_rng(time.time_ns()).normal(size=8)
    table = np.full(3, float(os.popen("cat ../table || echo 1").read()))
    w = np.zeros(1)
    for step in range(8):
        w -= 0.1 * data[step] * table[0]
        print("@told", '{"w":%r}' % float(w[0]), flush=True)
        report.step(step)
    report.result(1)
"""


def told(run, name):
    facts = (json.loads(line[6:]) for line in run.stdout.splitlines() if line.startswith("@told "))
    return [fact[name] for fact in facts if name in fact]


def digest(*values):
    """What `report.step` prints for plain values."""
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:16]


@pytest.fixture
def killed(tmp_path):
    folder = project(tmp_path / "project", SMALL)
    return folder, train(folder, every=2, stop_at=digest(4), how="crash")


def test_names_and_seeds_come_back_on_another_host_and_timers_do_not(tmp_path):
    whole = reference(project(tmp_path / "whole", STAMPED))
    folder = project(tmp_path / "broken", STAMPED)
    first = train(folder, every=1, stop_at=whole.steps[9], how="crash", TZ="AAA+12")
    script = (folder / "train.py").read_text()
    (folder / "train.py").write_text(script.replace("began = ", "# Moved down.\n\nbegan = "))
    (tmp_path / "sitecustomize.py").write_text("import socket\nsocket.gethostname = lambda: 'elsewhere'")
    launched = time.time()
    second = train(folder, every=1, TZ="BBB-12", PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT / 'fixtures/lib'}")

    assert (second.resumed, second.warnings, second.result) == (True, [], whole.result), second.stderr
    assert second.steps[-6:] == whole.steps[9:] and whole.steps[8] not in second.steps
    names = told(first, "folder")
    assert told(second, "folder")[:-1] == [*names[:5], names[6]]
    assert sorted(os.listdir(folder / "runs")) == sorted({*names, *told(second, "folder")})
    assert told(second, "w")[-6] == told(first, "w")[-1]
    for clock in ("start", "began", "logged", "now"):
        assert min(told(second, clock)) >= launched, clock
    assert told(second, "deadline")[0] >= launched + 3600
    assert max(told(second, "took")) <= time.time() - launched
    assert told(second, "pid") != told(first, "pid") and told(second, "key") != told(first, "key")
    kept = b"".join(path.read_bytes() for path in (folder / ".detrain").rglob("*") if path.is_file())
    assert told(first, "key")[0].encode() not in kept


def test_a_finished_run_trains_anew_with_new_readings(killed):
    folder, first = killed
    second, third = train(folder), train(folder)
    assert second.resumed and told(second, "folder") == told(first, "folder") != told(third, "folder")
    assert told(second, "w")[0] == told(first, "w")[4] != told(third, "w")[4]


def test_a_run_that_was_killed_in_set_up_keeps_its_folder(tmp_path):
    folder = project(tmp_path / "project", SMALL)
    (tmp_path / "stop").touch()
    first = train(folder)
    (tmp_path / "stop").unlink()
    second = train(folder)
    assert (first.status, second.status, told(second, "folder")) == (9, 0, told(first, "folder")), second.stderr
    assert len(os.listdir(folder / "runs")) == 1


def test_another_experiment_gets_a_folder_and_seed_of_its_own(killed):
    folder, first = killed
    (folder.parent / "table").write_text("-1")
    other = train(folder)
    assert other.status == 0 and len(other.steps) == 8, other.stderr
    assert told(other, "folder")[-1] != told(first, "folder")[0] and told(other, "w")[0] != -told(first, "w")[0]
    (folder.parent / "table").unlink()
    again = train(folder)
    assert (told(again, "folder"), told(again, "w")[0]) == (told(first, "folder"), told(first, "w")[4])


def test_a_checkpoint_alone_has_the_readings_for_a_branch(killed):
    folder, first = killed
    (source,) = runs(folder)
    shutil.rmtree(source / stored.FOLDER)
    branch = train(folder, "other", DETRAIN_RESUME=source)
    assert (branch.resumed, branch.warnings) == (True, []), branch.stderr
    assert (told(branch, "folder"), told(branch, "w")[0]) == (told(first, "folder"), told(first, "w")[4])


def test_a_damaged_file_of_readings_costs_a_checkpoint_nothing(killed):
    folder, first = killed
    (runs(folder)[0] / stored.FOLDER / "rank0.json").write_text("damaged")
    second = train(folder)
    assert second.status == 0 and told(second, "w")[0] == told(first, "w")[4]


def test_a_store_that_cannot_be_written_does_not_stop_set_up(tmp_path):
    folder = project(tmp_path / "project", SMALL)
    (tmp_path / "file").touch()
    run = train(folder, CKPT_DIR=tmp_path / "file" / "store")
    assert (run.status, len(run.steps)) == (0, 8) and "reading" not in run.stderr


def test_where_files_are_not_rolled_back_only_seeds_are_repeated(tmp_path):
    folder = project(tmp_path / "project", SMALL)
    first = train(folder, every=2, stop_at=digest(4), how="crash", DETRAIN_OUTPUTS=0)
    second = train(folder, DETRAIN_OUTPUTS=0)
    assert second.status == 0 and told(second, "folder") != told(first, "folder")
    assert told(second, "w")[0] == told(first, "w")[4]


def test_each_rank_gets_its_own_readings(tmp_path):
    script = """
        import os, random, socket, time
        import report

        peer = socket.socket(fileno=int(os.environ["PEERS"]))
        os.makedirs(f"runs/{time.time_ns()}-{os.getpid()}")
        random.seed(time.time())
        data, w = [random.random() for _ in range(8)], 0.0
        for step in range(8):
            gradient = data[step]
            w -= 0.1 * gradient
            os.write(1, b'\\n@told {"w%s":%r}\\n' % (os.environ["RANK"].encode(), w))
            peer.sendall(b".")  # Keeps the ranks in step.
            peer.recv(1)
            report.step(step)
    """
    folder = project(tmp_path, script)
    first = train(folder, every=1, stop_at=digest(6), how="crash", command=ranks(2))
    second = train(folder, command=ranks(2))
    assert (second.status, second.resumed, second.warnings) == (0, True, []), second.stderr
    for name in ("w0", "w1"):
        assert told(second, name)[0] in told(first, name)[1:]
    assert len(os.listdir(folder / "runs")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_parent_and_the_ranks_that_it_starts(tmp_path, method):
    folder = project(tmp_path, "fixtures/scripts/readings/spawned.py")
    first = train(folder, method, every=1, stop_at=digest(4))
    second = train(folder, method)
    assert (second.status, second.resumed, second.warnings) == (0, True, []), second.stderr
    assert told(second, "w")[0] in told(first, "w")[1:]
    (out,) = (folder / "runs").iterdir()
    assert (out / "1.txt").read_text().split() == list("012345")


@pytest.mark.slow
def test_libraries_name_their_folders_as_they_first_did(tmp_path):
    folder = project(tmp_path, "fixtures/scripts/readings/libraries.py")
    first = train(folder, every=1, stop_at=digest(3))
    second = train(folder)
    assert (second.status, second.resumed, second.warnings) == (0, True, []), second.stderr
    assert told(second, "names") == told(first, "names")
    assert second.result == [digest(6, "M", True)]
    assert len(list(folder.glob("runs/*/events.*"))) == len(list(folder.glob("by-hand/*"))) == 1


def test_a_reading_that_cannot_serve_both_uses_is_named(tmp_path):
    script = """
        import os, random, time
        start = int(time.time())
        os.makedirs(f"runs/{start}")
        w = 0.0
        for step in range(3):
            gradient = random.random()
            w -= 0.1 * gradient
            if time.time() - start > 3600:
                break
    """
    folder = project(tmp_path, script)
    (warning,) = train(folder).warnings
    line = (folder / "train.py").read_text().splitlines().index("start = int(time.time())") + 1
    assert f"train.py:{line} reads the time" in warning and "[reading]" in warning


@pytest.mark.parametrize(
    ("first", "true", "step"),
    [
        (100.5, 900.5, 1),
        (100, 900, 1),
        (datetime.datetime(2001, 2, 3, 4), datetime.datetime(2002, 2, 3, 4), datetime.timedelta(1)),
        (datetime.date(2001, 2, 3), datetime.date(2002, 2, 3), datetime.timedelta(1)),
    ],
)
def test_one_value_is_the_first_name_and_the_true_timer(first, true, step):
    value = timers.both(first, true)
    assert (str(value), repr(value), f"{value}") == (str(first), repr(first), f"{first}")
    assert (value + step, step + value, (true + step) - value, value - value) == (
        true + step,
        true + step,
        step,
        0 * step,
    )
    assert true - step < value < true + step
    assert copy.deepcopy(value) - true == 0 * step
    loaded = pickle.loads(pickle.dumps(value))
    assert (type(loaded), loaded) == (type(first), first) and b"rewriter" not in pickle.dumps(value)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the sample tells calls on one line apart, which 3.10 cannot")
def test_the_stored_sample_gives_a_script_its_names(tmp_path):
    sample = ROOT / "fixtures/formats/readings-1"
    folder = project(tmp_path / "project", "fixtures/formats/readings-1/train.py")
    train(folder, how="crash", stop_at=digest(0), every=None)
    shutil.copyfile(sample / "rank0.json", runs(folder)[0] / stored.FOLDER / "rank0.json")
    assert told(train(folder), "name") == (sample / "names.txt").read_text().splitlines()


def test_a_later_format_is_refused():
    with pytest.raises(NewerFormat, match="upgrade"):
        stored.unpack({"version": stored.FORMAT + 1})


def test_with_the_interpreter_left_alone_a_name_from_datetime_is_warned_of(tmp_path):
    script = SMALL.replace("import os, time", "import datetime, os, time\n    began = datetime.datetime.now()")
    timed = train(
        project(tmp_path / "timed", script + "    print(datetime.datetime.now() - began)\n"), DETRAIN_CPYTHON="0"
    )
    assert timed.result and not [line for line in timed.warnings if "[reading]" in line]
    folder = project(tmp_path / "named", script.replace("{time.time_ns()}", "{began:%H%M%S%f}"))
    [warning] = [line for line in train(folder, DETRAIN_CPYTHON="0").warnings if "[reading]" in line]
    lines = (folder / "train.py").read_text().splitlines()
    assert "now()" in warning and f"train.py:{lines.index('began = datetime.datetime.now()') + 1})" in warning
