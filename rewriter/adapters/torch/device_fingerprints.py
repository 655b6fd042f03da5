"""Tell that bytes on a device are still the same, without taking them off it.

A fingerprint is a multilinear hash. Each 32-bit word is multiplied by a random 64-bit key of its own, and the products
are added modulo 2**64. That is exact in any order of addition, and needs only kernels that every device has. Whatever
the change, a sum stays the same for at most one choice of keys in 2**33, and there are three independent sums. Each row
of 64 kB is hashed so, and then the rows' sums are, with other keys, until one row is left.

The keys are new in each process, so a fingerprint is never stored. It only tells that a digest, which is the XXH3 of
the bytes as for any other memory, need not be worked out again.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from rewriter.plugin import debug

_SUMS = 3
_ROW_WORDS = 1 << 14
_PIECE_BYTES = 8 << 20
"""Hashed at a time. The products take six times as much of the device's memory."""


def take(data: Any) -> tuple[int, ...] | None:
    """Return the fingerprint of a flat tensor of bytes, or None if the device cannot make one now."""
    if data.device.type == "cuda":
        torch.cuda.synchronize(data.device)  # The script may have written from any stream.
    with debug.suppress(RuntimeError, TypeError):  # Its memory is full, or it has no 64-bit integers.
        if len(data) and _is_exact(data.device):
            return (len(data), *_sums(data))
    return None


@functools.cache
def _is_exact(device: torch.device) -> bool:
    """Tell whether the device computes what the CPU does. Some round or truncate their 64-bit sums."""
    sample = _random(4 * _ROW_WORDS + 7)
    is_exact = _sums(sample.to(device)) == _sums(sample)
    if not is_exact:
        debug.log(f"{device} has no exact 64-bit sums, so its tensors are copied to be compared")
    return is_exact


def _sums(data: Any, level: int = 0) -> list[int]:
    keys = _keys(level, data.device)
    rows = [(words * keys[:, : words.size(-1)]).sum(-1) for words in map(_rows, data.split(_PIECE_BYTES))]
    sums = (torch.cat(rows) if len(rows) > 1 else rows[0]).flatten()
    return sums.tolist() if len(sums) == _SUMS else _sums(sums.view(torch.uint8), level + 1)


def _rows(piece: Any) -> Any:
    """Return bytes as rows of words, filled up with zeros."""
    width = _ROW_WORDS if len(piece) > 4 * _ROW_WORDS else -(-len(piece) // 4)
    missing = -len(piece) % (4 * width)
    if missing or piece.storage_offset() % 4 or piece.data_ptr() % 4:
        piece = torch.cat([piece, piece.new_zeros(missing)])
    return piece.view(torch.int32).view(-1, 1, width)


@functools.cache
def _keys(level: int, device: torch.device) -> Any:
    if device.type != "cpu":
        return _keys(level, torch.device("cpu")).to(device)
    return _random(8 * _SUMS * _ROW_WORDS).view(torch.int64).view(_SUMS, _ROW_WORDS)


def _random(size: int) -> Any:
    """Return bytes that no generator of the script's has drawn."""
    return torch.frombuffer(bytearray(os.urandom(size)), dtype=torch.uint8)
