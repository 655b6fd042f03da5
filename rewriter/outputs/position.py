"""The place of a text file that is being read line by line, where Python refuses to `tell` it."""

from __future__ import annotations

import codecs
import functools
import io
import os
from typing import Any

from rewriter import debug

_RESTARTABLE = ("utf-8", "ascii", "iso8859", "cp125")


class _Drained(Exception):
    pass


def position_of(file: Any) -> int | None:
    """Return a value for `seek`, or None if it cannot be had. The file goes on from where it was."""
    with debug.suppress(OSError):
        return int(file.tell())
    if not isinstance(file, io.TextIOWrapper) or type(file.buffer) not in (io.BufferedReader, io.BufferedRandom):
        return None
    if (
        not hasattr(os, "pread")
        or not file.seekable()
        or not codecs.lookup(file.encoding).name.startswith(_RESTARTABLE)
    ):
        return None
    if file.errors not in ("strict", "ignore", "replace", "surrogateescape"):
        return None
    # Take out the text that was decoded ahead. Then decode the same bytes again from a little earlier, to learn how
    # many characters lie between that point and the script's place.
    end = file.buffer.tell()
    ahead, reach = _text_up_to(file, end), 64
    while True:
        reach = 2 * max(reach, len(ahead) * 3 // 4)
        start = _boundary(file.fileno(), max(0, end - reach))
        file.seek(start)
        behind = len(_text_up_to(file, end)) - len(ahead)
        if behind >= 0 or not start:
            break
    file.seek(start)
    file.read(max(behind, 0))
    return file.tell()


def _text_up_to(file: Any, end: int) -> list[str]:
    buffer = file.buffer
    at_the_end = end >= os.fstat(file.fileno()).st_size

    def read(size: int = -1) -> Any:
        if buffer.tell() >= end and not at_the_end:
            raise _Drained
        return type(buffer).read1(buffer, max(0, min(size, end - buffer.tell())))

    characters: list[str] = []
    buffer.read1 = read
    try:
        with debug.suppress(_Drained):
            characters.extend(iter(functools.partial(file.read, 1), ""))
    finally:
        del buffer.read1
    return characters


def _boundary(descriptor: int, start: int) -> int:
    """Step back until decoding can start: not inside a character, nor between the two bytes of a line's end."""
    while start and ((byte := os.pread(descriptor, 1, start)[0]) & 0xC0 == 0x80 or byte == 0x0A):
        start -= 1
    return start
