"""What each path held before the script changed it. Any number of processes may add to one folder of notes."""

import contextlib
import fnmatch
import glob
import io
import json
import os
import shutil
import stat
import time
from os import link, unlink  # as they were before anything stood in for them
from typing import Any

import xxhash

Note = dict[str, Any]
"""`path` and `was`: `absent`, `file` (with `copy`, `mode`, `times`), `link` (with `target`), `folder` or `pattern`."""


def take(folder: str, path: str) -> None:
    """Note a path, unless that has been done. The folders that would have to be made for it are noted too."""
    name = _name(folder, path)
    if os.path.exists(name):
        return
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        if not os.path.lexists(parent := os.path.dirname(path)):
            take(folder, parent)
        _commit(name, {"path": path, "was": "absent"})
        return
    note: Note = {"path": path, "mode": stat.S_IMODE(status.st_mode), "times": [status.st_atime_ns, status.st_mtime_ns]}
    if stat.S_ISREG(status.st_mode):
        copy = f"{name}.{os.urandom(4).hex()}.copy"
        copy_bytes(path, copy)
        _commit(name, note | {"was": "file", "copy": copy})
    elif stat.S_ISLNK(status.st_mode):
        _commit(name, note | {"was": "link", "target": os.readlink(path)})
    elif stat.S_ISDIR(status.st_mode):
        _commit(name, note | {"was": "folder"})


def take_pattern(folder: str, start: str, ending: str) -> None:
    """Note the files whose names fit, and that any other which comes to fit is the script's."""
    pattern = glob.escape(start) + ending
    if not os.path.exists(name := _name(folder, pattern + "\0")):
        if not os.path.lexists(parent := os.path.dirname(start + ending)):
            take(folder, parent)
        for path in glob.glob(pattern):
            take(folder, path)
        _commit(name, {"path": pattern, "was": "pattern"})


def copy_bytes(source: str, target: str) -> None:
    with io.FileIO(source) as reading, io.BufferedWriter(io.FileIO(target, "w")) as writing:
        shutil.copyfileobj(reading, writing, 1 << 20)


def read(folder: str) -> dict[str, Note]:
    """Return the notes by path, with each pattern turned into the paths that have come to fit it."""
    taken = []
    for name in glob.glob(os.path.join(glob.escape(folder), "*.json")):
        with io.FileIO(name) as file:
            taken.append(json.loads(file.read()))
    known = {note["path"]: note for note in taken if note["was"] != "pattern"}
    for pattern in (note for note in taken if note["was"] == "pattern"):
        for path in {*glob.glob(pattern["path"]), *fnmatch.filter(known, pattern["path"])}:
            # All that fitted was noted before the pattern, so a later note is of a file that the script made.
            is_beside = path.count(os.sep) == pattern["path"].count(os.sep)
            if path not in known or (is_beside and known[path]["at"] > pattern["at"]):
                known[path] = {"path": path, "was": "absent", "at": pattern["at"]}
    return known


def _name(folder: str, path: str) -> str:
    return os.path.join(folder, f"{xxhash.xxh3_128_hexdigest(os.fsencode(path))}.json")


def _commit(name: str, note: Note) -> None:
    """The first note wins. A later one may be of a file that another process has changed since."""
    aside = f"{name}.{os.urandom(4).hex()}.tmp"
    with io.BufferedWriter(io.FileIO(aside, "w")) as file:
        file.write(json.dumps(note | {"at": time.monotonic_ns()}).encode())
    try:
        link(aside, name)
    except OSError:  # Either it is there, or this filesystem has no hard links.
        if not os.path.exists(name):
            os.rename(aside, name)
    with contextlib.suppress(FileNotFoundError):
        unlink(aside)
