"""`replay` with optional libraries: a tracker on a server, and loops that are a library's own."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import harness
import pytest
from replaying import project, replay, rows

pytestmark = pytest.mark.libraries

TRACKED = """
import os, random, mlflow
mlflow.set_tracking_uri(os.environb[b"STORE"].decode())
mlflow.set_experiment("test")
w = 0.0
with mlflow.start_run(run_name="one"):
    mlflow.log_param("rate", 0.1)
    for step in range(8):  # wrapped
        w += random.random()
        mlflow.log_metric("w", w, step=step)
        mlflow.log_text(str(w), "w.txt")
        print(w)
"""


def test_mlflows_server_hears_nothing(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            heard.append(self.rfile.readline())

    quiet = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}
    whole = harness.train(project(tmp_path, TRACKED), DETRAIN_KEEP=5, STORE=(tmp_path / "store").as_uri(), **quiet)
    heard, server = [], HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        done = replay(tmp_path, "--steps=6:", "--print=w", STORE=f"http://127.0.0.1:{server.server_port}", **quiet)
    finally:
        server.shutdown()
        server.server_close()
    assert [value for _, value in rows(done)] == whole.stdout.split()[5:8] and not heard


@pytest.mark.parametrize("script", ["ignite_events", "sb3_on_policy"])
def test_a_librarys_own_loop(tmp_path, script):
    folder = harness.project(tmp_path, f"fixtures/scripts/libraries/{script}.py")
    whole = harness.reference(folder, every=3, DETRAIN_KEEP=20)
    done = replay(folder, "--jobs=2")
    assert done.status == 0 and done.steps == whole.steps and "matched" in done.stderr, done.stderr
