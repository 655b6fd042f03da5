"""Inside the script's processes: noting each file before it is first changed.

If a note cannot be written, the script's own call fails with that error, and the file stays as it is.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rewriter.adapters.probes import writers
from rewriter.diagnose.undo import notes
from rewriter.runtime import messages
from rewriter.runtime.imports import ImportWatcher
from rewriter.runtime.patcher import Moved, Patcher

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# What libraries download or compile is worth keeping, and may be in use by others.
_CACHES = (".cache", ".keras", ".triton", ".nv", ".config", ".matplotlib", "tensorflow_datasets", "Library/Caches")


class Guard:
    def __init__(self, scratch: str) -> None:
        self._notes = os.path.join(scratch, "notes")
        self._thread = threading.local()
        here = os.path.join(os.path.realpath(os.getcwd()), "")
        caches = [os.path.expanduser(f"~/{name}") for name in _CACHES]
        caches += filter(None, map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "KERAS_HOME")))
        folders = [os.path.join(os.path.realpath(folder), "") for folder in caches]
        self._left_alone = (
            *(os.path.join(folder, "") for folder in (scratch, "/proc", "/sys", "/dev")),
            *(folder for folder in folders if not here.startswith(folder)),
        )
        self._handlers: dict[str, Callable[..., object]] = {
            "open": self._open,
            "os.remove": self._name,
            "os.rmdir": self._name,
            "os.mkdir": lambda path, _, folder: self._name(path, folder),
            "os.symlink": lambda _, path, folder: self._name(path, folder),
            "os.link": self._link,
            "os.rename": self._rename,
            "os.truncate": lambda path, _: self._content(path),
            "os.chmod": lambda path, _, folder: self._content(path, folder),
            "os.utime": lambda path, *rest: self._content(path, rest[-1]),
            "shutil.rmtree": lambda path, folder=None: self._tree(_resolve(path, folder, follow=False)),
            "sqlite3.connect": self._database,
        }

    def install(self) -> None:
        sys.addaudithook(self._hear)
        imports = ImportWatcher()
        for name in writers.WRITERS:
            imports.watch(name, functools.partial(self._follow_library, name))

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers:
            self._unheard(self._handlers[event], *arguments)

    def _unheard(self, handler: Callable[..., object], *arguments: Any) -> None:
        if not getattr(self._thread, "is_busy", False):
            self._thread.is_busy = True
            try:
                handler(*arguments)
            finally:
                self._thread.is_busy = False

    def _follow_library(self, name: str, module: ModuleType) -> None:
        try:
            writers.install(module, name, Patcher(), functools.partial(self._unheard, self._announced))
        except Moved as error:
            messages.say(f"warning: the files that {name} writes may not be put back: {error}")

    def _announced(self, name: str, ending: str) -> None:
        if (path := _resolve(name, None, follow=True)) is None or not self._is_guarded(path + ending):
            return
        if ending == "/":
            self._take(path)
        elif ending:
            notes.take_pattern(self._notes, path, ending)
        else:
            self._tree(path)
            self._name(name, None)

    def _is_guarded(self, path: str) -> bool:
        return not path.startswith(self._left_alone) and "__pycache__" not in path

    def _take(self, path: str | None) -> None:
        if path is not None and self._is_guarded(path):
            notes.take(self._notes, path)

    def _open(self, path: Any, mode: Any, flags: int) -> None:
        if flags & _WRITES:
            self._content(path)

    def _content(self, path: Any, folder: int | None = None) -> None:
        self._take(_resolve(path, folder, follow=True))

    def _name(self, path: Any, folder: int | None) -> None:
        self._take(_resolve(path, folder, follow=False))

    def _link(self, source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> None:
        self._content(source, source_folder)  # It can now be written under the other name.
        self._name(target, target_folder)

    def _rename(self, source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> None:
        old, new = _resolve(source, source_folder, follow=False), _resolve(target, target_folder, follow=False)
        if old and new:
            self._take(new)
            for path in self._tree(old):
                self._take(new + path[len(old) :])

    def _tree(self, top: str | None) -> list[str]:
        paths = [top] if top else []
        for folder, folders, files in os.walk(top) if top and not os.path.islink(top) else ():
            paths += (os.path.join(folder, name) for name in folders + files)
        for path in paths:
            self._take(path)
        return paths

    def _database(self, name: Any) -> None:
        text = os.fsdecode(name)
        if text not in ("", ":memory:") and "mode=ro" not in text and "mode=memory" not in text:
            path = text.removeprefix("file:").partition("?")[0] if text.startswith("file:") else text
            for ending in ("", "-journal", "-wal", "-shm"):
                self._content(path + ending)


def _resolve(name: Any, folder: int | None, *, follow: bool) -> str | None:
    if isinstance(name, int):
        return None  # A descriptor, whose file was noted when it was opened.
    path = os.fsdecode(name)
    if "\0" in path:
        return None
    if folder is not None and folder >= 0 and not os.path.isabs(path):
        if not os.path.islink(known := f"/proc/self/fd/{folder}"):
            return None  # Only Linux tells. Elsewhere the one common case, `rmtree`, has been noted whole.
        path = os.path.join(known, path)
    home, last = os.path.split(path.rstrip(os.sep))
    return os.path.realpath(path) if follow or last in ("", ".", "..") else os.path.join(os.path.realpath(home), last)
