"""Ties the journal to the run: a mark goes into every link, and a resume passes through the marks of its chain."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewriter.errors import DetrainError
from rewriter.runtime.observer import Observer
from rewriter.runtime.outputs import aliases, others, stamps, words
from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.ledger import LOG, ORIGIN
from rewriter.runtime.outputs.replay import Replay, is_trusted, return_stranded
from rewriter.runtime.outputs.vault import LARGE
from rewriter.runtime.outputs.watch import Watch
from rewriter.store import disk, names

if TYPE_CHECKING:
    from rewriter.runtime.loops import Loop
    from rewriter.runtime.process import Process
    from rewriter.store import Checkpoint, Run

Saved = tuple[str | None, int, dict[str, Any]]
"""What a link holds: the journal's name, a mark, and the variables that stand in the outputs' names."""

_CHAINS = "checkpoints"
_MOST_NAMES = 300


class Keeper(Observer):
    def __init__(self, process: Process) -> None:
        self.process, self.watch = process, Watch(process)
        self.flushers: list[Callable[[], None]] = []
        self._replay: Replay | None = None
        self._run: Run | None = None
        self._resumed_from: Checkpoint | None = None
        self._inherited: Journal | None = None
        self._marks: dict[str, int] = {}
        """By the id of each link in the chain."""
        self._latest = ORIGIN
        self._restored = False

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        process, watch = self.process, self.watch
        self._run, self._resumed_from = run, checkpoint
        folder = others.journal_folder(run.folder, process.rank)
        watch.scope.excluded.append(os.path.realpath(run.folder))
        try:
            with watch.own_work():
                for stranded in (
                    return_stranded(run.folder.parent, run.folder, process.root) if not process.rank else ()
                ):
                    process.say(f"put back the files that {stranded} had set aside")
                if (
                    checkpoint
                    and checkpoint.run.folder != run.folder
                    and checkpoint.run.folder.parent == run.folder.parent
                ):
                    _inherit(others.journal_folder(checkpoint.run.folder, process.rank), folder)
                if (folder / LOG).exists() and not is_trusted(folder):
                    raise DetrainError(f"{folder / LOG} is another user's, or anyone may write it")
                watch.journal = Journal(folder, process.root)
        except (OSError, DetrainError) as error:
            watch.journal, watch.failure = None, error
        watch.attempt(self._begin)
        if process.ranks > 1 and (run.folder / others.JOURNAL).is_dir() and not self._inherited:
            with watch.own_work():
                if not others.wait_for_ranks(run.folder, process.rank, process.ranks):
                    process.warn("outputs", "other ranks have not set their files aside, so set-up may find them")
        self._report()

    def _begin(self, journal: Journal) -> None:
        if self._inherited:
            self._take_over(journal, self._inherited)
        elif journal.entries:
            journal.ledger.note("root", str(self.process.root))
            self._replay = Replay(self.watch, journal)
            self._replay.begin()

    def _take_over(self, journal: Journal, old: Journal) -> None:
        """Set-up has run under another run's journal, and will not run again."""
        journal.handles, journal.maybe_held = old.handles, old.maybe_held
        for path, site in old.touched.items():
            if entry := old.entries.get(path):
                journal.enter(path, site, existed=entry.origin is not None)
                journal.cut(path)

    def abandoned(self) -> bool:
        journal, launch = self.watch.journal, self._session().opening.launch
        if journal is None or not journal.entries:
            return False
        again = launch.is_ours and self.process.ranks == 1
        self._flush()
        if self._replay is None:  # Nothing was set aside, so set-up has seen the files as a new run would.
            again = False
            with self.watch.own_work():
                journal.ledger.close()
                shutil.rmtree(journal.ledger.folder, ignore_errors=True)
        else:
            self.watch.attempt(lambda _: self._replay and self._replay.put_back(for_good=again))
            journal.ledger.close()
        self._replay, self._inherited, self.watch.journal = None, journal, None
        return again

    def entered(self, loop: Loop) -> None:
        self.watch.stage = "loop"
        if self._replay and self._resumed_from is None:
            self._catch_up()

    def restored(self, loop: Loop) -> None:
        if self._replay and not self._is_catching_up():
            self._catch_up()
        self._report()

    def read(self) -> Saved:
        if self.watch.journal is None or not self.watch.journal.entries:
            self._report()
            return None, ORIGIN, {}
        if self._replay and not self._is_catching_up():
            self._catch_up()
        self._flush()
        saved: Saved | None = self.watch.attempt(self._mark)
        self._report()
        return saved or ("", ORIGIN, {})

    def _mark(self, journal: Journal) -> Saved:
        chain = self._chain()
        if "name" not in journal.ledger.notes:
            journal.ledger.note("name", disk.token())
        self._latest = journal.mark()
        if self._replay is None:
            journal.collect(chain.union(*journal.ledger.notes.get(_CHAINS, {}).values()))
        outputs = "\0".join(map(journal.ledger.shorten, islice(journal.entries, _MOST_NAMES)))
        return journal.ledger.notes["name"], self._latest, stamps.in_names(self.process, outputs)

    def write(self, saved: Saved) -> None:
        name, mark, first_names = saved

        def restore(journal: Journal) -> bool:
            self._chain()
            known = name is None or (
                name == journal.ledger.notes.get("name") and mark in {ORIGIN, *journal.ledger.marks}
            )
            self._latest = mark if known else ORIGIN
            if self._replay:
                self._replay.restore(mark if known else None, first_names, edited=self._session().forced)
            return known

        self._restored = True
        self._flush()
        if self.watch.attempt(restore) is False:
            text = "the journal of the script's files has no record of this checkpoint, so they are not put back"
            self.process.say(text) if self._session().forced else self.process.warn("outputs", text)

    def saved(self, number: int, step: int, pause_seconds: float) -> None:
        if self.watch.journal and self.watch.journal.entries:
            self.watch.attempt(lambda journal: self._note_chain(journal, number))

    def _note_chain(self, journal: Journal, number: int) -> None:
        """The writer has finished with every checkpoint before this one, so those that are not on disk are gone."""
        assert self._run
        there = {entry.number for entry in names.scan(self._run.folder / names.FOLDER) if entry.kind == "json"}
        chains = {int(key): marks for key, marks in journal.ledger.notes.get(_CHAINS, {}).items() if int(key) in there}
        chains[number] = sorted(self._chain())
        journal.ledger.note(_CHAINS, {str(key): marks for key, marks in chains.items()})
        # With several ranks the newest checkpoints may not be complete yet.
        recent = [mark for key in sorted(chains)[-3 if self.process.ranks > 1 else -2 :] for mark in chains[key]]
        if self._replay is None:
            journal.collect({mark for marks in chains.values() for mark in marks}, recent)

    def committed(self, number: int, seconds: float) -> None:
        """After a power cut the files must reach as far as the checkpoint. This runs beside the training."""
        if (journal := self.watch.journal) is None or not journal.unsynced:
            return
        with self.watch.lock:
            paths, journal.unsynced = journal.unsynced, set()
        for path in (*paths, journal.ledger.folder / LOG):
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
                try:
                    disk.sync(descriptor)
                finally:
                    os.close(descriptor)

    def closed(self, finished: bool) -> None:
        def close(journal: Journal) -> None:
            if replay:
                replay.put_back(for_good=True)
            aliases.unlink(journal)
            chains = journal.ledger.notes.get(_CHAINS, {})
            if finished and chains:
                journal.collect(self._chain().union(chains[max(chains, key=int)]))
            journal.vault.tidy()

        if self._replay and (finished or (self._restored and not self._is_catching_up())):
            self._catch_up()
        replay, self._replay = self._replay, None
        if self.watch.journal and self.watch.journal.entries:
            self._flush()
            self.watch.attempt(close)

    def forked(self) -> None:
        """What a child process writes is not journalled."""
        journal, self.watch.journal = self.watch.journal, None
        self.watch.ghosts.lay()
        if journal and journal.handles:
            others.note_child(journal.ledger.folder)

    def _catch_up(self) -> None:
        def finish(journal: Journal) -> None:
            if self._resumed_from:
                self._note_chain(journal, self._resumed_from.number)
            news.extend(words.of_resume(replay.joined, replay.finish(), journal))

        replay, news = self._replay, list[str]()
        assert replay
        self.watch.attempt(finish)
        self._report()
        self._replay = None
        for line in news:
            self.process.say(line)

    def _is_catching_up(self) -> bool:
        session = self._session()
        return bool(session.top.pending) or any(loop.pending or loop.target for loop in session.active)

    def _chain(self) -> set[int]:
        """A link that we have not seen yet was made, or restored, with the mark that we last dealt in."""
        self._marks = {link.id: self._marks.get(link.id, self._latest) for link in self._session().top.entry.links()}
        return set(self._marks.values())

    def _session(self) -> Any:
        return self.process.session

    def _flush(self) -> None:
        """Not under the lock: another thread may hold a file's own lock while it waits for ours."""
        for flush in self.flushers:
            flush()
        for handle in tuple(self.watch.journal.handles if self.watch.journal else ()):
            handle.flush()

    def _report(self) -> None:
        if (failure := self.watch.failure) is not None:
            self.watch.failure = None
            self.process.warn("outputs", words.of_failure(failure, self._run and self._run.folder / others.JOURNAL))
        if self._replay and self._replay.rewind.troubles:
            troubles = dict(self._replay.rewind.troubles)
            self._replay.rewind.troubles.clear()
            for text in words.of_troubles(troubles, self._replay.journal):
                self.process.warn("outputs", text)


def _inherit(source: Path, folder: Path) -> None:
    """A run that branches off an older checkpoint starts with a copy of that run's journal."""

    def copy(old: str, new: str) -> None:
        with contextlib.suppress(OSError):
            if os.path.getsize(old) > LARGE and os.path.basename(old) != LOG:
                return os.link(old, new)
        shutil.copy2(old, new)

    if (source / LOG).exists() and is_trusted(source) and not folder.exists():
        partial = folder.with_name(f"{disk.token()}.tmp")
        shutil.copytree(source, partial, copy_function=copy)
        partial.rename(folder)
