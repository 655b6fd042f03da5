"""After real kills, the script's files are those of a run that was never interrupted."""

import gzip
import os
import shutil
import sys

import pytest
from harness import assert_resumes, project, reference, train
from launchers import ranks
from written import tree

SCRIPTS = "fixtures/scripts/outputs"


@pytest.mark.parametrize(
    ("kills", "every", "how"),
    [((1, 5, 6, 13, 20), 1, "kill"), ((9, 18), 4, "crash"), ((12,), 50, "term")],
)
def test_every_kind_of_file(tmp_path, kills, every, how):
    assert_resumes(tmp_path, f"{SCRIPTS}/every_kind.py", kills, every=every, how=how)
    assert tree(tmp_path / "broken") == tree(tmp_path / "whole")


@pytest.mark.parametrize("way", ["clock", "uuid", "count", "mkdtemp", "files"])
def test_a_run_keeps_its_first_names(tmp_path, way):
    assert_resumes(tmp_path, f"{SCRIPTS}/named.py", (7, 11), command=(sys.executable, "train.py", way))
    whole, broken = tree(tmp_path / "whole" / "runs"), tree(tmp_path / "broken" / "runs")
    assert list(broken.values()) == list(whole.values())


def test_counting_folders_never_leads_into_another_runs(tmp_path):
    whole = reference(project(tmp_path / "whole", f"{SCRIPTS}/named.py"), "count", every=1)
    folder = project(tmp_path / "broken", f"{SCRIPTS}/named.py")
    (folder / "runs").mkdir()
    train(folder, "count", every=1, stop_at=whole.steps[6])
    train(folder, "count", DETRAIN_SEED=1)
    theirs = tree(folder / "runs" / "exp2")
    resumed = train(folder, "count")
    assert (resumed.resumed, resumed.result, resumed.warnings) == (True, whole.result, [])
    assert sorted(os.listdir(folder / "runs")) == ["exp1", "exp2"]
    assert tree(folder / "runs" / "exp2") == theirs


def test_folders_named_inside_the_loop(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/folds.py", (8, 9, 14))
    assert len(os.listdir(tmp_path / "broken" / "runs")) == 3


def test_files_being_read_keep_their_place(tmp_path):
    for name in ("whole", "broken"):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "short.txt").write_text("".join(f"{n} é\n" for n in range(4)), encoding="utf-8")
        (folder / "table.csv").write_bytes("".join(f"{n},{'ü' * 1500}\r\n" for n in range(7)).encode())
        (folder / "long.txt").write_bytes(b"".join(b"x" * n + b"\n" for n in range(50)))
        (folder / "long.txt.gz").write_bytes(gzip.compress(bytes(range(200))))
    assert_resumes(tmp_path, f"{SCRIPTS}/reading.py", (4, 7, 12))


def test_a_folder_with_a_strangers_file_is_left_and_can_be_made_again(tmp_path):
    whole = reference(project(tmp_path / "whole", f"{SCRIPTS}/every_kind.py"))
    folder = project(tmp_path / "broken", f"{SCRIPTS}/every_kind.py")
    train(folder, every=1, stop_at=whole.steps[8])
    (folder / "out" / "notes.txt").write_text("mine")
    resumed = train(folder)
    assert (resumed.status, resumed.resumed, resumed.warnings) == (0, True, []), resumed.stderr
    assert tree(folder) == tree(tmp_path / "whole") | {"out/notes.txt": b"mine"}


def test_an_older_checkpoint_has_its_files_too(tmp_path):
    whole = reference(project(tmp_path / "whole", f"{SCRIPTS}/every_kind.py"))
    folder = project(tmp_path / "broken", f"{SCRIPTS}/every_kind.py")
    train(folder, every=4, stop_at=whole.steps[17], how="crash")
    max(folder.glob(".detrain/runs/*/checkpoints/*.json")).write_text("damaged")
    resumed = train(folder, every=4)
    assert resumed.steps == whole.steps[12:], resumed.stderr
    assert tree(folder) == tree(tmp_path / "whole")


def test_a_copy_of_the_project_leaves_the_original_alone(tmp_path):
    whole = reference(project(tmp_path / "whole", f"{SCRIPTS}/every_kind.py"))
    folder = project(tmp_path / "broken", f"{SCRIPTS}/every_kind.py")
    train(folder, every=3, stop_at=whole.steps[10])
    before = tree(folder)
    resumed = train(shutil.copytree(folder, tmp_path / "copy", symlinks=True, copy_function=shutil.copy))
    assert (resumed.resumed, resumed.warnings) == (True, []), resumed.stderr
    assert tree(tmp_path / "copy") == tree(tmp_path / "whole")
    assert tree(folder) == before


def test_ranks_go_on_in_the_folder_that_one_of_them_named(tmp_path):
    script = f"{SCRIPTS}/shared_folder.py"
    _, runs = assert_resumes(tmp_path, script, (9,), every=3, command=ranks(2), warns=True)
    (folder,) = (tmp_path / "broken" / "runs").iterdir()
    assert set((folder / "all.txt").read_text().splitlines()) == {f"{r} {s}" for r in range(2) for s in range(12)}
    assert all("all.txt" in warning and "also writes" in warning for warning in runs[-1].warnings)


def test_one_rank_deletes_what_another_wrote(tmp_path):
    script = """
        import os, random, shutil, socket
        import report

        def meet():
            peer.sendall(b".")
            peer.recv(1)

        rank, peer, w = os.environ["RANK"], socket.socket(fileno=int(os.environ["PEERS"])), 0.0
        for step in range(14):
            gradient = random.random()
            w -= 0.1 * gradient
            os.makedirs(f"saved/{step}", exist_ok=True)
            with open(f"saved/{step}/{rank}", "w") as file:
                print(w, file=file)
            meet()
            if rank == "0" and step >= 2:
                shutil.rmtree(f"saved/{step - 2}")
            meet()
            report.step(w)
        report.result(w)
    """
    assert_resumes(tmp_path, script, (6, 11), every=4, command=ranks(2))
    assert tree(tmp_path / "broken") == tree(tmp_path / "whole")


def test_a_log_in_the_runs_own_folder(tmp_path):
    script = """
        import random
        import report
        from rewriter.runtime import log_folder

        w, log = 0.0, open(log_folder() / "steps.txt", "w", buffering=1)
        for step in range(8):
            gradient = random.random()
            w -= 0.1 * gradient
            print(step, file=log)
            report.step(w)
        report.result((log_folder() / "steps.txt").read_text())
    """
    assert_resumes(tmp_path, script, (6,), every=4)
