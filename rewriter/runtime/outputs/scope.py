"""Which files are the script's outputs, and which are downloads, caches or somebody else's."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from types import FrameType
from typing import TYPE_CHECKING

from rewriter.runtime.outputs import vault
from rewriter.runtime.outputs.aliases import is_under
from rewriter.runtime.outputs.handles import inode
from rewriter.runtime.outputs.journal import status_of
from rewriter.store.pruning import USERS_FOLDERS

if TYPE_CHECKING:
    from rewriter.runtime.process import Process

_NOT_OUTPUT = (
    # Importing, compiling, locking and talking between processes.
    "importlib _frozen_importlib _frozen_importlib_external py_compile multiprocessing filelock sqlite3 dbm shelve "
    "coverage numba triton torch._inductor torch._dynamo torch.utils.cpp_extension torch.distributed.elastic "
    "matplotlib.font_manager joblib.memory joblib._store_backends joblib.externals tensorflow.python.autograph "
    # Downloading, and what is unpacked from it.
    "urllib.request requests huggingface_hub datasets gdown wget pooch kagglehub nltk.downloader sklearn.datasets "
    "torch.hub torchvision.datasets torchaudio.datasets torchtext tensorflow_datasets keras.src.utils.file_utils "
    "keras.src.datasets "
    # Trackers with stores and background processes of their own.
    "wandb mlflow comet_ml clearml neptune aim "
    "rewriter.store rewriter.diagnose rewriter.workspace rewriter.runtime.record"
)
_FETCHING = re.compile(r"download|cache|^_?extract(all)?$|^unpack_archive$", re.IGNORECASE)
_NOT_OUTPUT_FOLDERS = re.compile(r"(^|[._-])caches?$|^cached?([._-]|$)|^(__pycache__|downloads?|\.git)$", re.IGNORECASE)
_NOT_OUTPUT_FILES = re.compile(r"(^|[._-])cached?([._-]|$)(?!.*\blog$)|\.lock$|\.py[co]$", re.IGNORECASE)
_RELAYS = ("pathlib", "codecs", "os", "tempfile", "rewriter")


class Scope:
    def __init__(self, process: Process) -> None:
        self._project = process.project
        self._homes = [os.path.realpath(process.root), os.getcwd()]
        self._user = os.path.realpath(os.path.expanduser("~"))
        self._modules = tuple(f"{name}." for name in _NOT_OUTPUT.split())
        prefixes = {os.path.realpath(os.path.join(prefix, "lib")) for prefix in (sys.prefix, sys.base_prefix)}
        self.excluded = ["/proc", "/sys", *(path for path in prefixes if not is_under(self._homes[0], path))]
        self.fetched: set[str] = set()
        """The last parts of the addresses that the process has asked a server for."""
        self._lent: list[str] = []
        self._streams = set()
        for descriptor in (0, 1, 2):
            with contextlib.suppress(OSError):
                self._streams.add(inode(os.fstat(descriptor)))

    def exclude_run(self, folder: str) -> None:
        """A run's folder is ours, but for the two in it that scripts are given for their logs and models."""
        self.excluded.append(folder)
        self._lent += (os.path.join(folder, name, "") for name in USERS_FOLDERS)

    def is_stream(self, path: str) -> bool:
        """Tell whether the shell has sent our standard output or error to this file."""
        status = status_of(path)
        return status is not None and inode(status) in self._streams

    def admits(self, path: str, *, folder: bool) -> bool:
        if path.startswith(tuple(self._lent)):
            return not self.is_stream(path)
        if any(is_under(path, each) for each in self.excluded) or os.path.basename(path) in self.fetched:
            return False
        # Only the part that the script chose counts: the project itself may well lie under a `.cache`.
        own = min((_beyond(path, home) for home in self._homes), key=len)
        if any(_NOT_OUTPUT_FOLDERS.search(part) or part.startswith(vault.ELSEWHERE) for part in own):
            return False
        if not folder and _NOT_OUTPUT_FILES.search(os.path.basename(path)):
            return False
        if path.startswith(os.path.join(self._user, ".")) and len(own) >= len(_beyond(path, self._user)):
            return False
        status = status_of(path)
        if status is None or stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode):
            return True
        return stat.S_ISREG(status.st_mode) and inode(status) not in self._streams

    def site(self) -> str | None:
        """Name the place in the script from which a file is being written, or None if it is no output."""
        frame: FrameType | None = sys._getframe(1)
        places: list[str] = []
        temporary = False
        while frame is not None and len(places) < 2:
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            if self._project.owns_frame(frame):
                places.append(f"{os.path.basename(code.co_filename)}:{code.co_name}:{frame.f_lineno}")
            elif places:
                pass
            elif f"{module}.".startswith(self._modules) or (temporary and module.partition(".")[0] not in _RELAYS):
                return None
            elif module == "tempfile":
                temporary = True  # A library's scratch file is its own business, but the script's may be its output.
            if _FETCHING.search(code.co_name) and (len(places) < 2 or self._project.owns_frame(frame)):
                return None
            frame = frame.f_back
        return " ".join(places)

    def has_wrapped_loops(self) -> bool:
        """After `--seed-only` the script has our header and nothing else. Under `run` its text has neither."""
        source = self._project.sources.get(self._project.script, b"")
        if b"_detrain.start" not in source or re.search(rb"_detrain\.(loop|fit)", source):
            return True
        return any("_detrain" in vars(module) for name, module in self._project.modules().items() if name != "__main__")

    def is_opened_by_library(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _RELAYS:
            if frame.f_code.co_name == "plain_file":
                return False
            frame = frame.f_back
        return frame is not None and not self._project.owns_frame(frame)


def _beyond(path: str, home: str) -> list[str]:
    parts, known = path.split(os.sep), home.split(os.sep)
    shared = next((at for at, pair in enumerate(zip(parts, known, strict=False)) if pair[0] != pair[1]), len(known))
    return parts[shared:]
