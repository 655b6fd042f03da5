"""Resuming where there is nothing but the source and CKPT_DIR."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from harness import PYTHON, ROOT, environment, project, reference, train
from launchers import free_port

from rewriter.outputs import copies
from rewriter.outputs.copies import Copier, Index
from rewriter.outputs.hooks import Hooks
from rewriter.outputs.journal import Journal
from rewriter.outputs.scope import Scope
from rewriter.outputs.tracker import APPEND, REPLACE, Tracker
from rewriter.script.relocation import Relocation
from rewriter.store import NewerFormat


class Machines:
    """Each machine has its own project folder, home and user name. They share the source and `volume`."""

    def __init__(self, top):
        self.top, self.volume = top, top / "volume"
        self.source = project(top / "source", "fixtures/scripts/outputs/travels.py")
        (self.source / "results.csv").write_text("from the repository\n")
        (self.source / "todo.txt").write_text("train\n")

    def folder(self, name):
        folder = self.top / name / f"project-{name}"
        if not folder.exists():
            shutil.copytree(self.source, folder, ignore=shutil.ignore_patterns(".detrain"), copy_function=shutil.copy)
            (self.top / name / "home").mkdir()
        return folder

    def train(self, name, start=train, **options):
        folder = self.folder(name)
        own = {"HOME": self.top / name / "home", "USER": name, "DATA": folder / "data", "CKPT_DIR": self.volume}
        return start(folder, f"--out={folder}/out", **{"every": 1, **own, **options})

    def lose(self, name, *, journal=False):
        """With `journal`, it goes as it does where CKPT_DIR is a bucket."""
        shutil.rmtree(self.top / name)
        for folder in self.volume.glob("runs/*/journal") if journal else ():
            shutil.rmtree(folder)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return Machines(tmp_path_factory.mktemp("whole")).train("whole", reference)


@pytest.fixture
def machines(tmp_path):
    return Machines(tmp_path)


def assert_goes_on(run, whole):
    assert (run.resumed, run.warnings, run.result) == (True, [], whole.result), run.stderr


@pytest.mark.parametrize("journal", [False, True], ids=["a shared folder", "a bucket"])
def test_the_machine_is_lost_again_and_again(machines, whole, journal):
    machines.train("first", stop_at=whole.steps[6])
    machines.lose("first", journal=journal)
    if journal:
        assert machines.train("second", every=100, stop_at=whole.steps[7]).resumed  # It never saves.
    else:
        (machines.folder("second").parent / "home" / "die").touch()
        assert machines.train("second").status == 1  # In set-up, while its journal is away.
    machines.lose("second", journal=journal)
    assert machines.train("third", stop_at=whole.steps[10]).resumed
    machines.lose("third", journal=journal)
    assert_goes_on(machines.train("last"), whole)
    (folder,) = machines.volume.glob("runs/*/outputs/rank0")
    (index,) = map(Index.read, folder.glob("*.json"))
    pieces = {piece.checksum for copy in index.copies.values() for piece in copy.pieces}
    assert set(os.listdir(folder)) == {index.file.name, *pieces}, "a finished run keeps one checkpoint's copies"


def test_half_of_the_files_are_there_and_one_differs(machines, whole):
    machines.train("first", stop_at=whole.steps[6], how="term")
    shutil.copytree(machines.folder("first") / "out", machines.folder("next") / "out", copy_function=shutil.copy)
    machines.lose("first")
    (out,) = (machines.folder("next") / "out").iterdir()
    (out / "log.db").unlink()
    (out / "latest").unlink()
    (out / "log.txt").write_text("my own lines\n")
    altered = bytearray((out / "last.bin").read_bytes())
    altered[50_000] ^= 1  # Where the journal's sampled digest does not look.
    (out / "last.bin").write_bytes(altered)

    run = machines.train("next")
    assert_goes_on(run, whole)
    assert f"has its own out/{out.name}/log.txt, out/{out.name}/last.bin;" in run.stderr
    kept = [path.read_bytes() for path in machines.volume.glob("runs/*/journal/*/aside/*")]
    assert b"my own lines\n" in kept and altered in kept


def test_an_earlier_machine_comes_back_with_its_old_files_and_journal(machines, whole):
    machines.train("first", stop_at=whole.steps[5])
    (journal,) = machines.volume.glob("runs/*/journal")
    journal.rename(old := machines.top / "journal")
    machines.train("second", stop_at=whole.steps[9])
    machines.lose("second", journal=True)
    old.rename(journal)
    assert_goes_on(machines.train("first"), whole)


def test_an_edit_on_the_same_machine_is_still_left_alone(machines, whole):
    machines.train("first", stop_at=whole.steps[6])
    with open(machines.folder("first") / "results.csv", "a") as table:
        table.write("mine\n")
    run = machines.train("first")
    assert run.resumed and "also writes results.csv" in run.stderr
    assert "mine\n" in (machines.folder("first") / "results.csv").read_text()


def test_files_over_the_limit_are_named_on_both_machines(machines, whole):
    (warning,) = machines.train("first", stop_at=whole.steps[7], how="term", DETRAIN_MAX_OUTPUTS="100kB").warnings
    assert "last.bin" in warning and "100 kB" in warning and "DETRAIN_MAX_OUTPUTS" in warning
    machines.lose("first")
    run = machines.train("next", stop_at=whole.steps[8])
    assert run.resumed and "last.bin held at the checkpoint is gone" in run.stderr
    (log,) = machines.folder("next").glob("out/*/log.txt")
    assert len(log.read_text().splitlines()) == 9


def test_a_script_that_spells_out_the_old_root_is_told_so(tmp_path):
    script = f"""
        import os, random, report
        os.makedirs("{tmp_path}/first/out", exist_ok=True)
        log, w = open("{tmp_path}/first/out/log.txt", "w"), 0.0
        for step in range(4):
            gradient = random.random()
            w -= 0.1 * gradient
            print(w, file=log)
            report.step(w)
        """
    options = {"every": 1, "CKPT_DIR": tmp_path / "volume"}
    steps = train(project(tmp_path / "first", script), **options).steps
    train(tmp_path / "first", stop_at=steps[2], how="term", **options)
    shutil.rmtree(tmp_path / "first")
    run = train(project(tmp_path / "next", script), **options)
    assert run.resumed and "still writes" in run.warnings[0] and "first/out/log.txt" in run.warnings[0]


def test_ranks_with_a_project_folder_each_get_their_own_files_back(tmp_path):
    script = """
        import os, random, socket
        rank, peer, w = os.environ["RANK"], socket.socket(fileno=int(os.environ["PEERS"])), 0.0
        os.makedirs("out")
        log = open("out/log.txt", "w", buffering=1)
        for step in range(8):
            gradient = random.random()
            w -= 0.1 * gradient
            print(rank, step, file=log)
            peer.sendall(b".")
            peer.recv(1)
            if str(step) in os.listdir(".."):
                os._exit(9)
        """
    source = project(tmp_path / "source", script)

    def start(name, die_at):
        shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "DETRAIN_IGNORE": "PEERS"}
        processes = []
        for rank, peer in enumerate(socket.socketpair()):
            if not (folder := tmp_path / f"{name}{rank}" / "project").exists():
                shutil.copytree(source, folder)
            for old in folder.parent.glob("[0-9]"):
                old.unlink()
            (folder.parent / str(die_at)).touch()
            own = {"RANK": rank, "PEERS": peer.fileno(), "CKPT_DIR": tmp_path / "volume", "DETRAIN_EVERY": "1steps"}
            options = {"cwd": folder, "env": environment(**shared, **own), "stderr": subprocess.PIPE, "text": True}
            with peer:
                processes.append(subprocess.Popen(PYTHON, pass_fds=[peer.fileno()], **options))
        try:
            return "".join(process.communicate(timeout=240)[1] for process in processes)
        finally:
            for process in processes:
                process.kill()

    start("first", 3)
    for name, die_at in (("first", 5), ("next", 9)):
        said = start(name, die_at)
        assert "detrain: resuming" in said and "[outputs]" not in said, said
        for rank in (0, 1):
            lines = (tmp_path / f"{name}{rank}/project/out/log.txt").read_text().splitlines()
            assert lines == [f"{rank} {step}" for step in range(min(die_at + 1, 8))]


class Saver:
    """Drives a tracker and a copier by hand, keeping the last two checkpoints."""

    def __init__(self, root):
        self.run, self.number, self.warnings = root / "runs" / "run", 0, []
        (self.run / "checkpoints").mkdir(parents=True)
        hooks = Hooks(Scope(None, str(root)), lambda error, _: pytest.fail(repr(error)))
        self.tracker = Tracker(Journal(self.run / "journal" / "rank0", root))
        hooks.follow(self.tracker)
        self.copier, self.pieces = Copier(hooks, 10**9, self.warnings.append, None), self.run / "outputs" / "rank0"

    def write(self, path, data, how=REPLACE):
        self.tracker.before(str(path), how)
        with open(path, "ab" if how == APPEND else "wb") as file:
            file.write(data)
        self.tracker.settle(str(path), ours=True)
        self.tracker.after(str(path))

    def save(self, meanwhile=lambda: None):
        """Return the files as a new machine would get them, and how many bytes of pieces were written."""
        self.number += 1
        before, job = set(self.pieces.glob("*")), self.copier.job(self.number, [self.tracker.mark()])
        meanwhile()
        job()
        (self.run / "checkpoints" / f"{self.number:08d}.rank0.json").touch()
        (self.run / "checkpoints" / f"{self.number - 2:08d}.rank0.json").unlink(missing_ok=True)
        index = Index.read(copies.index_files(self.run, self.number)[0])
        new = sum(path.stat().st_size for path in set(self.pieces.glob("*")) - before if not path.suffix)
        return {copy.path: b"".join(index.data(copy.content)) for copy in index.copies.values()}, new


@pytest.fixture
def saver(tmp_path):
    made = Saver(tmp_path)
    yield made
    made.tracker.journal.close()


def test_a_growing_log_costs_its_new_lines(saver, tmp_path):
    log, total = tmp_path / "log", 0
    saver.write(log, os.urandom(2_000_000))
    saver.save()
    for _ in range(70):
        saver.write(log, os.urandom(100), APPEND)
        files, written = saver.save()
        assert files == {"log": log.read_bytes()}
        total += written
    assert total < 3 * 70 * 100
    assert len(os.listdir(saver.pieces)) < 45


def test_equal_files_are_stored_once_and_old_ones_go(saver, tmp_path):
    for _ in range(6):
        data = os.urandom(300_000)
        saver.write(tmp_path / "last", data)
        saver.write(tmp_path / "best", data)
        assert saver.save() == ({"last": data, "best": data}, len(data))
        assert saver.save()[1] == 0
    copies.prune(saver.run)
    assert len([path for path in saver.pieces.iterdir() if not path.suffix]) == 1


@pytest.mark.parametrize("when", ["before it is opened", "while it is read"])
def test_a_file_is_overwritten_while_it_is_being_copied(saver, tmp_path, monkeypatch, when):
    path, data, read = tmp_path / "last", os.urandom(300_000), copies._read
    saver.write(path, data)

    def overwrite():
        saver.write(path, data[:50_000] + b"changed" + data[50_007:])

    def read_late(*args):
        monkeypatch.setattr(copies, "_read", read)
        overwrite()
        return read(*args)

    if when == "while it is read":
        monkeypatch.setattr(copies, "_read", read_late)
    assert saver.save(overwrite if when == "before it is opened" else lambda: None)[0] == {"last": data}


def test_a_copy_that_fails_is_named_and_tried_again(saver, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    saver.write(tmp_path / "last", b"weights")
    with monkeypatch.context() as patch:
        patch.setattr(copies, "_write", full)
        assert saver.save()[0] == {}
    assert "cannot copy last" in saver.warnings[0] and "No space" in saver.warnings[0]
    assert saver.save()[0] == {"last": b"weights"}


def test_a_damaged_piece_is_not_brought_back_and_a_private_file_stays_private(saver, tmp_path):
    (path := tmp_path / "key").touch(0o600)
    saver.write(path, b"secret")
    saver.save()
    index = Index.read(copies.index_files(saver.run, 1)[0])
    (copy,) = index.copies.values()
    piece = saver.pieces / copy.pieces[0].checksum
    assert piece.stat().st_mode & 0o077 == 0
    piece.write_bytes(b"sacred")
    assert copies.fetcher([index], saver.tracker)(str(path), copy.content) is None


def test_format_1_still_opens_and_a_newer_one_is_refused(monkeypatch):
    file = copies.index_files(ROOT / "fixtures" / "formats" / "outputs-1", 2)[0]
    index = Index.read(file)
    assert {each.path: b"".join(index.data(each.content)) for each in index.copies.values()} == {"log": b"one\ntwo\n"}
    monkeypatch.setattr(copies, "FORMAT", 0)
    with pytest.raises(NewerFormat, match="upgrade"):
        Index.read(file)


def test_only_whole_folders_at_the_start_of_a_path_are_translated():
    then, now = {"tmp": "/tmp", "home": "/a", "root": "/a/p"}, {"tmp": "/job", "home": "/b", "root": "/work"}
    moved = Relocation([then], now, is_literal=lambda folder: folder == "/tmp")
    same = ["/tmp/x", "/ab", "see /a/x", 1]
    assert moved.forward(same) is same
    here = moved.forward({"/a/p/x": ("/a/px", Path("/a/p"))})
    assert here == {"/work/x": ("/b/px", Path("/work"))}
    assert list(moved.backward(here)) == [{"/a/p/x": ("/a/px", Path("/a/p"))}]
    assert not Relocation([now], now)
