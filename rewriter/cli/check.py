"""`detrain-rewrite check`: keep instrumented files and our backups out of commits."""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rewriter import debug
from rewriter.cli.console import show
from rewriter.errors import DetrainError
from rewriter.script.remove import is_instrumented, strip
from rewriter.script.text import MAX_BYTES, read_bytes
from rewriter.workspace.folders import walk
from rewriter.workspace.locate import folders_above, root_for
from rewriter.workspace.manifest import BACKUP_SUFFIX, Manifest
from rewriter.workspace.paths import is_python, real, shown
from rewriter.workspace.project import find_root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a file or folder (default: the project)")
    parser.epilog = "examples:\n  detrain-rewrite check\n  detrain-rewrite check train.py src/"


def main(args: argparse.Namespace) -> int:
    manifests: dict[Path, Manifest] = {}
    status = 0
    for path in _files(args.paths or [find_root(Path.cwd())]):
        is_backup = bool(BACKUP_SUFFIX.fullmatch(path.suffix))
        if not _may_be_ours(path.name) or os.path.getsize(path) > MAX_BYTES:
            continue
        data = read_bytes(path, str(path))
        if is_backup and _is_our_backup(real(path), data, manifests):
            show(f"{shown(path)}: a backup of ours; leave it out of the commit, or run `detrain-rewrite restore`")
            status = 1
        elif _holds_python(path, data) and is_instrumented(data):
            show(f"{shown(path)}: instrumented; run `detrain-rewrite restore`")
            status = 1
    return status


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in dict.fromkeys(paths):
        if os.path.isdir(path):
            yield from walk(path, _may_be_ours)
        elif os.path.isfile(path):
            yield path
        else:
            read_bytes(path, str(path))  # which says what is wrong with it


def _may_be_ours(name: str) -> bool:
    suffix = os.path.splitext(name)[1]
    return is_python(name) or not suffix or bool(BACKUP_SUFFIX.fullmatch(suffix))


def _holds_python(path: Path, data: bytes) -> bool:
    return is_python(path.stem if BACKUP_SUFFIX.fullmatch(path.suffix) else path.name) or data.startswith(b"#!")


def _is_our_backup(path: Path, data: bytes, manifests: dict[Path, Manifest]) -> bool:
    original = path.with_suffix("")
    for folder in folders_above(path.parent):
        manifest = manifests[folder] = manifests.get(folder) or Manifest(folder)
        manifest.adopt(root_for(folder, path))
        if entry := manifest.entries.get(original):
            return path in entry.own_backups()
    # A fresh clone has no manifest, but a backup is still what its neighbour would be without our calls.
    with debug.suppress(DetrainError):
        neighbour = read_bytes(original, shown(original))
        return neighbour != data and strip(neighbour) == data
    return False
