"""Libraries that write files, or name an experiment: torch.save, safetensors, h5py, TensorBoard, Hydra and wandb."""

import os
import re
import struct
import sys
import time

import pytest
from harness import assert_resumes, project, reference, train

pytestmark = pytest.mark.slow
SCRIPTS = "fixtures/scripts/outputs"


def scalars(folder):
    from tensorboard.compat.proto.event_pb2 import Event

    (path,) = folder.glob("runs/*/*")
    data, events = path.read_bytes(), []
    while data:  # A record is its length and a checksum, the event, and another checksum.
        (length,) = struct.unpack_from("<Q", data)
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    return [(event.step, value.simple_value) for event in events for value in event.summary.value]


def test_files_written_from_c(tmp_path):
    # TensorBoard would take seconds to load TensorFlow, and our adapter makes no use of either's files.
    (tmp_path / "shadow").mkdir()
    (tmp_path / "shadow" / "tensorflow.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path / "shadow"), os.path.abspath("fixtures/lib")])
    assert_resumes(tmp_path, f"{SCRIPTS}/libraries.py", (11,), every=3, PYTHONPATH=path)
    assert [step for step, _ in scalars(tmp_path / "broken")] == list(range(12))
    assert scalars(tmp_path / "broken") == scalars(tmp_path / "whole")
    assert len(os.listdir(tmp_path / "broken" / "runs")) == 1


THREADS = """
    import threading
    import h5py
    import numpy as np
    import report

    def write(open_one):
        while not done.is_set():
            with open_one() as file:
                file["x"] = np.arange(50)

    def through_python():
        return h5py.File(open("python.h5", "w+b"), "w")

    done, held, w = threading.Event(), h5py.File("held.h5", "w"), np.zeros(2)
    thread = threading.Thread(target=write, args=[{opener}])
    thread.start()
    for step in range(60):
        w -= 0.1 * np.random.randn(2)
        held[str(step)] = w
        with h5py.File("each.h5", "a") as each:
            each[str(step)] = w
        report.step(w)
    done.set()
    thread.join()
    report.result(len(held))
    """


@pytest.mark.parametrize("opener", ["lambda: h5py.File('thread.h5', 'w')", "through_python"])
def test_h5py_in_two_threads_and_saving_never_wait_for_each_other(tmp_path, opener):
    run = train(project(tmp_path, THREADS.format(opener=opener)), every=1, timeout=90)
    assert (run.status, len(run.steps)) == (0, 60) and run.result and "[adapter]" not in run.stderr, run.stderr


@pytest.mark.parametrize("chdir", [False, True])
def test_hydra_keeps_its_first_folder(tmp_path, chdir):
    # Microseconds, so that every process gets a folder of its own at both levels, as on another day.
    arguments = ("+rate=0.1", f"hydra.job.chdir={chdir}", "hydra.run.dir=outputs/${now:%S%f}/${now:%M-%f}")
    assert_resumes(tmp_path, f"{SCRIPTS}/with_hydra.py", (4, 10), command=(sys.executable, "train.py", *arguments))
    (day,) = (tmp_path / "broken" / "outputs").iterdir()
    (folder,) = day.iterdir()
    assert sorted(os.listdir(folder)) == [".hydra", "0.npy", "1.npy", "2.npy", "train.log"]
    (uninterrupted,) = tmp_path.glob("whole/outputs/*/*/train.log")
    weights = [re.findall("weight .*", log.read_text()) for log in (folder / "train.log", uninterrupted)]
    assert weights[0] == weights[1]
    assert (tmp_path / "broken" / "where.txt").read_text() == str(folder)


def test_wandb_keeps_its_run_id(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off", "HOME": tmp_path}
    folder = project(tmp_path / "project", f"{SCRIPTS}/with_wandb.py")
    whole = reference(folder, **offline)
    runs = [whole, train(folder, every=2, stop_at=whole.steps[6], **offline)]
    time.sleep(1)  # W&B names each folder by the second, so two quick starts would share one.
    runs.append(train(folder, **offline))
    first, killed, resumed = (re.search("@id (.*)", run.stdout)[1] for run in runs)
    assert (runs[2].resumed, runs[2].result, runs[2].warnings) == (True, whole.result, [])
    assert first != killed == resumed
    assert len(list(folder.glob(f"wandb/offline-run-*-{killed}"))) == 2
