"""Copies of the project's modules, as they were before instrumenting."""

from __future__ import annotations

import ast
import io
import itertools
import os
import re
import tokenize
from pathlib import Path

from rewriter import credentials, debug
from rewriter.errors import DetrainError
from rewriter.script.project import Project, read_bytes
from rewriter.store import disk
from rewriter.workspace.project import checkpoint_folder

FOLDER = "sources"
_ALIAS = "_detrain"
_HEADER = re.compile(
    rb"(?<![^\r\n])(?:import rewriter\.runtime as _detrain\b[^\r\n;]*(?:\r\n|\r|\n|\Z)"
    rb"|(?:\r\n|\r|\n)?(?:# ruff: noqa: E402 - detrain-rewrite[^\r\n]*(?:\r\n|\r|\n))?"
    rb"_detrain\.start\([^()]*\)[ \t]*(?:\r\n|\r|\n|\Z)"
    rb"|[ \t\f]*_detrain\.loop_exit\(\)(?:\r\n|\r|\n))|_detrain\.loop_exit\(\); "
)


def keep(project: Project, filename: str, run_folder: Path) -> tuple[str, str]:
    """Copy one file. Return its name and the copy's, which has a number added if the run has another version of it."""
    data, name = credentials.without_keys_in_source(original(project, filename)), project.relative(filename)
    inside = Path(name) if not os.path.isabs(name) else Path("_outside", *Path(name).parts[1:])
    first = run_folder / FOLDER / inside
    first.parent.mkdir(disk.FOLDER_MODE, parents=True, exist_ok=True)
    for copy in itertools.chain([first], (Path(f"{first}.{number}") for number in itertools.count(2))):
        if not copy.exists():
            # Whoever may not read the source may not read its copy.
            mode = os.stat(filename).st_mode & disk.FILE_MODE if os.path.exists(filename) else 0o600
            aside = Path(f"{copy}.{disk.token()}.tmp")
            with os.fdopen(os.open(aside, os.O_WRONLY | os.O_CREAT | disk.BINARY, mode | 0o600), "wb") as file:
                file.write(data)
            os.replace(aside, copy)
            break
        if read_bytes(str(copy)) == data:
            break
    return name, copy.relative_to(run_folder).as_posix()


def original(project: Project, filename: str) -> bytes:
    data = project.sources[filename]
    if _ALIAS.encode() not in data:
        return data
    tree = project.tree(filename)
    return _from_backup(project.root, filename, data) or (tree and _without_calls(data, tree)) or data


def _from_backup(root: Path, filename: str, data: bytes) -> bytes | None:
    """The newest backup is the original, provided that the file has not been edited since it was made."""
    from rewriter.workspace.manifest import Manifest, digest

    with debug.suppress(DetrainError, OSError):
        entry = Manifest(checkpoint_folder(root)).entries.get(Path(os.path.realpath(filename)))
        if entry and entry.written[-1:] == [digest(data)] and (backups := list(entry.own_backups())):
            content = read_bytes(str(backups[-1]))
            # A later rewrite with --no-backup leaves an older one in place, so it must still be the same program.
            if _ALIAS.encode() not in content and _words(content) == _words(_without_calls(data) or b""):
                return content
    return None


def _words(data: bytes) -> list[bytes]:
    return re.findall(rb"[^\s()]", data)


def _without_calls(data: bytes, tree: ast.Module | None = None) -> bytes | None:
    """Take out our calls where they are laid out as we write them.

    `restore` has the whole inverse, but what it needs is too slow to load into every training process.
    """
    encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    text = data.decode(encoding).encode()  # `ast` counts columns in UTF-8.
    starts = [0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]
    cuts = []
    for node in ast.walk(tree or ast.parse(data)):
        match node:
            case ast.Call(ast.Attribute(ast.Name("_detrain"), "loop" | "loop_while" | "fit"), [_], []):
                start = starts[node.lineno - 1] + node.col_offset
                end = starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
                cuts += [(start, text.index(b"(", start) + 1), (end - 1, end)]
    # Where the parentheses hold several lines together, or a word comes before them, they have to stay.
    for edits in (cuts, [(start, end - 1) for start, end in cuts]):
        result = bytearray(text)
        for start, end in sorted(edits, reverse=True):
            del result[start:end]
        bare = _HEADER.sub(b"", bytes(result)).decode().encode(encoding)
        with debug.suppress(SyntaxError):
            if not any(isinstance(node, ast.Name) and node.id == _ALIAS for node in ast.walk(ast.parse(bare))):
                return bare
    return None
