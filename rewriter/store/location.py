"""Where the runs are: in the folder `CKPT_DIR`, or in a bucket, for which a local folder (the spool) stands."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.store import disk, names
from rewriter.workspace.project import bucket_url, checkpoint_folder, parse_url, prepare_checkpoint_folder, spool_folder
from rewriter.workspace.settings import Settings, load_settings

if TYPE_CHECKING:
    from rewriter.store.bucket.mirror import Mirror
    from rewriter.store.bucket.spool import Spool

REPLAYED_HOME = "_DETRAIN_REPLAYED_HOME"
"""Set for the processes of a replay: the folder that they take for `CKPT_DIR`, and in which they can do no harm."""

_PATIENCE_SECONDS = 300.0
_RUN_URL = re.compile(rf"(.+)/{names.RUNS}/{names.RUN.pattern}")

_spools: dict[Path, Spool] = {}
"""Those that this process has open, by folder."""


def open_home(root: Path, settings: Settings) -> Path:
    """Return the folder that holds `runs/`. If it stands for a bucket, it does so until `close_all`."""
    if replayed := os.environ.get(REPLAYED_HOME):
        return Path(replayed)
    url = bucket_url()
    if url is None:
        return checkpoint_folder(root)
    is_new = all(spool.url != url for spool in _spools.values())
    folder = _attach(url, root, settings).folder
    if is_new:
        probe(folder)
    return folder


def probe(home: Path) -> None:
    """If the folder stands for a bucket, raise unless runs can be kept there."""
    if spool := _spools.get(home):
        spool.bucket.patiently(spool.bucket.probe)


def refresh(home: Path) -> None:
    """If the folder stands for a bucket, have it list the bucket's runs."""
    if spool := _spools.get(home):
        spool.refresh()


@contextlib.contextmanager
def viewing(root: Path, url: str | None = None, *, lists: bool = True) -> Iterator[Path]:
    """Give a command the folder that holds `runs/`. A bucket's is temporary, so that no project is needed."""
    url = url or bucket_url()
    if url is None:
        yield checkpoint_folder(root)
        return
    with tempfile.TemporaryDirectory(prefix="detrain-") as scratch:
        spool = _attach(url, root, load_settings(root), view=Path(scratch))
        try:
            if lists:
                spool.refresh()
            yield spool.folder
        finally:
            _spools.pop(spool.folder).close()


def bucket_of(text: str) -> str | None:
    """Return the `CKPT_DIR` of a run or checkpoint that is named by its URL. None for a path."""
    url = parse_url(text)
    if url is None:
        return None
    if match := _RUN_URL.fullmatch(url):
        return match[1]
    raise DetrainError(f"{url} is neither a run nor a checkpoint", "`detrain-rewrite checkpoints list` shows them")


def in_spool(text: str) -> str:
    """Return the local path for a URL in a bucket that is open, and any other text as it is."""
    home = bucket_of(text)
    spool = next((each for each in _spools.values() if each.url == home), None)
    return str(parse_url(text)).replace(spool.url, str(spool.folder), 1) if spool else text


def locate(text: str, root: Path, settings: Settings) -> Path:
    """Return the local path of a run or a checkpoint that is named by its path or its URL."""
    home = bucket_of(text)
    if home is None:
        return Path(os.path.abspath(os.path.expanduser(text)))
    spool = _attach(home, root, settings)
    path = Path(in_spool(text))
    spool.refresh(path.relative_to(spool.folder).parts[1])
    return path


def shown(text: Path | str) -> str:
    """Return a path, or a message, with each spool's folder given as its bucket's URL."""
    text = str(text)
    for folder, spool in _spools.items():
        text = text.replace(str(folder), spool.url)
    return text


def spool_at(home: Path) -> Spool | None:
    return _spools.get(home)


def mirror_of(run_folder: Path) -> Mirror | None:
    spool = _spools.get(run_folder.parent.parent)
    return spool.mirror(run_folder.name) if spool else None


def close_all() -> None:
    """Finish the uploads, give up the leases, and end the processes that talk to buckets."""
    for folder in list(_spools):
        _spools[folder].close()
        del _spools[folder]


def _attach(url: str, root: Path, settings: Settings, view: Path | None = None) -> Spool:
    from rewriter.store.bucket.spool import Spool

    known = next((spool for spool in _spools.values() if spool.url == url and not spool.view), None)
    if known and not view:
        return known
    folder = view or spool_folder(url, root, settings.spool)
    patience = settings.wait if settings.wait is not None else 0 if view else _PATIENCE_SECONDS
    spool = Spool(url, folder, lease_seconds=settings.lease, patience=patience, view=bool(view))
    try:
        if not (view or settings.spool):
            prepare_checkpoint_folder(folder.parent.parent)
        disk.make_folder(folder)
    except OSError as error:
        raise DetrainError(
            f"cannot write to {folder}: {error.strerror}", "set DETRAIN_SPOOL to a local folder"
        ) from None
    debug.log(f"{folder} stands for {url}")
    _spools[folder] = spool
    return spool


def _forget_in_child() -> None:
    """A forked child has none of its parent's threads, and no part in its leases."""
    while _spools:
        _spools.popitem()[1].bucket.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
