"""Files that no Python call writes, and what users and other runs do between a kill and a resume."""

import json
import resource
import shutil
import signal
import subprocess
import textwrap

import pytest
from harness import PYTHON, environment, project, reference, runs, train
from written import set_aside, tree

from rewriter.cli.main import main

SCRIPT = """\
import json, os, random, shutil, signal, sqlite3, subprocess, sys
from pathlib import Path
import report

{set_up}
if "die" in os.listdir(".."):
    os.kill(os.getpid(), signal.SIGKILL)
w = 0.0
for step in range(10):
    gradient = random.random()
    w -= 0.1 * gradient
{body}
    report.step(w)
{end}
report.result(w, {result})
"""
LOG = {"set_up": "log = open('log.txt', 'w', buffering=1)", "body": "print(sys.argv[1:], step, file=log)"}


def make(folder, set_up="", body="", end="", result="0"):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    script = SCRIPT.format(set_up=textwrap.dedent(set_up), body=body, end=textwrap.dedent(end), result=result)
    return project(folder, script)


def killed(home, *args, prepare=lambda folder: None, env=None, **parts):
    """Return a project that has done seven steps and saved after four, and what an unbroken run of it gives."""
    for name in ("whole", "broken"):
        prepare(make(home / name / "project", **parts))
    whole = reference(home / "whole" / "project", *args, **(env or {}))
    train(home / "broken" / "project", *args, every=2, stop_at=whole.steps[6], **(env or {}))
    return home / "broken" / "project", whole


def assert_ends_whole(folder, whole, *args, files=True, **env):
    run = train(folder, *args, **env)
    assert (run.resumed, run.result, run.warnings) == (True, whole.result, []), run.stderr
    assert not files or tree(folder) == tree(folder.parent.parent / "whole" / "project")


def command(folder, capsys, monkeypatch, *words):
    monkeypatch.chdir(folder)
    capsys.readouterr()
    assert main(list(words)) == 0
    return capsys.readouterr().out


HELD = {
    "SQLite": {
        "set_up": """
            Path('log.db').unlink(missing_ok=True)
            db = sqlite3.connect('log.db'); db.execute('pragma journal_mode = wal'); db.execute('create table t (a)')
            cursor = db.cursor()""",
        "body": "cursor.execute('insert into t values (?)', [w])\n"
        "if step % 5 == 4 or sys.version_info < (3, 11): db.commit()",
        "result": "db.execute('select * from t').fetchall()",
    },
    "HDF5": {
        "set_up": "import h5py; file = h5py.File('log.h5', 'w')\n"
        "rows = file.create_dataset('w', (0,), 'f8', maxshape=(None,))",
        "body": "rows.resize((len(rows) + 1,)); rows[-1] = w; file[f'steps/{step}'] = step",
        "end": "file.close(); again = h5py.File('log.h5')",
        "result": "again['w'][:], list(again['steps'])",
    },
    "a map": {
        "set_up": "import numpy as np; rows = np.lib.format.open_memmap('log.npy', 'w+', 'f8', (50_000,))",
        "body": "rows[9_000 + step] += w",
        "end": "rows.flush()",
        "result": "np.load('log.npy')",
    },
    "a map for each step": {
        "set_up": "import numpy as np; np.save('log.npy', np.zeros(50_000))",
        "body": "np.load('log.npy', mmap_mode='r+')[9_000] += w",
        "result": "np.load('log.npy')",
    },
    "a child's output": {
        "set_up": "log = open('log.txt', 'w')",
        "body": "subprocess.run(['echo', str(w)], stdout=log)",
        "result": "Path('log.txt').read_text()",
    },
    "a child's own file": {
        "set_up": "os.system('echo head > log.txt')",
        "body": "os.system(f'echo {w} >> log.txt')",
        "result": "Path('log.txt').read_text()",
    },
    "a file that set-up looks for and a child makes": {
        "set_up": "if os.path.exists('log.txt'): os.remove('log.txt')\nPath('add.sh').write_text('echo $1 >> log.txt')",
        "body": "subprocess.run(['sh', 'add.sh', str(w)])",
        "result": "Path('log.txt').read_text()",
    },
    "a folder that a child makes": {
        "set_up": "subprocess.run('mkdir out && cp train.py out/code', shell=True, check=True)",
        "body": "Path(f'out/{step}').touch()",
        "result": "sorted(os.listdir('out'))",
    },
    "a forked worker": {
        "set_up": "import multiprocessing; Path('log.txt').write_text('')\n"
        "def add(w): print(w, file=open('log.txt', 'a'), flush=True)",
        "body": "worker = multiprocessing.get_context('fork').Process(target=add, args=[w])\n"
        "worker.start(); worker.join(); del worker",
        "result": "Path('log.txt').read_text()",
    },
    "a file that a child's command does not name": {
        "set_up": "os.mkdir('out'); Path('add.sh').write_text('echo $1 >> out/log.txt; mkdir out/$2; echo > out/$2/x')",
        "body": "subprocess.run(['sh', 'add.sh', str(w), str(step)], check=True)",
        "result": "Path('out/log.txt').read_text(), sorted(os.listdir('out'))",
    },
}  # fmt: skip


@pytest.mark.parametrize("kind", HELD)
def test_files_that_python_does_not_write(tmp_path, kind):
    assert_ends_whole(*killed(tmp_path, **HELD[kind]), files=False)


def test_a_large_folder_is_renamed(tmp_path):
    def prepare(folder):
        (folder / "inbox").mkdir()
        for number in range(2100):
            (folder / "inbox" / str(number)).write_text(str(number))

    assert_ends_whole(*killed(tmp_path, prepare=prepare, body="if step == 6: os.rename('inbox', 'done')"))


def test_a_shell_in_set_up_deletes_what_an_unknown_library_wrote(tmp_path):
    parts = {
        "set_up": "import io; os.system('rm -f *.img')",
        "body": "io.FileIO(f'{step}.img', 'w').write(b'%d' % step)",
    }
    assert_ends_whole(*killed(tmp_path, **parts))


def test_a_folder_named_from_the_jobs_id_stays_one(tmp_path):
    set_up = "out = Path(f\"job{os.environ['SLURM_JOB_ID']}\"); out.mkdir(); log = open(out / 'log.txt', 'w')"
    body = "print(w, file=log); (out / f'{step}.pt').write_text(str(w))"
    folder, whole = killed(tmp_path, env={"SLURM_JOB_ID": 1}, set_up=set_up, body=body, end="log.close()")
    assert_ends_whole(folder, whole, SLURM_JOB_ID=2)


def test_a_later_run_overwrites_the_files_and_both_come_out_whole(tmp_path):
    folder, whole = killed(tmp_path, "a", **LOG)
    train(folder, "b", every=2, stop_at=whole.steps[8])
    for name in "ab":
        run = train(folder, name)
        assert (run.resumed, run.warnings) == (True, []), run.stderr
        assert (folder / "log.txt").read_text() == "".join(f"['{name}'] {step}\n" for step in range(10))


@pytest.mark.parametrize("set_up", ["", "done = json.loads(Path('rows.json').read_text())"], ids=["output", "input"])
def test_a_row_that_another_run_added_to_a_table_stays(tmp_path, set_up):
    body = """
        rows = json.loads(Path('rows.json').read_text())
        Path('rows.json').write_text(json.dumps(rows | {sys.argv[1]: step}))"""
    folder, _ = killed(tmp_path, "a", prepare=lambda at: (at / "rows.json").write_text("{}"), set_up=set_up, body=body)
    train(folder, "b")
    run = train(folder, "a")
    assert run.resumed and len(run.steps) < 10
    assert json.loads((folder / "rows.json").read_text()) == {"a": 9, "b": 9}


@pytest.mark.parametrize(
    ("test", "times"), [("os.path.exists('evaluate')", 1), ("'evaluate' in os.listdir()", 2)], ids=["asked", "listed"]
)
def test_an_evaluation_gets_the_files_that_the_kill_left(tmp_path, test, times):
    set_up = f"Path('best').touch()\nif {test}: print('@best', Path('best').read_text()); sys.exit()"
    folder, whole = killed(tmp_path, set_up=set_up, body="Path('best').write_text(str(step))")
    (folder / "evaluate").touch()
    run = train(folder)
    assert (run.status, run.stdout.count("@best"), run.stdout.split()[-1]) == (0, times, "6")
    (folder / "evaluate").unlink()
    assert_ends_whole(folder, whole)


@pytest.mark.parametrize("room", [200, 100_000], ids=["before set-up", "at the link"])
def test_a_full_disk_stops_the_resume_before_any_harm(tmp_path, room):
    folder, whole = killed(tmp_path, set_up=LOG["set_up"], body="print('x' * 50_000, file=log)")
    before = tree(folder)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = subprocess.run(PYTHON, cwd=folder, env=environment(), preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, tree(folder)) == (2, before)
    assert "cannot keep the script's files safe" in done.stderr and "Traceback" not in done.stderr
    assert_ends_whole(folder, whole)


def test_status_and_restore_know_of_a_resume_that_was_killed_in_set_up(tmp_path, capsys, monkeypatch):
    folder, whole = killed(tmp_path, **LOG)
    before = tree(folder)
    (folder.parent / "die").touch()
    assert train(folder).status == -signal.SIGKILL
    (folder.parent / "die").unlink()
    assert "log.txt is set aside as" in command(folder, capsys, monkeypatch, "status")
    assert "left alone" in command(folder, capsys, monkeypatch, "checkpoints", "prune", "--all")
    assert "put back log.txt" in command(folder, capsys, monkeypatch, "restore")
    assert tree(folder) == before
    assert "set aside" not in command(folder, capsys, monkeypatch, "status")
    assert main(["instrument", "train.py"]) == 0
    assert_ends_whole(folder, whole)


def test_prune_keeps_the_only_copy_of_a_users_file_until_it_is_asked_for(tmp_path, capsys, monkeypatch):
    folder, _ = killed(tmp_path, body="Path('best').write_text(str(step)); Path(f'{step}.txt').write_text(str(w))")
    (folder / "best").write_text("my edit")
    assert train(folder).status == 0
    assert "best is set aside as" in command(folder, capsys, monkeypatch, "status")
    assert "kept 1 set-aside file" in command(folder, capsys, monkeypatch, "checkpoints", "prune", "--all")
    assert set_aside(folder) == [b"my edit"]
    command(folder, capsys, monkeypatch, "checkpoints", "prune", "--all", "--set-aside")
    assert not runs(folder)


def test_a_file_that_turned_up_in_an_output_folder_is_given_back(tmp_path):
    """The run cannot tell it from a C library's until it has passed that step again without writing it."""
    body = "if step == 6 and 'visit' in os.listdir('..'): io.FileIO('out/notes.md', 'w').write(b'mine')"
    folder = make(tmp_path / "project", "import io; os.mkdir('out')", body)
    steps = reference(make(tmp_path / "whole" / "project", "import io; os.mkdir('out')", body)).steps
    (tmp_path / "visit").touch()
    train(folder, every=4, stop_at=steps[6], how="crash")
    (tmp_path / "visit").unlink()
    run = train(folder)
    assert (run.resumed, run.warnings, tree(folder)) == (True, [], {"out": None, "out/notes.md": b"mine"})


def test_set_up_empties_the_folder_that_holds_the_checkpoints(tmp_path):
    set_up = "shutil.rmtree('out'); os.mkdir('out'); log = open('out/log.txt', 'w', buffering=1)"
    parts = {"set_up": set_up, "body": LOG["body"], "result": "Path('out/log.txt').read_text()"}
    assert_ends_whole(*killed(tmp_path, env={"CKPT_DIR": "out/saved"}, **parts), files=False, CKPT_DIR="out/saved")


def test_with_its_journal_deleted_a_resume_still_destroys_nothing(tmp_path):
    folder, whole = killed(tmp_path, set_up="os.mkdir('out'); " + LOG["set_up"], body=LOG["body"])
    before = (folder / "log.txt").read_text()
    shutil.rmtree(runs(folder)[0] / "journal")
    run = train(folder)
    assert run.result == whole.result and "no record of this checkpoint" in run.warnings[0]
    assert (folder / "log.txt").read_text().startswith(before)


def test_a_run_that_never_saved_does_not_take_a_later_runs_results(tmp_path):
    folder = make(tmp_path / "project", end="Path('final').write_text(sys.argv[1])", **LOG)
    steps = reference(folder, "b").steps
    train(folder, "a", every=None, stop_at=steps[5])
    train(folder, "b")
    train(folder, "a", every=None, stop_at=steps[5])
    assert len(runs(folder)) == 4
    assert (folder / "final").read_text() == "b"


def test_whatever_a_user_put_in_a_folder_outlasts_a_shell_that_empties_it(tmp_path):
    folder, _ = killed(tmp_path, set_up="os.system('rm -rf out; mkdir out')", body="Path(f'out/{step}').touch()")
    for name in ("plot.py", ".notes"):
        (folder / "out" / name).write_text(name)
    (folder / "out" / "link").symlink_to("plot.py")
    (folder / "out" / "empty").mkdir()
    before = tree(folder)
    run = train(folder)
    assert (run.resumed, run.warnings) == (True, [])
    assert before.items() < tree(folder).items()
