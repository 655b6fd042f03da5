"""Record the readings of a set-up, and hand them out again when a resume runs it.

The script as a whole has a set-up, and so has each iteration of a loop that a resume could start from. The readings go
into the mark of each loop that is entered there, and so into every checkpoint that needs them. A process that has
entered no loop yet, or leaves the training to its children, keeps them in a file of its run.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from rewriter import debug, messages
from rewriter.determinism.readings import stored, timers
from rewriter.determinism.readings.places import Place, Places, Treatment, innermost
from rewriter.determinism.readings.sources import Source
from rewriter.determinism.readings.stored import Readings
from rewriter.process import Process, current
from rewriter.process.entropy import derive
from rewriter.process.observer import Observer
from rewriter.store import Checkpoint, Damaged, NewerFormat, Run

if TYPE_CHECKING:
    from rewriter.engine.loops import Level, Loop

_MOST_PER_PLACE = 1000
_PARENT_RUN = "_DETRAIN_READINGS"
_MARK = "readings"


class Replay(Observer):
    def __init__(self, process: Process) -> None:
        self._process, self._places = process, Places(process.project)
        self._top: Readings = {}
        self._iterations: weakref.WeakKeyDictionary[Level, tuple[int, Readings]] = weakref.WeakKeyDictionary()
        self._in_loops: set[tuple[int, int]] = set()
        """Instructions known to lie in a `while` loop, which saves a walk of the stack."""
        self._file: Path | None = None
        self._on_file: Readings = {}
        self._is_child = self._busy = self._repeated = False
        self._doubts: dict[str, Readings] = {}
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

    def take(self, source: Source, value: Any, frame: FrameType) -> Any:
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
            self._doubts[f"{source.name}() will be read anew by a resume: {messages.told(error)}"] = self._top
            return value
        finally:
            self._busy = False

    def _take(self, place: Place, source: Source, true: Any, loop: Loop | None) -> Any:
        readings, both = self._readings(loop), place.treatment is Treatment.BOTH
        if place.treatment is Treatment.TORN or (both and type(true) not in timers.CLASSES):
            doubt = (
                f"{place.where} reads {source.origin.value} both for a name or seed and for a use that needs the true "
                "value, so a resume will give it a new one; read it once for each use"
            )
            self._doubts[doubt] = readings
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
        if session and not session.top.entered and not count & (count + 1):  # Ever more rarely, in a plain loop.
            self._write()
        return timers.both(value, true) if both and value is not true else value

    def _readings(self, loop: Loop | None) -> Readings:
        if loop is None:
            return self._top
        if self._iterations.get(loop, (None,))[0] != loop.count:
            self._iterations[loop] = (loop.count, {})
        return self._iterations[loop][1]

    def _earlier(self, key: str, loop: Loop | None, readings: Readings) -> list[Any]:
        """Return what a place got in the start that is being resumed."""
        session = self._process.session
        pending = (loop or session.top).pending if session else []
        saved = {} if loop else self._on_file
        if pending:
            saved = saved | stored.unpack(pending[-1].mark.get(_MARK))
        if key in saved:
            return saved[key]
        # What is made on first use may be asked for from elsewhere this time.
        alike = [each for each in saved if innermost(each) == innermost(key)]
        is_first = all(each == key or innermost(each) != innermost(key) for each in readings)
        return saved[alike[0]] if len(alike) == 1 and is_first else []

    def entered(self, loop: Loop) -> None:
        outer = None if loop.parent is loop.session.top else loop.parent
        if readings := self._readings(outer):  # type: ignore[arg-type]
            loop.entry.mark[_MARK] = stored.pack(readings)
        for doubt in [doubt for doubt, about in self._doubts.items() if about is readings]:
            self._process.warn("reading", doubt)

    def opened(self, run: Run, checkpoint: Checkpoint | None) -> None:
        if not self._is_child:
            self._use_file(run.folder, f"rank{self._process.rank}")
        self._write()

    def abandoned(self) -> bool:
        """Another experiment must not have this one's folder or seed."""
        session = self._process.session
        if self._repeated and session and not session.selector.can_relaunch():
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
        parent_run: list[str] = []

        def before_start() -> None:
            session = self._process.session
            parent_run.clear()
            if session and not any(map(_is_inside, session.active)):
                parent_run.append(str(session.run.folder))
                self._write()

        def prepare(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
            before_start()
            return {**original(name), "detrain readings": [_Handover(folder) for folder in parent_run]}

        if self._process.child:
            self.become_child(os.environ.pop(_PARENT_RUN, None))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=before_start, after_in_child=lambda: self.become_child(*parent_run))
        self._process.on_import(
            "multiprocessing.spawn", lambda spawn: self._process.patcher.wrap(spawn, "get_preparation_data", prepare)
        )

    def become_child(self, parent_run: str | None = None) -> None:
        self._is_child, self._busy, self._repeated = True, False, False
        self._top, self._file, self._on_file = {}, None, {}
        if parent_run:
            self._use_file(Path(parent_run), f"child{derive(self._process.entropy.read()[0]):032x}")


def _is_inside(loop: Loop) -> bool:
    """A `while` loop that was left by `break` or `return` counts as open until the next loop begins."""
    if loop.lines is None:
        return True
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not loop.frame:
        frame = frame.f_back
    return frame is not None and frame.f_lineno in loop.lines


class _Handover:
    """Unpickled in a spawned child, before that imports the script."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return _receive, (self.folder,)


def _receive(folder: str) -> None:
    if process := current():  # A fork server has imported the script already.
        next(each for each in process.observers if isinstance(each, Replay)).become_child(folder)
    else:
        os.environ[_PARENT_RUN] = folder
