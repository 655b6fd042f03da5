"""The journal's formats, its size, and setting files aside across filesystems."""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest
from harness import ROOT
from written import tree

from rewriter.errors import DetrainError
from rewriter.outputs import backups
from rewriter.outputs import journal as journal_module
from rewriter.outputs.contents import Content
from rewriter.outputs.journal import AWAY, LOG, ORIGIN, Change, Journal
from rewriter.outputs.plans import Planner
from rewriter.outputs.rollback import Rollback, carry_out, come_back
from rewriter.outputs.tracker import REPLACE, Tracker


def journal_in(root):
    return Journal(root / "runs" / "run" / "journal" / "rank0", root)


def go(root, mark):
    tracker = Tracker(journal_in(root))
    tracker.journal.note(AWAY, tracker.began)
    planner = Planner(tracker)
    planner.survey()
    carry_out([Rollback(tracker, planner, planner.at_snapshot({0: mark}, 0, forced=False))])
    come_back(tracker)
    tracker.journal.close()
    return planner.troubles


def write_log(root, text):
    folder = journal_in(root).folder
    folder.mkdir(parents=True)
    (folder / LOG).write_text(text)


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_opens(tmp_path, version):
    root = shutil.copytree(ROOT / "fixtures" / "formats" / f"journal-{version}", tmp_path / "project")
    assert not go(root, 1)
    assert tree(root / "out") == {"last.txt": b"first", "steps.txt": b"one\n"}


def test_a_newer_format_is_refused_by_name(tmp_path):
    write_log(tmp_path, '["format", 3, 0]\n')
    with pytest.raises(DetrainError, match=r"format 3.*upgrade"):
        journal_in(tmp_path)


def test_half_a_line_is_dropped(tmp_path):
    write_log(tmp_path, '["format", 2, 0]\n["note", "a", 1]\n["note", "b"')
    written = journal_in(tmp_path)
    written.note("c", 3)
    written.close()
    assert [journal_in(tmp_path).notes.get(name) for name in "abc"] == [1, None, 3]


def test_forgetting_marks_changes_no_other_and_keeps_the_log_short(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "_SLACK", 4000)
    draw, written = random.Random(0), journal_in(tmp_path)
    paths = [str(tmp_path / name) for name in "abcde"]
    wanted = {ORIGIN: {}}
    for number in range(600):
        parent = draw.choice(list(wanted)[-2:])
        changes = {path: Change(Content(f"v{number}", number), number) for path in draw.sample(paths, 2)}
        wanted[written.add_mark(parent, number, changes)] = wanted[parent] | changes
        if len(wanted) > 5:
            del wanted[draw.choice(list(wanted)[1:-1])]
        written.keep_marks(wanted)
    written.close()
    for tables in (written, journal_in(tmp_path)):
        assert {mark: tables.manifest(mark) for mark in wanted} == wanted
    assert (written.folder / LOG).stat().st_size < 12_000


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

    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, within_one_filesystem(getattr(os, name)))
    monkeypatch.setattr(backups, "LARGE", 1000)
    tracker, path = Tracker(journal_in(tmp_path)), str(scratch / "last.pt")
    tracker.before(path, REPLACE)
    Path(path).write_bytes(b"x" * size)
    tracker.after(path)
    mark = tracker.mark()
    tracker.journal.close()

    assert not go(tmp_path, ORIGIN)
    (aside,) = tmp_path.rglob("*-last.pt")
    assert aside.is_relative_to(scratch) == (size > 1000), "only a small file is worth copying"
    assert not go(tmp_path, mark)
    assert Path(path).read_bytes() == b"x" * size
    assert not aside.exists()
