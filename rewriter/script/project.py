"""Which code is the user's, with its text and its syntax tree as they were when it was loaded."""

from __future__ import annotations

import ast
import os
import sys
import warnings
from pathlib import Path
from types import FrameType, ModuleType

from rewriter import debug
from rewriter.script import stack
from rewriter.script.calls import ALIAS
from rewriter.script.library_code import LibraryFunction
from rewriter.script.relocation import Relocation

_INSTALLED = {"site-packages", "dist-packages"}
_SITE = f"{os.sep}site-packages{os.sep}"


class Project:
    """The user's files: the script, and all under the root that is not an installed package."""

    def __init__(self, root: Path, script: str) -> None:
        self.root, self.script = root, script
        self.sources: dict[str, bytes] = {}
        """By file name. A file may be edited while the run goes on, so it is read when Python reads it."""
        self.relocation = Relocation()
        """How absolute paths have moved since the checkpoint that is being resumed."""
        self.library_functions: dict[int, LibraryFunction] = {}
        """The functions of installed libraries whose loops are wrapped, by the id of their code."""
        self._folders = tuple({os.path.join(form(root), "") for form in (os.path.abspath, os.path.realpath)})
        self._prefix = os.path.join(root, "")
        self._library = os.path.join(os.path.dirname(os.__file__), "")
        self._owned = {script: True}
        # By ids and names: holding a module would change the order in which Python clears them at exit.
        self._modules: dict[str, tuple[int, bool]] = {}
        self._loaded: list[int] = []
        self._own: list[str] = []
        self._trees: dict[tuple[str, bytes], ast.Module | None] = {}

    def owns(self, filename: str) -> bool:
        owned = self._owned.get(filename)
        if owned is None:
            if _SITE in filename and os.pardir not in filename:  # A framework's import asks this thousands of times.
                owned = self._owned[filename] = False
                return owned
            path = os.path.abspath(filename)
            owned = self._owned[filename] = (
                path.startswith(self._folders)
                and not path.startswith((stack.OURS, self._library))
                and _INSTALLED.isdisjoint(path.split(os.sep))
                and os.path.isfile(path)
            )
        return owned

    def owns_frame(self, frame: FrameType) -> bool:
        return self.owns(frame.f_code.co_filename) or ALIAS in frame.f_globals

    def owns_module(self, module: object) -> bool:
        """An instrumented module is the user's wherever it lies."""
        if not issubclass(type(module), ModuleType):
            return False
        own = object.__getattribute__(module, "__dict__")  # Lazy modules load on any other access.
        file = own.get("__file__")
        return ALIAS in own or (isinstance(file, str) and file.endswith(".py") and self.owns(file))

    def owns_class(self, cls: type) -> bool:
        return self.owns_module(sys.modules.get(str(cls.__module__)))

    def modules(self) -> dict[str, ModuleType]:
        """Return the project's loaded modules by name, the script first."""
        # A framework brings thousands of modules, and this is asked at each save.
        modules = sys.modules.copy()
        loaded = list(map(id, modules.values()))
        if loaded != self._loaded:
            self._loaded = loaded
            for name, module in modules.items():
                if self._modules.get(name, (0,))[0] != id(module):
                    self._modules[name] = (id(module), name != "__mp_main__" and self.owns_module(module))
            names = [name for name in modules if self._modules[name][1]]
            self._own = sorted(names, key=lambda name: (name != "__main__", name))
        return {name: modules[name] for name in self._own if name in modules}

    def file_of(self, module: ModuleType) -> str | None:
        """Return the file that holds a module's top-level code."""
        return vars(module).get("__file__")

    def relative(self, filename: str) -> str:
        if function := self._library_function_in(filename):
            return function.file
        path = os.path.abspath(filename)
        return path[len(self._prefix) :].replace(os.sep, "/") if path.startswith(self._prefix) else path

    def note_source(self, filename: str) -> None:
        """Keep the text of a file that Python is loading. It then counts as part of the run's code."""
        if filename not in self.sources:
            with debug.suppress(OSError):
                self.sources[filename] = read_bytes(filename)

    def tree(self, filename: str) -> ast.Module | None:
        """Return the syntax tree of a loaded file, or None if it cannot be had. Trees are shared: do not edit one."""
        if function := self._library_function_in(filename):
            return self.parse(filename, function.source)
        self.note_source(filename)
        return self.parse(filename, self.sources[filename]) if filename in self.sources else None

    def library_function(self, frame: FrameType) -> LibraryFunction | None:
        """Return the library's wrapped function that a frame runs, if it runs one."""
        return self.library_functions.get(id(frame.f_code))

    def _library_function_in(self, filename: str) -> LibraryFunction | None:
        return next((each for each in self.library_functions.values() if each.code.co_filename == filename), None)

    def parse(self, filename: str, source: bytes) -> ast.Module | None:
        """Like `tree`, for a file that may never be loaded."""
        if (filename, source) not in self._trees:
            self._trees[filename, source] = None
            with debug.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python tells of an odd escape when it loads the file.
                self._trees[filename, source] = ast.parse(source)
        return self._trees[filename, source]

    def while_at(self, filename: str, line: int) -> ast.While | None:
        """Return the `while` statement whose test is on this line."""
        tree = self.tree(filename)
        loops = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.While))
        return next((node for node in loops if node.lineno <= line <= (node.test.end_lineno or 0)), None)


def read_bytes(filename: str) -> bytes:
    """Read a file past `open`, which is watched for what the script reads."""
    with os.fdopen(os.open(filename, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as file:
        return file.read()
