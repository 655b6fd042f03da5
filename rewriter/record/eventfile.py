"""TensorBoard's file format: `Event` protocol buffers in TFRecord frames.

It is written by hand because importing any of the usual writers can load TensorFlow, which draws from `random`.
"""

from __future__ import annotations

import functools
import math
import struct
import time
from collections.abc import Iterator

_STAMP = 1000
"""A field of our own, which readers pass over: the number of the last checkpoint before the event."""
_LARGEST_FLOAT = 3.4028234e38


def scalar(tag: str, value: float) -> bytes:
    value = math.copysign(math.inf, value) if abs(value) > _LARGEST_FLOAT else value
    return _nested(1, _nested(1, tag.encode()) + _key(2, 5) + struct.pack("<f", value))


def text(tag: str, words: str) -> bytes:
    metadata = _nested(1, _nested(1, b"text"))
    tensor = _key(1, 0) + _varint(7) + _nested(2, b"") + _nested(8, words.encode())  # 7 is DT_STRING
    return _nested(1, _nested(1, tag.encode()) + _nested(9, metadata) + _nested(8, tensor))


def opening(stamp: int) -> bytes:
    return _record(_nested(3, b"brain.Event:2"), stamp)


def summary(values: bytes, step: int, stamp: int) -> bytes:
    return _record(_key(2, 0) + _varint(step % 2**64) + _nested(5, values), stamp)


def stamps(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield where each whole record ends, and its stamp."""
    end = 0
    while end + 12 <= len(data) and _checksum(data[end : end + 8]) == data[end + 8 : end + 12]:
        end += 16 + int.from_bytes(data[end : end + 8], "little")
        if end <= len(data):
            yield end, int.from_bytes(data[end - 8 : end - 4], "little")


def _record(fields: bytes, stamp: int) -> bytes:
    event = _key(1, 1) + struct.pack("<d", time.time()) + fields + _key(_STAMP, 5) + struct.pack("<I", stamp)
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


@functools.cache
def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _nested(field: int, content: bytes) -> bytes:
    return _key(field, 2) + _varint(len(content)) + content


@functools.cache
def _table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    return table


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord wants it."""
    crc, table = 0xFFFFFFFF, _table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
