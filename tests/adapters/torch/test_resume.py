import sys

import pytest
from harness import PYTHON, assert_resumes, project, reference, train

pytestmark = pytest.mark.slow
SCRIPTS = "fixtures/scripts/torch"


def test_checkpoints_on_the_first_and_the_last_batch_of_an_epoch(tmp_path):
    # SIGTERM saves exactly after the step in which it comes.
    assert_resumes(tmp_path, f"{SCRIPTS}/epochs.py", (5, 8), every=7, how="term", seeded=True, command=(*PYTHON, "4"))


def test_a_checkpoint_on_the_only_batch_of_an_epoch(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/epochs.py", (7,), command=(*PYTHON, "1"))


def test_persistent_workers_that_were_signalled_too(tmp_path):
    command = (*PYTHON, "fork")
    options = {"every": 100, "how": "term-all", "seeded": True, "command": command}
    _, runs = assert_resumes(tmp_path, f"{SCRIPTS}/workers.py", (12, 22), **options)
    assert [run.status for run in runs] == [-15, -15, 0]
    # Each resume loads no more than the windows that starting the workers and the epoch ask for.
    loaded = [len((tmp_path / name / "loaded.txt").read_text()) // 2 for name in ("whole", "broken")]
    assert loaded[1] - loaded[0] <= 5 + 9


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked(tmp_path, method):
    assert_resumes(tmp_path, f"{SCRIPTS}/workers.py", (20,), every=3, command=(*PYTHON, method))


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_dataset_that_streams_a_text_file(tmp_path, workers):
    assert_resumes(tmp_path, f"{SCRIPTS}/text_stream.py", (17,), every=2, command=(*PYTHON, workers))


def test_saves_wait_for_a_graph_that_is_carried_across_steps(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/carried_graph.py", (14,), redo=5)


def test_a_graph_that_was_cut_by_the_first_checkpoint_is_never_trained_through(tmp_path):
    folder = project(tmp_path, f"{SCRIPTS}/carried_graph.py")
    whole = reference(folder, every=100)
    train(folder, every=100, stop_at=whole.steps[0], how="term")
    resumed = train(folder, every=100)
    assert "ran backward through a graph" in resumed.warnings[0]
    assert (resumed.steps[-18:], resumed.result) == (whole.steps, whole.result)


def test_libraries_objects_and_parts_that_are_replaced(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/changing.py", (6, 21), every=2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs two cores and OpenMP")
def test_a_resume_takes_the_first_number_of_threads(tmp_path):
    script = """
        import torch, report
        w = torch.zeros(1)
        for step in range(4):
            w -= 0.1 * torch.randn(1)
            report.step(w)
        print("threads", torch.get_num_threads())
    """
    folder = project(tmp_path, script, "--loop", f"{tmp_path}/train.py:4")
    first = train(folder, OMP_NUM_THREADS=2)
    train(folder, stop_at=first.steps[1], how="term", OMP_NUM_THREADS=2)
    resumed = train(folder, OMP_NUM_THREADS=1)
    assert resumed.resumed
    assert resumed.stdout.split()[-2:] == first.stdout.split()[-2:]
