"""The journal's format, its size, and setting files aside across filesystems."""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest
from harness import ROOT
from written import tree

from rewriter.errors import DetrainError
from rewriter.runtime.outputs import ledger, vault
from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.ledger import LOG, ORIGIN, Cut, Entry, Ledger
from rewriter.runtime.outputs.rewind import Rewind


def folder_in(root):
    return root / "runs" / "run" / "journal" / "rank0"


def go(root, mark):
    rewind = Rewind(Journal(folder_in(root), root), root)
    rewind.begin()
    rewind.move_to(rewind.ledger.manifest(mark))
    rewind.finish()
    rewind.ledger.close()
    return rewind.troubles


def test_the_first_format_still_opens(tmp_path):
    root = shutil.copytree(ROOT / "fixtures" / "formats" / "journal-1", tmp_path / "project")
    assert not go(root, 1)
    assert tree(root / "out") == {"last.txt": b"first", "steps.txt": b"one\n"}


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / LOG).write_text('["format", 2, 0]\n')
    with pytest.raises(DetrainError, match=r"format 2.*upgrade"):
        Ledger(tmp_path, tmp_path)


def test_half_a_line_is_dropped(tmp_path):
    (tmp_path / LOG).write_text('["format", 1, 0]\n["note", "a", 1]\n["note", "b"')
    written = Ledger(tmp_path, tmp_path)
    written.note("c", 3)
    written.close()
    assert [Ledger(tmp_path, tmp_path).notes.get(name) for name in "abc"] == [1, None, 3]


def test_forgetting_marks_changes_no_other_and_keeps_the_log_short(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_SLACK", 4000)
    draw, written = random.Random(0), Ledger(tmp_path, tmp_path)
    paths = [str(tmp_path / name) for name in "abcde"]
    for path in paths:
        written.set_entry(path, Entry(None, None))
    wanted = {ORIGIN: dict.fromkeys(paths)}
    for number in range(600):
        parent = draw.choice(list(wanted)[-2:])
        changes = {path: Cut(f"v{number}", number) for path in draw.sample(paths, 2)}
        wanted[written.add_mark(parent, changes)] = wanted[parent] | changes
        if len(wanted) > 5:
            del wanted[draw.choice(list(wanted)[1:-1])]
        written.keep_marks(wanted)
    written.close()
    for tables in (written, Ledger(tmp_path, tmp_path)):
        assert {mark: tables.manifest(mark) for mark in wanted} == wanted
        assert set(tables.uses) == {cut.version for mark in tables.marks.values() for cut in mark.changes.values()}
    assert (tmp_path / LOG).stat().st_size < 10_000


@pytest.mark.parametrize("size", [10, 5000])
def test_outputs_on_another_filesystem(tmp_path, monkeypatch, size):
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def within_one_filesystem(call):
        def checked(source, target):
            if Path(source).is_relative_to(scratch) != Path(target).is_relative_to(scratch):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            call(source, target)

        return checked

    for name in ("rename", "link"):
        monkeypatch.setattr(os, name, within_one_filesystem(getattr(os, name)))
    monkeypatch.setattr(vault, "LARGE", 1000)
    journal, path = Journal(folder_in(tmp_path), tmp_path), str(scratch / "last.pt")
    journal.enter(path, "")
    journal.will_replace(path)
    Path(path).write_bytes(b"x" * size)
    mark = journal.mark()
    journal.ledger.close()

    assert not go(tmp_path, ORIGIN)
    (aside,) = tmp_path.rglob("*-last.pt")
    assert aside.is_relative_to(scratch) == (size > 1000), "only a small file is worth copying"
    assert not go(tmp_path, mark)
    assert Path(path).read_bytes() == b"x" * size
    assert not aside.exists()
