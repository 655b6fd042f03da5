"""What is not this run's alone is never lost, and what is no output is never touched."""

import os
import subprocess
import sys
import time

import pytest
from harness import PYTHON, environment, project, reference, train
from written import set_aside, tree

SCRIPT = """
    import io, os, random, signal, sys, time
    from pathlib import Path
    import report

    def arrive(place):
        wishes = os.listdir("..")  # A resume does not compare listings, as it does the files that set-up looks for.
        if f"die-{place}" in wishes:
            os.kill(os.getpid(), signal.SIGKILL)
        if f"fail-{place}" in wishes:
            raise RuntimeError(place)
        if f"other-{place}" in wishes:
            with io.FileIO("results.txt", "a") as stranger:
                stranger.write(b"other\\n")

    name = sys.argv[1]
    os.makedirs(name, exist_ok=True)
    log = open(f"{name}/log.txt", "w")
    arrive("set-up")
    w = 0.0
    for step in range(os.path.getsize("../more") + 8):
        gradient = random.random()
        w -= 0.1 * gradient
        print(step, file=log, flush=True)
        Path(name, "last.txt").write_text(repr(w))
        with open("results.txt", "a") as results:
            print(name, step, file=results)
        report.step(w)
    report.result(w)
"""


def lines(name, count=8):
    return [f"{name} {step}" for step in range(count)]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return reference(make(tmp_path_factory.mktemp("reference")), "a").steps


def make(home):
    (home / "more").touch()
    return project(home / "project", SCRIPT)


@pytest.fixture
def killed(tmp_path, steps):
    """Its checkpoint is after four steps, and it has written six."""
    folder = make(tmp_path)
    train(folder, "a", every=4, stop_at=steps[5], how="crash")
    return folder


def results(folder):
    return (folder / "results.txt").read_text().splitlines()


def test_what_reached_past_the_checkpoint_is_kept(killed):
    before = tree(killed)
    run = train(killed, "a")
    assert (run.status, run.warnings) == (0, [])
    assert results(killed) == lines("a")
    assert set(filter(None, before.values())) <= set(set_aside(killed))


def test_lines_of_a_run_that_appended_meanwhile_stay(killed):
    train(killed, "b")
    before = results(killed)
    run = train(killed, "a")
    assert results(killed) == before + lines("a")[4:]
    assert len(run.warnings) == 1
    assert "results.txt" in run.warnings[0]
    assert (killed / "a" / "log.txt").read_text().split() == list("01234567")


def test_two_killed_runs_append_to_one_file(killed, steps):
    train(killed, "b", every=4, stop_at=steps[5], how="crash")
    for name in "ba":
        assert train(killed, name).resumed
    assert set(results(killed)) == {*lines("a"), *lines("b")}


def test_lines_appended_while_the_file_is_set_aside_stay(killed):
    before = results(killed)
    (killed.parent / "other-set-up").touch()
    run = train(killed, "a")
    assert sorted(results(killed)) == sorted([*before, "other", *lines("a")[4:]])
    assert "results.txt" in run.warnings[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who holds a file")
def test_a_file_that_another_process_holds_open_is_left(killed):
    with open(killed / "results.txt", "a") as other:
        run = train(killed, "a")
        other.write("other\n")
    assert results(killed) == [*lines("a", 6), *lines("a")[4:], "other"]
    assert "also writes results.txt" in run.warnings[0]


def test_a_live_run_that_appends_to_the_same_file_loses_no_line(tmp_path, steps):
    folder = make(tmp_path)
    train(folder, "a", every=4, stop_at=steps[5], how="crash")
    script = (folder / "train.py").read_text()
    (folder / "slow.py").write_text(script.replace("report.step(w)", "sys.stdin.readline()"))
    command = [sys.executable, "slow.py", "b"]
    with subprocess.Popen(
        command, cwd=folder, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        deadline = time.monotonic() + 60
        while "b 0" not in results(folder) and time.monotonic() < deadline:
            time.sleep(0.02)
        run = train(folder, "a")
        other.communicate(b"\n" * 8, timeout=60)
    assert set(results(folder)) == {*lines("a"), *lines("b")}
    assert "also writes results.txt" in run.warnings[0]


@pytest.mark.parametrize("name", ["a/log.txt", "a/last.txt"])
@pytest.mark.parametrize("edit", [lambda old: old + b"my note\n", lambda old: b"!" + old[1:]], ids=["added", "changed"])
def test_an_edit_is_never_lost(killed, name, edit):
    edited = edit((killed / name).read_bytes())
    (killed / name).write_bytes(edited)
    run = train(killed, "a")
    assert run.status == 0
    assert name in run.warnings[0]
    assert any(content.startswith(edited) for content in [(killed / name).read_bytes(), *set_aside(killed)])


def test_a_deleted_file_is_named(killed):
    (killed / "a" / "log.txt").unlink()
    run = train(killed, "a")
    assert run.status == 0
    assert "a/log.txt" in run.warnings[0]


def test_a_set_up_that_fails_gives_the_files_back(killed):
    before = tree(killed)
    (killed.parent / "fail-set-up").touch()
    assert train(killed, "a").status == 1
    assert tree(killed) == before
    (killed.parent / "fail-set-up").unlink()
    assert not train(killed, "a").warnings
    assert results(killed) == lines("a")


def test_any_later_run_gives_back_what_a_killed_resume_had_set_aside(killed):
    before = tree(killed / "a")
    (killed.parent / "die-set-up").touch()
    train(killed, "a")
    (killed.parent / "die-set-up").unlink()
    assert "put back" in train(killed, "b").stderr
    assert tree(killed / "a") == before
    assert results(killed) == lines("a", 6) + lines("b")


def test_a_run_that_proves_to_be_another_starts_from_the_files_as_they_were(killed):
    (killed.parent / "more").write_text("+")
    run = train(killed, "a")
    assert "this is a new run" in run.stderr
    assert results(killed) == lines("a", 6) + lines("a", 9)


def test_the_same_where_the_process_cannot_start_again(killed):
    (killed.parent / "more").write_text("+")
    code = "import sys; sys.argv = ['train.py', 'a']; exec(compile(open('train.py').read(), 'train.py', 'exec'))"
    run = train(killed, command=(sys.executable, "-c", code), PYTHONHASHSEED=42)
    assert "this is a new run" in run.stderr
    assert results(killed) == lines("a", 6) + lines("a", 9)
    assert (killed / "a" / "log.txt").read_text().split() == list("012345678")


def test_going_on_in_another_folder_leaves_the_first(killed):
    before = tree(killed / "a")
    (run_folder,) = (killed / ".detrain" / "runs").iterdir()
    run = train(killed, "b", DETRAIN_RESUME=run_folder)
    assert (run.status, run.warnings) == (0, [])
    assert tree(killed / "a") == before
    assert (killed / "b" / "log.txt").read_text().split() == list("4567")


def test_a_finished_run_given_more_steps_goes_on_in_its_files(tmp_path):
    folder = make(tmp_path)
    train(folder, "a")
    (run_folder,) = (folder / ".detrain" / "runs").iterdir()
    (tmp_path / "more").write_text("++")
    assert not train(folder, "a", DETRAIN_RESUME=run_folder).warnings
    assert (folder / "a" / "log.txt").read_text().split() == list("0123456789")
    assert results(folder) == lines("a", 10)


def test_branching_off_an_older_checkpoint_keeps_the_later_files(tmp_path, steps):
    folder = make(tmp_path)
    train(folder, "a", every=2, stop_at=steps[6], how="crash")
    before = tree(folder)
    older = sorted(folder.glob(".detrain/runs/*/checkpoints/*.json"))[-2]
    run = train(folder, "a", DETRAIN_RESUME=older)
    assert (run.steps, run.warnings) == (steps[4:], [])
    assert results(folder) == lines("a")
    assert set(filter(None, before.values())) <= set(set_aside(folder))


def test_switched_off(tmp_path, steps):
    folder = make(tmp_path)
    train(folder, "a", every=4, stop_at=steps[5], how="crash", DETRAIN_OUTPUTS=0)
    assert train(folder, "a", DETRAIN_OUTPUTS=0).steps == steps[4:]
    assert results(folder) == lines("a", 6) + lines("a")[4:]
    assert not list(folder.glob(".detrain/runs/*/journal"))


def test_a_damaged_journal_moves_nothing(killed):
    (log,) = killed.glob(".detrain/runs/*/journal/rank0/log.jsonl")
    log.write_bytes(log.read_bytes().replace(b'"mark"', b'"mask"'))
    run = train(killed, "a")
    assert run.status == 0
    assert "is damaged" in run.warnings[0]
    assert results(killed) == lines("a", 6) + lines("a")[4:]


LEFT_ALONE = """
    import http.server, os, random, threading, urllib.request
    from pathlib import Path
    import report

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            print("@fetched", self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"data")

    def prepare():
        server = http.server.HTTPServer(("127.0.0.1", 0), Server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        if not os.path.exists("data"):
            os.mkdir("data")
            urllib.request.urlretrieve(f"{address}/one", "data/first.bin")
            Path("data/two.bin").write_bytes(urllib.request.urlopen(f"{address}/two.bin").read())

    prepare()
    if not os.path.exists("features_cache.txt"):
        print("@fetched features")
        Path("features_cache.txt").write_text("features")
    echo = open("shell.log", "a", buffering=1)
    w = 0.0
    for step in range(6):
        gradient = random.random()
        w -= 0.1 * gradient
        print("echo", step, file=echo)
        report.step(w)
    report.result(w)
"""


def test_downloads_caches_and_the_shells_file_are_left_alone(tmp_path):
    steps = reference(project(tmp_path / "whole", LEFT_ALONE), no_proxy="127.0.0.1").steps
    folder = project(tmp_path / "broken", LEFT_ALONE)
    command = ("sh", "-c", f'exec "{PYTHON[0]}" train.py >> shell.log')
    train(folder, command=command, every=2, stop_at=steps[2], how="crash", no_proxy="127.0.0.1")
    before = (folder / "shell.log").read_text()
    run = train(folder, command=command, no_proxy="127.0.0.1")
    assert (run.resumed, run.warnings) == (True, [])
    after = (folder / "shell.log").read_text()
    assert after.startswith(before)
    assert after.count("@fetched") == before.count("@fetched") == 3
    assert not set_aside(folder)


def test_copies_of_an_often_overwritten_file_stay_few(tmp_path):
    script = """
        import glob, random
        from pathlib import Path
        from rewriter.outputs import backups

        backups.LARGE = 1000
        w, most = 0.0, {"large": 0, "small": 0}
        for epoch in range(60):
            for step in range(3):
                gradient = random.random()
                w -= 0.1 * gradient
            for name, size in (("large", 2000), ("small", 10)):
                Path(name).write_bytes(random.randbytes(size))
                most[name] = max(most[name], len(glob.glob(f".detrain/runs/*/journal/*/aside/*-{name}")))
        print(most["large"], most["small"])
    """
    run = train(project(tmp_path, script), every=4)
    large, small = map(int, run.stdout.split())
    assert 1 <= large <= 4
    assert large < small <= 9
    assert len(set_aside(tmp_path)) == 0


def test_a_file_that_a_library_keeps_open_is_named_and_kept(tmp_path):
    script = """
        import gzip, random
        import report

        w, log = 0.0, gzip.open("log.gz", "wt")
        for step in range(6):
            gradient = random.random()
            w -= 0.1 * gradient
            print(step, file=log, flush=True)
            report.step(w)
        log.close()
        report.result(w, gzip.open("log.gz").read())
    """
    steps = reference(project(tmp_path / "whole", script)).steps
    folder = project(tmp_path / "broken", script)
    train(folder, every=2, stop_at=steps[2], how="crash")
    before = (folder / "log.gz").read_bytes()
    run = train(folder)
    assert run.status == 0
    assert "keeps log.gz open" in run.warnings[0]
    assert before in set_aside(folder)


def test_the_scripts_own_errors_are_as_they_were(tmp_path):
    script = """
        import os, pickle, random, shutil

        class Holder:
            remove = os.remove

        def raises(call, *args):
            try:
                call(*args)
            except (OSError, TypeError, ValueError) as error:
                print(type(error).__name__, error)

        raises(open, "absent/file", "w")
        raises(open, "big", "x")
        raises(open, "big", "wz")
        raises(open, "big", "wb", -1, "utf-8")
        raises(open, ".", "w")
        raises(open, None, "w")
        raises(open, "a\\0b", "w")
        raises(os.mkdir, "big")
        raises(os.rmdir, "big")
        raises(os.rename, "big", "absent/big")
        raises(os.replace, "absent", "big")
        raises(Holder().remove, "absent")
        print(os.path.getsize("big"), pickle.loads(pickle.dumps(os.remove)) is os.remove)
        print(shutil.rmtree.avoids_symlink_attacks)
        w = 0.0
        for step in range(2):
            gradient = random.random()
            w -= 0.1 * gradient
    """
    runs = []
    for instrument in (False, True):
        folder = project(tmp_path / str(instrument), script, instrument=instrument)
        (folder / "big").write_bytes(os.urandom(2 << 20))
        runs.append(train(folder))
    assert runs[1].stdout == runs[0].stdout
    assert (runs[1].status, runs[1].warnings) == (0, [])
    assert not set_aside(folder)


def test_a_script_that_is_only_seeded_keeps_its_own_resume(tmp_path):
    script = """
        import os
        from pathlib import Path

        os.mkdir("out")
        first = int(Path("out/last").read_text()) if os.path.exists("out/last") else 0
        Path("out/last").write_text(str(first + 1))
        os._exit(first)
    """
    folder = project(tmp_path, script, "--seed-only")
    assert [train(folder).status for _ in range(3)] == [0, 1, 2]
