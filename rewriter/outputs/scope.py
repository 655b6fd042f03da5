"""Which changes are the script's own, and which a library makes in a store of its own that many processes share."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from rewriter import debug
from rewriter.outputs import calls
from rewriter.outputs.backups import ELSEWHERE
from rewriter.outputs.contents import is_under, status_of
from rewriter.outputs.handles import inode
from rewriter.script import stack
from rewriter.script.project import Project
from rewriter.store.names import RECORD_NAMES
from rewriter.store.pruning import USERS_FOLDERS

_DOWNLOADERS = (
    "urllib.request requests huggingface_hub datasets gdown wget pooch kagglehub nltk.downloader sklearn.datasets "
    "torch.hub torchvision.datasets torchaudio.datasets torchtext tensorflow_datasets keras.src.utils.file_utils "
    "keras.src.datasets"
)
_OWN_STORES = (
    # Importing, compiling, locking and talking between processes.
    "importlib _frozen_importlib _frozen_importlib_external py_compile multiprocessing filelock coverage numba triton "
    "torch._inductor torch._dynamo torch.utils.cpp_extension torch.distributed.elastic matplotlib.font_manager "
    "joblib.memory joblib._store_backends joblib.externals tensorflow.python.autograph jax._src.lru_cache "
    # Trackers with background processes of their own.
    "wandb mlflow comet_ml clearml neptune aim"
)
_CACHE_NAME = re.compile(r"(^|[/._-])(caches?|cached|downloads?)([/._-]|$)", re.IGNORECASE)
_RELAYS = ("pathlib", "codecs", "os", "shutil", "tempfile", "contextlib", "subprocess")
"""The standard library's modules that change files on their caller's behalf."""


class Scope:
    """With no project, as under `verify`, every change counts that is not in an excluded folder."""

    def __init__(self, project: Project | None, root: str) -> None:
        self._project, self._root = project, os.path.realpath(root)
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._common = {self._root, os.getcwd(), self._home, "/tmp", os.path.realpath(os.environ.get("TMPDIR", "/"))}
        self._downloaders, self._own_stores = set(_DOWNLOADERS.split()), set(_OWN_STORES.split())
        prefixes = {os.path.realpath(os.path.join(prefix, "lib")) for prefix in (sys.prefix, sys.base_prefix)}
        self.excluded = ["/proc", "/sys", *(path for path in prefixes if not is_under(self._root, path))]
        self.fetched: set[str] = set()
        """The last parts of the addresses that the process has asked a server for."""
        self.downloads: set[str] = set()
        """The folders that downloads have gone to."""
        self._lent: list[str] = []
        self._runs: str | None = None
        self._streams = set()
        for descriptor in (0, 1, 2):
            with debug.suppress(OSError):
                self._streams.add(inode(os.fstat(descriptor)))

    def exclude_run(self, folder: str) -> None:
        """A run's folder is ours, but for the two in it that scripts are given for their logs and models."""
        self.excluded.append(folder)
        self._runs = os.path.dirname(folder)
        self._lent += (os.path.join(folder, name, "") for name in USERS_FOLDERS)

    def is_stream(self, path: str) -> bool:
        """Tell whether the shell has sent our standard output or error to this file."""
        status = status_of(path)
        return status is not None and inode(status) in self._streams

    def admits(self, path: str) -> bool:
        """Tell whether a path lies where an output may."""
        if "__pycache__" in path or (ELSEWHERE in path and self._project is not None):
            return False
        is_ours = self._is_in_a_run(path) or any(is_under(path, each) for each in self.excluded)
        return not is_ours or path.startswith(tuple(self._lent))

    def _is_in_a_run(self, path: str) -> bool:
        if not (self._runs and path.startswith(self._runs + os.sep)):
            return False
        return os.path.exists(os.path.join(self._runs, path[len(self._runs) :].split(os.sep)[1], RECORD_NAMES[1]))

    def holds_runs(self, path: str) -> bool:
        """Tell whether a path is part of a run's folder, or lies above them."""
        return bool(self._runs and is_under(self._runs, path)) or (self._is_in_a_run(path) and not self.admits(path))

    def is_common(self, folder: str) -> bool:
        """Tell whether people and other programs work in a folder, so that a new file there says nothing."""
        return any(is_under(each, folder) for each in self._common) or folder == os.sep

    def is_cached(self, path: str) -> bool:
        """Tell whether a file looks like a cache or a download, which a resumed set-up need not make again."""
        if os.path.basename(path) in self.fetched:
            self.downloads.add(os.path.dirname(path))
            return True
        return bool(_CACHE_NAME.search(path[len(os.path.commonpath([path, self._root])) :]))

    def site(self, path: str) -> str | None:
        """Name the script's functions from which a path is being changed, or return None if it is no output."""
        if self._project is None:
            return ""
        if calls.is_own_work(calls.caller(past=(*_RELAYS, __package__))):
            return None
        places: list[str] = []
        in_tempfile: set[str] = set()
        for frame in stack.frames():
            if self._project.owns_frame(frame):
                places.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}")
                if len(places) == 2:
                    break
            elif places or stack.is_ours(frame):
                continue
            elif stack.is_in(frame, self._downloaders):
                self.downloads.add(os.path.dirname(path))
                return None
            elif stack.is_in(frame, self._own_stores) or (in_tempfile and not stack.is_in(frame, _RELAYS)):
                # A library's scratch file is its own business, but the script's may be its output.
                self.excluded += [path] if "mkdtemp" in in_tempfile else []
                return None
            elif stack.module_of(frame) == "tempfile":
                in_tempfile.add(frame.f_code.co_name)
        is_hidden = path.startswith(os.path.join(self._home, ".")) and not is_under(path, self._root)
        return None if is_hidden and self.is_called_by_library() else " ".join(places)

    def is_called_by_library(self) -> bool:
        """Tell whether a library made the call that is being followed, and not the script's own code."""
        frame = stack.caller(past=_RELAYS) if self._project else None
        if self._project is None or frame is None or stack.running(plain_file.__code__):
            return False
        return not self._project.owns_frame(frame)


def plain_file(path: str, mode: str) -> Any:
    """Open a file for a library that only ever adds whole records to it, so that it can be cut at any snapshot."""
    return open(path, mode)
