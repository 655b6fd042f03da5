"""The output of `--diff`, in a form that `patch -p0` and `git apply -p0` accept."""

import difflib
import io
import os
import sys
from pathlib import Path

from rewriter.cli.console import show, wants_colour
from rewriter.workspace.paths import shown

_STYLES = {b"+": "green", b"-": "red", b"@": "cyan"}


def show_diff(path: Path, before: bytes, after: bytes) -> None:
    name = os.fsencode(shown(path)) + (b"\t" if " " in shown(path) else b"")
    old, new = (io.BytesIO(data).readlines() for data in (before, after))
    colour = wants_colour(sys.stdout)
    sys.stdout.flush()
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, name, name):
        if colour:
            show(line.decode(errors="replace").rstrip("\r\n"), _STYLES.get(line[:1]))
        else:
            sys.stdout.buffer.write(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
