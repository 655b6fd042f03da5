"""Small runs to test the store with, made without the runtime."""

import os
import random
from pathlib import Path

from rewriter.store import LoopSnapshot, Run, Tensor, Writer, create_run

RECORD = {"key": "k", "script": "train.py", "args": [], "seed": 42, "ranks": 1, "name": None, "state": "unfinished"}


def noise(seed: object, size: int = 4096) -> bytes:
    return random.Random(str(seed)).randbytes(size)


def snapshot(name: str, meta: dict | None = None, **contents: bytes) -> LoopSnapshot:
    """A snapshot of byte tensors; by default one, whose bytes follow from its name."""
    contents = contents or {"w": noise(name)}
    tensors = [Tensor(key, "U8", (len(data),), memoryview(data)) for key, data in contents.items()]
    return LoopSnapshot(name, meta or {"loop": "train.py:3", "count": 1}, f"objects of {name}".encode(), tensors)


def chain(number: int, rank: int = 0) -> list[LoopSnapshot]:
    """What a run with three steps to an epoch would submit."""
    return [snapshot(f"epoch {number // 3} of {rank}"), snapshot(f"step {number} of {rank}")]


def contents(snapshots: list[LoopSnapshot]) -> list[tuple]:
    return [
        (each.id, each.meta, each.objects, [(t.name, t.dtype, t.shape, bytes(t.data)) for t in each.tensors])
        for each in snapshots
    ]


class Recorder(Writer):
    """A writer that remembers what it reported."""

    def __init__(self, run: Run, **options) -> None:
        self.failures: list[Exception] = []
        self.commits: list[int] = []
        super().__init__(run, on_failure=self.failures.append, on_commit=lambda n, _: self.commits.append(n), **options)

    def start(self, number: int, snapshots: list[LoopSnapshot] | None = None) -> None:
        self.submit(number, snapshots or chain(number, self._rank), {"step": number, "position": f"batch {number}"})

    def save(self, number: int, snapshots: list[LoopSnapshot] | None = None) -> None:
        self.start(number, snapshots)
        self.wait()


def saved_run(home: Path, count: int = 0, **record) -> Run:
    run = create_run(home, RECORD | record)
    writer = Recorder(run)
    for number in range(1, count + 1):
        writer.save(number)
    assert not writer.failures
    return run


def numbers(run: Run) -> list[int]:
    return [checkpoint.number for checkpoint in run.checkpoints()]


def files(run: Run, pattern: str = "*") -> list[Path]:
    return sorted((run.folder / "checkpoints").glob(pattern))


def data_size(run: Run) -> int:
    return sum(path.stat().st_size for path in files(run, "*.safetensors"))


def strays(run: Run) -> set[Path]:
    """The files that no listed checkpoint needs."""
    return set(files(run)) - {path for checkpoint in run.checkpoints() for path in checkpoint.files()}


def flip(path: Path, offset: int = -2, bit: int = 0) -> None:
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ (1 << bit)]))


def tree(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}
