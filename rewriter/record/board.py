"""The run's TensorBoard writer. After a resume its files read as if the run had never been broken."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rewriter.process.observer import Observer
from rewriter.record import eventfile
from rewriter.record.recorder import Recorder
from rewriter.script.project import read_bytes
from rewriter.store import disk

_PREFIX, _SUFFIX = "events.out.tfevents.", ".detrain"


def number_in(value: Any) -> float:
    """Read a number, or a tensor of one element, without a trace in any graph."""
    return float(value.item() if hasattr(value, "item") else value.numpy() if hasattr(value, "numpy") else value)


class Board:
    """What `tensorboard_writer()` returns, with `SummaryWriter`'s methods. With no step given, it takes the run's."""

    def __init__(self, find: Callable[[], EventLog | None]) -> None:
        self._find = find

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        self._write(eventfile.scalar(tag, number_in(scalar_value)), global_step)

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: int | None = None) -> None:
        values = (eventfile.scalar(f"{main_tag}/{tag}", number_in(value)) for tag, value in tag_scalar_dict.items())
        self._write(b"".join(values), global_step)

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        self._write(eventfile.text(tag, text_string), global_step)

    def flush(self) -> None:
        """Nothing is held back, so that a kill loses nothing."""

    def close(self) -> None:
        """The file is the run's, and stays open for its other writers."""

    def __enter__(self) -> Board:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, values: bytes, step: int | None) -> None:
        if log := self._find():
            log.write(values, step)


class EventLog(Observer):
    """The run's event files. Each start adds one, and first cuts the earlier ones back to its checkpoint."""

    @classmethod
    def of(cls, recorder: Recorder) -> EventLog:
        process = recorder.process
        log = next((each for each in process.observers if isinstance(each, cls)), None)
        if log is None:
            process.observers.append(log := cls(recorder))
            process.on_close(log._close)
        return log

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._descriptor: int | None = None
        self._lock = threading.RLock()

    def write(self, values: bytes, step: int | None, *, stamp: int | None = None) -> None:
        recorder, session = self._recorder, self._recorder.process.session
        if session is None or session.restoring:
            return
        # What a resumed script does on its way to the checkpoint is in the files already.
        if session.is_resuming:
            return
        step = session.step + bool(session.active) if step is None else int(step)
        with self._lock, recorder.guarded("the TensorBoard log"):
            stamp = recorder.last_checkpoint if stamp is None else stamp
            if self._descriptor is None:
                self._descriptor = self._open(recorder, stamp)
            record, size = eventfile.summary(values, step, stamp), os.lseek(self._descriptor, 0, os.SEEK_END)
            try:
                disk.write_all(self._descriptor, record)
            except OSError:
                os.ftruncate(self._descriptor, size)  # Half a record would hide all that follows it.
                raise

    def _close(self) -> None:
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self, recorder: Recorder, stamp: int) -> int:
        rank = recorder.process.rank
        folder = recorder.folder / "logs" / (f"rank{rank}" if rank else "")
        folder.mkdir(disk.FOLDER_MODE, parents=True, exist_ok=True)
        earlier = sorted(folder.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))
        _drop_what_is_redone(earlier, recorder.resumed_checkpoint)
        # TensorBoard reads files in the order of their names, whatever the hosts' clocks say.
        second = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in earlier)])
        descriptor = disk.create(folder / f"{_PREFIX}{second:010d}{_SUFFIX}")
        disk.write_all(descriptor, eventfile.opening(stamp))
        return descriptor


def _drop_what_is_redone(files: list[Path], checkpoint: int) -> None:
    for path in reversed(files):
        kept = 0
        for end, stamp in eventfile.stamps(read_bytes(str(path))):
            if stamp >= checkpoint:
                break
            kept = end
        if kept:
            os.truncate(path, kept)
            return
        path.unlink()
