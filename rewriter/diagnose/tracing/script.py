"""Running a script inside this process as `python` would, and leaving the process as it was."""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType

from rewriter.script.project import Project


@contextlib.contextmanager
def as_main(project: Project, args: Sequence[str], module: str | None) -> Iterator[ModuleType]:
    """Yield a new `__main__` for the project's script. `module` is its dotted name, if it is run as by `-m`."""
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", project.script)
    vars(main).update(__file__=project.script, __cached__=None, __loader__=loader, __builtins__=builtins)
    argv, path, modules, folder = sys.argv, sys.path[:], dict(sys.modules), os.getcwd()
    sys.argv = [project.script, *args]
    sys.path.insert(0, folder if module else os.path.dirname(os.path.realpath(project.script)))
    sys.modules["__main__"] = main
    try:
        yield main
    finally:
        # The project's modules were given marks, and may hold wrappers, so the next import must load them afresh.
        for name in project.modules().keys() - modules.keys():
            del sys.modules[name]
        sys.modules.update((name, modules[name]) for name in ("__main__", "__mp_main__") if name in modules)
        if sys.modules.get("__mp_main__") is main:
            sys.modules["__mp_main__"] = sys.modules["__main__"]
        sys.argv, sys.path[:] = argv, path
        os.chdir(folder)
