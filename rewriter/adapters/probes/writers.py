"""The calls that write files from C, where no audit hook hears of it. Each says which files, before it touches them."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from rewriter.runtime.patcher import Patcher, require


class Writer(NamedTuple):
    function: str
    position: int
    keyword: str = ""
    endings: tuple[str, ...] = ("",)
    """Patterns that are added to the argument. With none, it is a file or a folder."""


_BUNDLE = (".index", ".data-*", "-*.index", "-*.data-*")
# TensorFlow's file functions, with `tf.io.gfile` and its checkpoint bookkeeping above them, all end in this module.
_TENSORFLOW_FILES = "tensorflow.python.lib.io._pywrap_file_io"

WRITERS: dict[str, tuple[Writer, ...]] = {
    "torch": (
        Writer("save", 1, "f"),
        Writer("serialization.save", 1, "f"),
        Writer("jit.save", 1, "f"),
        Writer("jit.ScriptModule.save", 1, "f"),
        Writer("profiler.profile.export_chrome_trace", 1, "path"),
    ),
    "tensorflow": (
        Writer("train.Checkpoint.save", 1, "file_prefix", _BUNDLE),
        Writer("train.Checkpoint.write", 1, "file_prefix", _BUNDLE),
        Writer("train.CheckpointManager.__init__", 2, "directory", ("/*.index", "/*.data-*")),
        Writer("saved_model.save", 1, "export_dir", ("/variables/variables.*",)),
        Writer("summary.create_file_writer", 0, "logdir", ("/events.out.tfevents.*.{pid}.*",)),
        Writer("io.write_file", 0, "filename"),
        Writer("io.TFRecordWriter.__init__", 1, "path"),
    ),
    _TENSORFLOW_FILES: (
        *(Writer(name, 0) for name in ("WritableFile", "DeleteFile", "DeleteRecursively", "RenameFile")),
        *(Writer(name, 1) for name in ("CopyFile", "RenameFile")),
        *(Writer(name, 0, endings=("/",)) for name in ("CreateDir", "RecursivelyCreateDir")),
    ),
    "safetensors.torch": (Writer("save_file", 1, "filename"),),
    "safetensors.numpy": (Writer("save_file", 1, "filename"),),
    "h5py": (Writer("File.__init__", 1, "name"),),
    "cv2": (Writer("imwrite", 0, "filename"),),
    "pyarrow.parquet": (Writer("ParquetWriter.__init__", 1, "where"),),
}


def install(module: Any, name: str, patcher: Patcher, announce: Callable[[str, str], None]) -> None:
    """`announce` gets the path that a call was given, and a pattern to add to it."""
    for writer in WRITERS[name]:
        owner, (*path, last) = module, writer.function.split(".")
        for part in path:
            require(owner, part)
            owner = getattr(owner, part)
        patcher.wrap(owner, last, functools.partial(_call, writer, announce))


def _call(writer: Writer, announce: Callable[[str, str], None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = args[writer.position] if len(args) > writer.position else kwargs.get(writer.keyword)
    only_reads = writer.function == "File.__init__" and (args[2] if len(args) > 2 else kwargs.get("mode", "r")) == "r"
    if isinstance(path, str | bytes | os.PathLike) and "://" not in os.fsdecode(path) and not only_reads:
        for ending in writer.endings:
            announce(os.fsdecode(path), ending.format(pid=os.getpid()))
    return original(*args, **kwargs)
