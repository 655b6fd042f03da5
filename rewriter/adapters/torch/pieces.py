"""Put a rank's shard of a tensor together from the pieces that the old ranks stored.

A shard is a box in the whole tensor, so this only copies the overlaps of boxes. The bytes are copied, never converted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import xxhash

from rewriter.plugin import Inexact, Piece, view_memory

CODES = {
    getattr(torch, name): code
    for name, code in {
        "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32",
        "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL", "complex64": "C64", "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
    }.items()
    if hasattr(torch, name)
}  # fmt: skip
"""The safetensors code of each dtype."""
DTYPES = {code: dtype for dtype, code in CODES.items()}


def of(notes: list[dict[str, Any]], key: str) -> list[Piece]:
    return [note[key] for note in notes if key in note]


def stored(piece: Piece) -> torch.Tensor:
    """Return a view of a piece's elements in the checkpoint."""
    if not (piece.data and math.prod(piece.shape)):
        return torch.empty(piece.shape, dtype=DTYPES[piece.dtype], device="cpu")
    data = bytearray(piece.data) if piece.data.readonly else piece.data
    return _placed(torch.frombuffer(data, dtype=DTYPES[piece.dtype]), piece)


def _placed(memory: torch.Tensor, piece: Piece) -> torch.Tensor:
    return memory.as_strided(piece.shape, piece.strides, piece.offset // memory.element_size())


def _box(start: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + length) for first, length in zip(start, shape, strict=True))


def fill(shard: torch.Tensor, start: Sequence[int], whole: Sequence[int], pieces: list[Piece]) -> None:
    """Write a shard that begins at `start`. Where an old rank's piece had not changed, it stays as it is."""
    if any(piece.whole != tuple(whole) or DTYPES[piece.dtype] != shard.dtype for piece in pieces):
        raise Inexact(f"was {DTYPES[pieces[0].dtype]} of {pieces[0].whole}, and is {shard.dtype} of {tuple(whole)}")
    places = {piece.start: piece for piece in reversed(pieces) if math.prod(piece.shape)}
    if sum(math.prod(piece.shape) for piece in places.values()) != math.prod(whole):
        raise Inexact("is not whole in the checkpoint, because not every rank held its shard under that name")
    for piece in places.values():
        first = list(map(max, start, piece.start))
        ends = zip(start, shard.shape, piece.start, piece.shape, first, strict=True)
        common = [min(own + length, other + size) - begin for own, length, other, size, begin in ends]
        if piece.data is not None and all(length > 0 for length in common):
            source = stored(piece)[_box([a - b for a, b in zip(first, piece.start, strict=True)], common)]
            shard.detach()[_box([a - b for a, b in zip(first, start, strict=True)], common)].copy_(source)


def check_unchanged(gather: Callable[[], torch.Tensor], pieces: list[Piece], padding: float = 0) -> None:
    """Raise unless set-up has made again what the old ranks did not store. Every rank calls `gather`, or none does."""
    missing = [piece for piece in pieces if piece.data is None and 0 not in piece.shape]
    whole = gather().detach().cpu() if missing else None
    for piece in missing:
        assert whole is not None
        memory = torch.full((piece.size // whole.element_size(),), padding, dtype=whole.dtype, device="cpu")
        _placed(memory, piece).copy_(whole[_box(piece.start, piece.shape)])
        if xxhash.xxh3_128_hexdigest(view_memory(memory.data_ptr(), piece.size)) != piece.digest:
            raise Inexact(
                "was left out of the checkpoint as unchanged, but set-up now gives it other values "
                "(a frozen weight must be loaded, or seeded alike on every rank)"
            )


def average(gradient: torch.Tensor | None, pieces: list[Piece]) -> None:
    """Give a rank the mean of the gradients that the old ranks had yet to reduce, so that the reduction is the same."""
    is_known = all(piece.data is not None for piece in pieces)
    if gradient is not None and is_known and len({piece.digest for piece in pieces}) > 1:
        gradient.copy_(
            sum(stored(piece).to(torch.promote_types(gradient.dtype, torch.float32)) for piece in pieces) / len(pieces)
        )
