"""Writing the safetensors layout as a stream, when it is not known beforehand which tensors will go in."""

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from rewriter import debug
from rewriter.store import disk
from rewriter.store.extents import DataFile
from rewriter.store.sealed import digest
from rewriter.store.snapshot import Tensor

ITEM_SIZES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}

_ALIGNMENT = 64
_BATCH_BYTES = 8 << 20
_BATCH_COUNT = 512  # Below IOV_MAX everywhere.


def flat(tensor: Tensor) -> Tensor:
    """Return the tensor with its data as plain bytes, having checked that they fit its shape."""
    size = tensor.data.nbytes
    shape = tuple(map(int, tensor.shape))
    if tensor.dtype in ITEM_SIZES and size != ITEM_SIZES[tensor.dtype] * math.prod(shape):
        raise ValueError(f"tensor {tensor.name!r} has {size} bytes, which is not {tensor.dtype} of shape {shape}")
    return Tensor(tensor.name, tensor.dtype, shape, tensor.data.cast("B") if size else memoryview(b""))


def is_stub(path: Path) -> bool:
    """Tell whether a data file only stands for one in a bucket. A real one starts with the length of its header."""
    with debug.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return not any(file.read(8))
    return False


def aligned_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The layout allows no padding. In this order each tensor, in any selection, still starts at a round address."""
    return sorted(tensors, key=lambda tensor: -math.gcd(tensor.data.nbytes, _ALIGNMENT))


class TensorFile:
    """Room is left for a header that lists all of `candidates`; the real one is written last, padded with spaces."""

    def __init__(
        self,
        path: Path,
        candidates: list[Tensor],
        metadata: dict[str, str],
        advance: Callable[[int], None] | None = None,
    ) -> None:
        """`advance` is told of each number of bytes that has been written."""
        self._header: dict[str, object] = {"__metadata__": metadata}
        most = sum(tensor.data.nbytes for tensor in candidates)
        widest = _encode(self._header | {tensor.name: _describe(tensor, most, most) for tensor in candidates})
        self._start = -(-(8 + len(widest)) // _ALIGNMENT) * _ALIGNMENT
        self._end = self._written = self._start
        self._batch: list[memoryview] = []
        self._advance = advance
        self._descriptor = disk.create(path)

    def __enter__(self) -> "TensorFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def add(self, tensor: Tensor) -> int:
        """Append a tensor and return its offset in the file. Its memory is read until `finish` returns."""
        offset, size = self._end, tensor.data.nbytes
        self._header[tensor.name] = _describe(tensor, offset - self._start, offset - self._start + size)
        for start in range(0, size, _BATCH_BYTES):
            self._batch.append(tensor.data[start : start + _BATCH_BYTES])
            self._end += self._batch[-1].nbytes
            if self._end - self._written >= _BATCH_BYTES or len(self._batch) >= _BATCH_COUNT:
                self._flush(more=True)
        return offset

    def finish(self) -> DataFile:
        """Write the header and make the file durable."""
        self._flush(more=False)
        room = self._start - 8
        header = room.to_bytes(8, "little") + _encode(self._header).ljust(room)
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        disk.write_all(self._descriptor, header)
        disk.sync(self._descriptor)
        return DataFile(self._end, self._start, digest(header))

    def _flush(self, *, more: bool) -> None:
        if not self._batch:
            return
        os.lseek(self._descriptor, self._written, os.SEEK_SET)
        # One call for many tensors: after each call this thread must win the interpreter back from training.
        done = os.writev(self._descriptor, self._batch) if hasattr(os, "writev") else 0
        for piece in self._batch:
            if done < piece.nbytes:
                disk.write_all(self._descriptor, piece[done:])
            done = max(0, done - piece.nbytes)
        if more and hasattr(os, "posix_fadvise"):
            # On Linux this starts the disk on the batch now, so that it works while we hash the next one.
            os.posix_fadvise(self._descriptor, self._written, self._end - self._written, os.POSIX_FADV_DONTNEED)
        if self._advance:
            self._advance(self._end - self._written)
        self._written = self._end
        self._batch.clear()


def _describe(tensor: Tensor, start: int, end: int) -> dict[str, object]:
    if tensor.dtype not in ITEM_SIZES:
        # The library would refuse the whole file for one code that it lacks. The manifest keeps the real type.
        return {"dtype": "U8", "shape": [tensor.data.nbytes], "data_offsets": [start, end]}
    return {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}


def _encode(header: dict[str, object]) -> bytes:
    return json.dumps(header, separators=(",", ":")).encode()
