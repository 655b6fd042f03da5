"""MLflow and tensorboardX end with one run that holds each step once. Each script's result is what they then hold."""

import shutil
import socket
import subprocess
import sys
import time

import pytest
from harness import ROOT, assert_resumes, environment, project, reference, train
from launchers import free_port
from replaying import replay, rows

pytestmark = pytest.mark.libraries
MLFLOW, BOARD = "fixtures/scripts/trackers/with_mlflow.py", "fixtures/scripts/trackers/with_tensorboardx.py"
HELD = "@held 4 1 3" + " 8" * 9
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "no_proxy": "127.0.0.1"}


def command(store):
    return {"command": (sys.executable, "train.py", store)}


@pytest.mark.parametrize("how", ["kill", "term-all"])
def test_tensorboardx(tmp_path, how):
    _, runs = assert_resumes(tmp_path, BOARD, (4, 8, 14), every=3, how=how)
    assert "@held 1 136" in runs[-1].stdout


@pytest.mark.parametrize(("store", "how"), [("mlruns", "kill"), ("sqlite:///out/mlflow.db", "crash")])
def test_mlflow_in_files(tmp_path, store, how):
    """A folder that set-up asks for would be set aside on a resume, if it held no store."""
    with open(ROOT / MLFLOW) as file:
        script = file.read().replace(
            "mlflow.set_tr", "os.path.exists('out') or os.mkdir('out')\nopen('out/log', 'w')\nmlflow.set_tr"
        )
    _, runs = assert_resumes(tmp_path, script, (5, 14), every=3, how=how, **command(store))
    assert HELD in runs[-1].stdout


@pytest.fixture
def server(tmp_path):
    port = free_port()
    places = {"_MLFLOW_SERVER_FILE_STORE": tmp_path / "served", "_MLFLOW_SERVER_ARTIFACT_ROOT": tmp_path / "artifacts"}
    env = environment(MLFLOW_ALLOW_FILE_STORE="true", **QUIET, **places)
    code = f"from mlflow.server import app; app.run('127.0.0.1', {port})"
    with subprocess.Popen([sys.executable, "-c", code], env=env, cwd=tmp_path) as process:
        try:
            while True:
                assert process.poll() is None
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_mlflow_on_a_server(tmp_path, server):
    _, runs = assert_resumes(tmp_path, MLFLOW, (14,), every=3, **command(server), **QUIET)
    assert HELD in runs[-1].stdout


def test_a_store_that_has_lost_the_run_is_named(tmp_path):
    whole = reference(project(tmp_path / "whole", MLFLOW), "mlruns")
    folder = project(tmp_path / "broken", MLFLOW)
    train(folder, "mlruns", stop_at=whole.steps[4], how="term")
    shutil.rmtree(folder / "mlruns")
    resumed = train(folder, "mlruns")
    assert (resumed.status, resumed.steps) == (0, whole.steps[5:])
    assert "no longer has this script's run" in resumed.warnings[0]


@pytest.mark.parametrize("store", ["mlruns", "sqlite:///mlflow.db"])
def test_a_replay_leaves_the_store_as_it_is(tmp_path, store):
    def stored():
        return {path: path.read_bytes() for path in tmp_path.glob("ml*/**/*") if path.is_file()} | {
            path: path.read_bytes() for path in tmp_path.glob("mlflow.db*")
        }

    reference(project(tmp_path, MLFLOW), store, every=3, DETRAIN_KEEP=9)
    before = stored()
    done = replay(tmp_path, "--steps=14:20", "--print=step", target=("train.py", store))
    assert len(rows(done)) == 7 and "matched" in done.stderr and not done.warnings, done.stderr
    assert before and stored() == before
