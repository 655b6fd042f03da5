"""A replay changes nothing: not the run, not the user's files, and nothing on a server."""

import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from buckets import cloud_for
from diagnosing import CLI, assert_refused, contents
from harness import PYTHON, environment, reference, train
from replaying import WRITING, edit, needs_views, project, replay, rows

READ_BACK = "open('out/last.txt').read(), len(database.execute('select * from points').fetchall())"
ENDLESS = """
import os, time
for step in range(3):  # wrapped
    open("file.txt", "w").write(str(os.getpid()))
    print(os.getpid(), flush=True)
    time.sleep(600 * step * bool(os.environb.get(b"SLOW")))
"""


@pytest.fixture
def writing(tmp_path):
    """Give the project, and the command that makes it write outside too."""
    (tmp_path / "far").mkdir()
    return project(tmp_path / "project", WRITING), ("train.py", str(tmp_path / "far"))


def assert_rows_are_the_logs(done, tmp_path, steps):
    logged = (tmp_path / "far/log.txt").read_text().split()
    assert rows(done) == [[str(step), repr((logged[step - 1], step))] for step in steps]
    assert "warning" not in done.stderr


@pytest.mark.parametrize("how", [pytest.param("--jobs=3", marks=needs_views), "--in-place"])
def test_no_file_changes_and_the_script_reads_back_what_it_had_written(writing, tmp_path, how):
    folder, target = writing
    reference(folder, target[1], DETRAIN_KEEP=8)
    (tmp_path / "far/stale").mkdir()
    (tmp_path / "far/stale/notes.txt").write_text("the user's")
    before = contents(tmp_path)
    assert_rows_are_the_logs(replay(folder, how, "--print", READ_BACK, target=target), tmp_path, range(1, 21))
    done = replay(folder, how, "--steps=12:13", "--print", READ_BACK, target=target)
    assert_rows_are_the_logs(done, tmp_path, [12, 13])
    assert contents(tmp_path) == before


@needs_views
def test_a_live_run_notices_nothing(writing, tmp_path):
    folder, target = writing
    env, pipes = environment(PAUSE=1, DETRAIN_EVERY="5steps"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*PYTHON, target[1]], cwd=folder, env=env, **pipes) as live:
        steps = (line for line in live.stdout if line.startswith(b"@step"))
        assert len([next(steps) for _ in range(14)]) == 14
        assert_refused(replay(folder, "--in-place", target=target), "the run is live")
        before = contents(tmp_path)
        assert_rows_are_the_logs(
            replay(folder, "--jobs=2", "--print", READ_BACK, target=target), tmp_path, range(1, 15)
        )
        assert_refused(replay(folder, "--steps=15", target=target), "has so far reached 14 steps")
        assert contents(tmp_path) == before
        live.communicate()
    assert live.returncode == 0 and len((tmp_path / "far/log.txt").read_text().split()) == 20


@pytest.mark.slow
def test_a_bucket_is_only_read(writing, tmp_path, monkeypatch):
    folder, target = writing
    with cloud_for(monkeypatch) as cloud:
        reference(folder, target[1], DETRAIN_KEEP=8, **cloud.variables)
        laptop = project(tmp_path / "laptop", WRITING)
        before, methods = contents(tmp_path), set()
        cloud.proxy.fault = lambda method, path: methods.add(method)
        for place, steps in ((laptop, [12, 13]), (folder, [1, 2])):
            options = (f"--steps={steps[0]}:{steps[1]}", "--print", READ_BACK)
            assert_rows_are_the_logs(replay(place, *options, target=target, **cloud.variables), tmp_path, steps)
    assert contents(tmp_path) == before and methods <= {"GET", "HEAD"}


@pytest.mark.parametrize("how", [pytest.param([], marks=needs_views), ["--in-place"]])
@pytest.mark.parametrize(("mishap", "status"), [("interrupt", 130), ("closed pipe", 141)])
def test_a_mishap_leaves_no_process_and_no_file(tmp_path, how, mishap, status):
    train(folder := project(tmp_path / "project", ENDLESS))
    (tmp_path / "temporary").mkdir()
    before, env = contents(tmp_path), environment(SLOW=1, TMPDIR=tmp_path / "temporary")
    arguments = [*CLI, "replay", *how, "--print=os.getpid()", "train.py"]
    with subprocess.Popen(arguments, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        if mishap == "interrupt":
            command.stdout.readline()
            pid = command.stdout.readline().split()[1].decode()
            command.send_signal(signal.SIGINT)
        command.stdout.close()
        assert command.wait(60) == status and b"Traceback" not in command.stderr.read()
    assert contents(tmp_path) == before
    assert mishap != "interrupt" or not subprocess.run(["ps", "-o", "pid=", "-p", pid], capture_output=True).stdout


def test_a_request_that_may_write_is_not_sent(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.command)
            self.send_response(204)
            self.end_headers()

        do_POST = do_GET

    heard, server = [], HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        send = f"__import__('urllib.request').request.urlopen('http://127.0.0.1:{server.server_port}'"
        train(project(tmp_path, ENDLESS))
        edit(tmp_path, "    print(", f"    {send}); {send}, b'model')\n    print(")
        assert_refused(replay(tmp_path, no_proxy="*"), "sends a POST request to 127.0.0.1")
        assert heard == ["GET"]
        assert replay(tmp_path, "--steps=1", "--allow-requests", no_proxy="*").status == 0
        assert heard == ["GET", "GET", "POST"]
    finally:
        server.shutdown()
        server.server_close()


@needs_views
def test_a_process_that_is_started_outside_the_view_stops(tmp_path):
    """As under srun, where a daemon starts the ranks with the launcher's variables."""
    train(project(tmp_path, ENDLESS))
    before = contents(tmp_path)
    launcher = "import os, sys, json; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
    arguments = [*CLI, "replay", "--pdb", "--", sys.executable, "-c", launcher]
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment(), stdin=-1, stdout=-1) as command:
        env = json.loads(command.stdout.readline())
        rank = subprocess.run(PYTHON, cwd=tmp_path, env=env, capture_output=True, text=True)
        command.communicate()
    assert rank.returncode == 2 and "out of the replay's reach" in rank.stderr
    assert contents(tmp_path) == before
