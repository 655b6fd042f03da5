"""Record the readings of a set-up, and hand them out again when a resume runs it.

The script as a whole has a set-up, and so has each iteration of a loop that a resume could start from. The readings go
into the mark of each loop that is entered there, and so into every checkpoint that needs them. A process that has
entered no loop yet, or leaves the training to its children, keeps them in a file of its run.
"""

from __future__ import annotations

import os
import threading
import weakref
from pathlib import Path
from types import FrameType
from typing import Any

from rewriter import debug, messages
from rewriter.cpython import switch
from rewriter.determinism.readings import sources, stored, timers
from rewriter.determinism.readings.places import Place, Places, Treatment, innermost
from rewriter.determinism.readings.sources import ReadingSource
from rewriter.determinism.readings.stored import Readings
from rewriter.process import Process, current
from rewriter.process.entropy import derive
from rewriter.process.observer import LoopView, Observer
from rewriter.process.spawning import send_to_spawned
from rewriter.script import stack
from rewriter.store import Checkpoint, Damaged, NewerFormat, Run

_MOST_PER_PLACE = 1000
_PARENT_RUN = "_DETRAIN_READINGS"
_MARK = "readings"


def install(process: Process) -> None:
    """Call this after seeding, which gives a child process the stream by which it is known."""
    replay = ReadingReplay(process)
    process.observers.append(replay)
    process.handlers.register_plain(*timers.CLASSES.values())
    replay.follow_children()
    replay.missed = sources.install(process, replay.is_setting_up, replay.take)


class ReadingReplay(Observer):
    """Keeps this start's readings, and looks up those of the start that is being resumed."""

    def __init__(self, process: Process) -> None:
        self._process, self._places = process, Places(process.project)
        self.missed: list[ReadingSource] = []
        """Sources that could not be intercepted. The first loop warns of those that the project seems to need."""
        self._top: Readings = {}
        self._iterations: weakref.WeakKeyDictionary[LoopView, tuple[int, Readings]] = weakref.WeakKeyDictionary()
        self._in_loops: set[tuple[int, int]] = set()
        """Instructions known to lie in a `while` loop, which saves a walk of the stack."""
        self._file: Path | None = None
        self._on_file: Readings = {}
        self._is_child = self._busy = self._repeated = False
        self._warnings: dict[str, Readings] = {}
        """Warnings, each with the set-up that it is about. They matter only once a loop is entered there."""

    def is_setting_up(self) -> bool:
        """Tell whether a resume could run this code again. Each reading in a training loop pays for this."""
        session = self._process.session
        if session is None:
            return self._file is not None
        if not session.active or (loop := session.active[-1]).covered:
            return True
        if loop.lines is None or (position := (id(loop.frame.f_code), loop.frame.f_lasti)) in self._in_loops:
            return False
        if inside := _is_inside(loop):
            self._in_loops.add(position)
        return not inside

    def take(self, source: ReadingSource, value: Any, frame: FrameType) -> Any:
        """Return what the script gets for a reading whose true value is `value`."""
        if self._busy or threading.get_ident() != threading.main_thread().ident:
            return value
        self._busy = True
        try:
            place, session = self._places.find(source, frame), self._process.session
            if place is None or place.treatment is Treatment.TRUE or (session and session.restoring):
                return value
            level = next(filter(_is_inside, reversed(session.active)), None) if session else None
            return self._take(place, source, value, level) if level is None or level.covered else value
        except NewerFormat as error:
            raise messages.stop(error) from None
        except Exception as error:  # Reading the clock must not fail, even in a recursion that leaves us no stack.
            self._warnings[f"{source.name}() will be read anew by a resume: {messages.told(error)}"] = self._top
            return value
        finally:
            self._busy = False

    def _take(self, place: Place, source: ReadingSource, true: Any, loop: LoopView | None) -> Any:
        readings, both = self._readings(loop), place.treatment is Treatment.BOTH
        if place.treatment is Treatment.CONFLICT or (both and type(true) not in timers.CLASSES):
            warning = (
                f"{place.where} reads {source.origin.value} both for a name or seed and for a use that needs the true "
                "value, so a resume will give it a new one; read it once for each use"
            )
            self._warnings[warning] = readings
            return true
        count = len(readings.get(place.key, ()))
        if count >= _MOST_PER_PLACE:
            return true
        value, earlier = true, self._earlier(place.key, loop, readings)
        # Where the first start's files are left in place, its names would clash with them.
        if count < len(earlier) and (place.is_seed or self._process.settings.outputs):
            with debug.suppress(TypeError, ValueError):
                value, self._repeated = stored.decode(earlier[count], true), True
        readings.setdefault(place.key, []).append(stored.encode(value))
        session = self._process.session
        if session and not session.loops_entered and not count & (count + 1):  # Ever more rarely, in a plain loop.
            self._write()
        return timers.both(value, true) if both and value is not true else value

    def _readings(self, loop: LoopView | None) -> Readings:
        if loop is None:
            return self._top
        if self._iterations.get(loop, (None,))[0] != loop.count:
            self._iterations[loop] = (loop.count, {})
        return self._iterations[loop][1]

    def _earlier(self, key: str, loop: LoopView | None, readings: Readings) -> list[Any]:
        """Return what a place got in the start that is being resumed."""
        session = self._process.session
        saved = {} if loop else self._on_file
        if session:
            saved = saved | stored.unpack(session.awaited_mark(loop).get(_MARK))
        if key in saved:
            return saved[key]
        # What is made on first use may be asked for from elsewhere this time.
        alike = [each for each in saved if innermost(each) == innermost(key)]
        is_first = all(each == key or innermost(each) != innermost(key) for each in readings)
        return saved[alike[0]] if len(alike) == 1 and is_first else []

    def entered(self, loop: LoopView) -> None:
        if readings := self._readings(loop.outer):
            loop.mark[_MARK] = stored.pack(readings)
        while self.missed:
            source = self.missed.pop()
            if places := self._places.needing(source):
                self._process.warn(
                    "reading",
                    f"a resume cannot repeat {source.name}() {switch.UNAVAILABLE}, so a name or seed made from it "
                    f"will differ ({messages.some(places, 3)}); use time.strftime() or time.time() there",
                )
        for warning in [warning for warning, about in self._warnings.items() if about is readings]:
            self._process.warn("reading", warning)

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        if not self._is_child:
            self._use_file(run.folder, f"rank{self._process.rank}")
        self._write()

    def abandoned(self) -> bool:
        """Another experiment must not have this one's folder or seed."""
        session = self._process.session
        if self._repeated and session and not session.can_relaunch():
            self._process.warn(
                "reading",
                "this new run has the stamped names and clock seeds of the old one; "
                "start it with DETRAIN_RESUME=never to give it its own",
            )
        return self._repeated

    def _use_file(self, run_folder: Path, name: str) -> None:
        self._file, self._on_file = run_folder / stored.FOLDER / f"{name}.json", {}
        try:
            self._on_file = stored.read(self._file)
        except NewerFormat as error:
            raise messages.stop(error) from None
        except (OSError, Damaged) as error:
            self._process.warn("damaged", f"the clock readings in {self._file} cannot be read: {error}")

    def _write(self) -> None:
        merged = self._on_file | {
            key: [*values, *self._on_file.get(key, [])[len(values) :]] for key, values in self._top.items()
        }
        if self._file and self._process.session and merged != self._on_file:
            with debug.suppress(OSError):  # A checkpoint has them too, and its writer reports the trouble.
                stored.write(self._file, merged)
                self._on_file = merged

    def follow_children(self) -> None:
        """A child process may turn out to be a rank. Only then does it store readings, in its parent's run."""
        parent_run: str | None = None

        def before_start() -> str | None:
            nonlocal parent_run
            session, parent_run = self._process.session, None
            if session and not any(map(_is_inside, session.active)):
                parent_run = str(session.run.folder)
                self._write()
            return parent_run

        if self._process.child:
            self.become_child(os.environ.pop(_PARENT_RUN, None))
        self._process.patcher.at_fork(before=before_start, after_in_child=lambda: self.become_child(parent_run))
        send_to_spawned(self._process, before_start, _receive)

    def become_child(self, parent_run: str | None) -> None:
        self._is_child, self._busy, self._repeated = True, False, False
        self._top, self._file, self._on_file = {}, None, {}
        if parent_run:
            self._use_file(Path(parent_run), f"child{derive(self._process.entropy.read()[0]):032x}")


def _is_inside(loop: LoopView) -> bool:
    """Tell whether the script is in a loop. A `while` that it left by `break` or `return` is still listed as open."""
    return loop.lines is None or (loop.frame in stack.frames() and loop.frame.f_lineno in loop.lines)


def _receive(folder: str) -> None:
    if process := current():  # A fork server has imported the script already.
        next(each for each in process.observers if isinstance(each, ReadingReplay)).become_child(folder)
    else:
        os.environ[_PARENT_RUN] = folder
