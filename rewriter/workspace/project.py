"""Where a project starts, and where we keep what belongs to it."""

import os
import re
import zlib
from pathlib import Path

from rewriter.errors import DetrainError
from rewriter.workspace.programs import program_at

DEFAULT_FOLDER = ".detrain"
SPOOLS = "buckets"

_SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)|(s3|gs|az):/(.*)", re.DOTALL)


def find_root(start: Path) -> Path:
    """Return the nearest folder at or above `start` with `.git` or `pyproject.toml`, else the folder of `start`.

    A console program belongs to the project whose code it runs, or if it runs a library, to the one where we are.
    """
    start = Path(os.path.abspath(start))
    if program := program_at(start):
        start = program.home or Path.cwd()
    home = start if start.is_dir() else start.parent
    for folder in (home, *home.parents):
        if os.path.exists(folder / ".git") or os.path.isfile(folder / "pyproject.toml"):
            return folder
    return home


def parse_url(text: str) -> str | None:
    """Return a bucket's URL in one spelling, or None for a path. `Path("s3://b")` has lost a slash, and counts too."""
    match = _URL.fullmatch(text.strip())
    if match is None:
        return None
    scheme, parts = (match[1] or match[3]).lower(), list(filter(None, (match[2] or match[4] or "").split("/")))
    # No error repeats the URL, since it may hold a credential.
    if scheme not in _SCHEMES:
        raise DetrainError(
            f"checkpoints cannot be kept at a {scheme}:// URL", "use s3://, gs://, az:// or a folder's path"
        )
    if (
        not parts
        or not re.fullmatch(r"[\w.-]+", parts[0])
        or any(re.search(r"[?#\x00-\x1f]|^\.\.?$", p) for p in parts)
    ):
        raise DetrainError(
            "the bucket's URL is malformed",
            f"write it as {scheme}://BUCKET/PREFIX, and give credentials by its variables",
        )
    return f"{scheme}://{'/'.join(parts)}"


def bucket_url() -> str | None:
    """Return `CKPT_DIR` if it is a bucket's URL."""
    try:
        return parse_url(os.environ.get("CKPT_DIR", ""))
    except DetrainError as error:
        raise DetrainError(f"CKPT_DIR: {error.cause}", error.remedy) from None


def named_folder() -> Path | None:
    """Return `CKPT_DIR` if it is a folder."""
    named = os.environ.get("CKPT_DIR")
    return Path(os.path.abspath(os.path.expanduser(named))) if named and not bucket_url() else None


def checkpoint_folder(root: Path) -> Path:
    """Return the folder that holds `inst.file` and, unless they are in a bucket, the runs. It may not exist yet."""
    return named_folder() or root / DEFAULT_FOLDER


def spool_folder(url: str, root: Path, setting: str | None) -> Path:
    """Return the folder in which a project's checkpoints wait for their upload to `url`."""
    home = Path(os.path.abspath(root / os.path.expanduser(setting))) if setting else root / DEFAULT_FOLDER / SPOOLS
    return home / f"{re.sub(r'[^A-Za-z0-9]+', '-', url)[:80]}-{zlib.crc32(os.fsencode(url)):08x}"


def prepare_checkpoint_folder(folder: Path) -> None:
    """Create the folder. The default one ignores itself in git; one that the user named may hold their files too."""
    folder.mkdir(parents=True, exist_ok=True)
    ignore = folder / ".gitignore"
    if folder.name == DEFAULT_FOLDER and not ignore.exists():
        ignore.write_text("*\n")
