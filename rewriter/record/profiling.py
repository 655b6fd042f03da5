"""DETRAIN_PROFILE: the framework's profiler, stepped by our loop."""

from __future__ import annotations

import sys
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any

from rewriter.errors import DetrainError
from rewriter.process.adapters import probes
from rewriter.process.observer import LoopView, Observer
from rewriter.record.recorder import Recorder


@dataclass(frozen=True)
class ProfileSchedule:
    wait: int = 1
    warmup: int = 1
    active: int = 3
    repeat: int = 1
    """Cycles; 0 goes on to the end of the run."""

    def phase(self, done: int) -> str:
        """Name the part of the cycle in which the step after `done` steps falls."""
        cycle, place = divmod(done, self.wait + self.warmup + self.active)
        if place < self.wait or 0 < self.repeat <= cycle:
            return "wait"
        return "warmup" if place < self.wait + self.warmup else "active"

    def ends_cycle(self, done: int) -> bool:
        return done % (self.wait + self.warmup + self.active) == 0


def parse_schedule(text: str) -> ProfileSchedule | None:
    word = text.strip().lower()
    if word in ("0", "false", "no", "off", "1", "true", "yes", "on"):
        return ProfileSchedule() if word in ("1", "true", "yes", "on") else None
    pairs = [part.partition("=")[::2] for part in word.replace(",", " ").split()]
    names = [field.name for field in fields(ProfileSchedule)]
    if all(name in names and count.isascii() and count.isdigit() for name, count in pairs):
        schedule = ProfileSchedule(**{name: int(count) for name, count in pairs})
        if schedule.active:
            return schedule
    raise DetrainError(
        f"DETRAIN_PROFILE: {text!r} is not a schedule; give 1, or counts such as wait=1,warmup=1,active=3,repeat=1 "
        "with active above 0"
    )


class Profiling(Observer):
    """Steps are counted from the start of this process, so that a resumed run can be profiled too."""

    def __init__(self, recorder: Recorder, schedule: ProfileSchedule) -> None:
        self._recorder, self._process, self._schedule = recorder, recorder.process, schedule
        self._profiler: Any = None
        self._done = 0
        self._is_begun = self._is_off = False

    def entered(self, loop: LoopView) -> None:
        if not self._is_begun and not loop.will_restore:
            self._prepare(loop)

    def restored(self, loop: LoopView) -> None:
        if not self._is_begun and not loop.will_restore_inner:
            self._prepare(loop)

    def stepped(self, loop: LoopView) -> None:
        if self._is_begun:
            self._done += 1
            if self._schedule.ends_cycle(self._done):
                self._stop()
        self._prepare(loop)

    def closed(self, finished: bool) -> None:
        self._stop()

    def _prepare(self, loop: LoopView) -> None:
        """Set the profiler for the step that comes next."""
        self._is_begun, phase = True, self._schedule.phase(self._done)
        if self._is_off or phase == "wait":
            return
        self._is_off = True  # It stays so unless all below goes well.
        if (framework := self._framework()) is None:
            self._process.warn("record", "DETRAIN_PROFILE is set, but the script uses neither PyTorch nor TensorFlow")
            return
        with self._recorder.guarded("the profile"):
            if self._profiler is None:
                folder = self._recorder.folder / "logs"
                folder.mkdir(exist_ok=True)
                self._profiler = probes(framework).Profiler(folder, self._process.rank)
            if phase == "warmup":
                self._profiler.warm_up()
            else:
                self._profiler.record(loop.session.step + 1)
            self._is_off = False

    def _stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None and not self._is_off:
            with self._recorder.guarded("the profile"):
                profiler.stop()

    def _framework(self) -> str | None:
        """Either may be loaded for the other's sake, so go by what the project's own modules refer to."""
        values = (value for module in self._process.project.modules().values() for value in vars(module).values())
        homes = (value.__name__ if type(value) is ModuleType else type(value).__module__ for value in values)
        named = {str(home).partition(".")[0] for home in homes}
        order = (
            ["tensorflow", "torch"]
            if "torch" not in named and named & {"keras", "tensorflow"}
            else ["torch", "tensorflow"]
        )
        return next((name for name in order if name in sys.modules), None)
