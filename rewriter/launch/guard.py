"""Inside a process that `verify` or `trace` has started: journal its changes to files, so that they can be undone.

The other half, which undoes them, is `diagnose/scratch.py`.
"""

import os
from pathlib import Path

from rewriter.outputs import writers
from rewriter.outputs.hooks import Hooks
from rewriter.outputs.journal import Journal, journal_folder
from rewriter.outputs.scope import Scope
from rewriter.outputs.tracker import Tracker
from rewriter.patching.imports import ImportWatcher
from rewriter.patching.patcher import Patcher

# What libraries download or compile is worth keeping, and may be in use by others.
_CACHES = (".cache", ".keras", ".triton", ".nv", ".config", ".matplotlib", "tensorflow_datasets", "Library/Caches")


class _Strict(Tracker):
    def before(self, path: str, how: str, site: str = "", *, was_read: bool = False) -> None:
        super().before(path, how, site)
        self.journal.check()


def install(scratch: str) -> None:
    def begin() -> None:
        hooks.forked()
        with hooks.own_work():
            hooks.follow(_Strict(Journal(journal_folder(Path(scratch), os.getpid()), Path(os.sep))))

    def refuse(error: Exception, at_stake: str | None) -> None:
        raise error  # The script's own call fails, and the file stays as it is.

    here = os.path.realpath(os.getcwd())
    caches = [os.path.expanduser(f"~/{name}") for name in _CACHES]
    caches += filter(None, map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "KERAS_HOME")))
    hooks, patcher, imports = Hooks(Scope(None, here), refuse), Patcher(), ImportWatcher()
    hooks.scope.excluded += [scratch] if here.startswith("/dev/") else [scratch, "/dev"]
    hooks.scope.excluded += (each for each in map(os.path.realpath, caches) if not Path(here).is_relative_to(each))
    hooks.install(patcher, imports.watch)
    writers.install(hooks, patcher, imports.watch)
    begin()
    patcher.at_fork(after_in_child=begin)
