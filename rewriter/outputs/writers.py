"""The calls that write files from C, where Python does not hear of it, and which files each one writes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import unquote

from rewriter.outputs.hooks import Hooks
from rewriter.outputs.tracker import KEEP, REMOVE, REPLACE, UPDATE
from rewriter.patching.patcher import Patcher

SQLITE_COMPANIONS = ("-journal", "-wal", "-shm")


class Writer(NamedTuple):
    function: str
    position: int
    keyword: str = ""
    endings: tuple[str, ...] = ("",)
    """Patterns that are added to the argument."""
    how: str = REPLACE
    held: bool | None = None
    """None if the files are closed when the call returns, and True if part of them then stays in memory."""
    empties: str = ""
    """Where the next argument is a mode, its value that empties the file. `r` is the default, and writes nothing."""


_BUNDLE = (".index", ".data-*", "-*.index", "-*.data-*")
_DATABASE = Writer("connect", 0, "database", ("", *SQLITE_COMPANIONS), UPDATE, held=True)
_DBM = Writer("open", 0, "", ("", ".db", ".dir", ".pag"), UPDATE, held=True, empties="n")

WRITERS: dict[str, tuple[Writer, ...]] = {
    "torch": (
        Writer("serialization.save", 1, "f"),
        Writer("jit.save", 1, "f"),
        Writer("jit.ScriptModule.save", 1, "f"),
        Writer("profiler.profile.export_chrome_trace", 1, "path"),
    ),
    "tensorflow": (
        Writer("train.Checkpoint.save", 1, "file_prefix", _BUNDLE, KEEP),
        Writer("saved_model.save", 1, "export_dir", ("/variables/variables.*",)),
        Writer("summary.create_file_writer", 0, "logdir", ("/events.out.tfevents.*.{pid}.*",), KEEP, held=False),
        Writer("io.write_file", 0, "filename"),
        Writer("io.TFRecordWriter.__init__", 1, "path", held=True),
    ),
    "tensorflow.python.checkpoint.checkpoint": (Writer("TrackableSaver.save", 1, "file_prefix", _BUNDLE[:2]),),
    # TensorFlow's file functions, with `tf.io.gfile` and its checkpoint bookkeeping above them, all end here.
    "tensorflow.python.lib.io._pywrap_file_io": (
        Writer("WritableFile", 0, how=UPDATE, held=True),
        *(Writer(name, 0, how=REMOVE) for name in ("DeleteFile", "DeleteRecursively", "RenameFile")),
        *(Writer(name, 1) for name in ("CopyFile", "RenameFile")),
        *(Writer(name, 0, how=KEEP) for name in ("CreateDir", "RecursivelyCreateDir")),
    ),
    "safetensors": (Writer("serialize_file", 1, "filename"),),
    "h5py": (Writer("File.__init__", 1, "name", how=UPDATE, held=True, empties="w"),),
    "sqlite3": (_DATABASE, _DATABASE._replace(function="dbapi2.connect")),
    "dbm.gnu": (_DBM,),
    "dbm.ndbm": (_DBM,),
    "cv2": (Writer("imwrite", 0, "filename"),),
    "pyarrow.parquet": (Writer("ParquetWriter.__init__", 1, "where", held=True),),
    "xgboost": (Writer("Booster.save_model", 1, "fname"),),
    "lightgbm": (Writer("Booster.save_model", 1, "filename"),),
}


def install(hooks: Hooks, patcher: Patcher, on_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
    def follow(name: str, module: ModuleType) -> None:
        for writer in WRITERS[name]:
            *path, last = writer.function.split(".")
            owner: Any = module
            for part in path:
                owner = getattr(owner, part, None)
            if hasattr(owner, last):  # A release that lacks a function writes nothing through it.
                patcher.wrap(owner, last, functools.partial(_call, hooks, writer))
        if name == "torch":  # Pickle finds a function by its home, where it must be the same object.
            patcher.set(module, "save", module.serialization.save)

    for name in WRITERS:
        on_import(name, functools.partial(follow, name))


def database_file(name: Any) -> Any:
    """Return the file that SQLite would write for this name, or None."""
    text = os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else ""
    if text.startswith("file:"):
        text, _, options = unquote(text).removeprefix("file:").removeprefix("//").partition("?")
        text = "" if any(word in options for word in ("mode=ro", "mode=memory", "immutable=1")) else text
    return None if text in ("", ":memory:") else text


def _call(hooks: Hooks, writer: Writer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = args[writer.position] if len(args) > writer.position else kwargs.get(writer.keyword)
    mode = (*args[writer.position + 1 :], kwargs.get("mode", "r"))[0] if writer.empties else None
    if writer.keyword == "database":
        path = database_file(path)
    if mode == "r" or not isinstance(path, (str, bytes, os.PathLike)):
        return original(*args, **kwargs)
    endings = tuple(ending.format(pid=os.getpid()) for ending in writer.endings)
    with hooks.library_call(path, endings, REPLACE if mode == writer.empties else writer.how, writer.held):
        return original(*args, **kwargs)
