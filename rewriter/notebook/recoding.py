"""Put our calls into the code that a cell will run, and take them out again when its run ends.

Nobody knows that a function trains when its cell defines it. So it is given other code later, and only for a while:
in between, the user's functions are exactly what they wrote, for pickle, compilers and debuggers alike.
"""

from __future__ import annotations

import ast
import copy
import gc
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from rewriter import runtime
from rewriter.notebook import magics
from rewriter.notebook.cells import Cell, codes_in, compiled
from rewriter.patching.patcher import Patcher
from rewriter.script import calls
from rewriter.script.project import read_bytes
from rewriter.source.header import prelude_length
from rewriter.source.sites import Site, rewrite_tree


class Recoding:
    """The changes for one run. The patcher undoes them."""

    def __init__(self, patcher: Patcher, modules: Mapping[Path, list[Site]]) -> None:
        self._patcher, self._modules = patcher, {str(path): sites for path, sites in modules.items() if sites}
        self._wrapped: dict[tuple[str, CodeType], CodeType] = {}
        """By the module's real path, which is empty for a cell, and the code as the user wrote it."""
        for path in self._modules:
            self.module_tree(path)
        patcher.wrap(SourceFileLoader, "get_code", self._get_code)
        patcher.on_undo(self._undo)

    def cell_tree(self, cell: Cell, sites: list[Site], flags: int) -> ast.Module:
        """Return a cell's tree with our calls. `flags` are those of the `__future__` imports that cells have made."""
        wrapped = rewrite_tree(copy.deepcopy(cell.tree), sites)
        if cell.codes:
            self._patcher.set(cell, "codes", magics.codes_of(wrapped, cell.filename, flags))
            self._note("", *(compiled(tree, cell.filename, flags) for tree in (cell.tree, wrapped)))
        pairs = zip(cell.tree.body, wrapped.body, strict=True)  # IPython compiles them one at a time.
        for pair, then in itertools.product(pairs, {ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | each for each in (0, flags)}):
            self._note("", *(compiled(ast.Module([each], []), cell.filename, then) for each in pair))
        return wrapped

    def module_tree(self, filename: str) -> ast.Module:
        """Return a file's tree with our calls and our import."""
        plain, path = ast.parse(read_bytes(filename), filename), os.path.realpath(filename)
        wrapped = rewrite_tree(copy.deepcopy(plain), self._modules.get(path, ()))
        self._note(path, compiled(plain, filename), compiled(wrapped, filename))
        wrapped.body.insert(prelude_length(wrapped), ast.parse(calls.IMPORT).body[0])
        return wrapped

    def _note(self, path: str, plain: CodeType, wrapped: CodeType) -> None:
        pairs = list(zip(codes_in(plain), codes_in(wrapped), strict=True))[1:]
        self._wrapped |= {(path, old): new for old, new in pairs if old != new}

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        """Wrap a module that is imported during the run."""
        code, path = original(loader, name), os.fspath(loader.path)
        return compiled(self.module_tree(path), path) if os.path.realpath(path) in self._modules else code

    def swap(self) -> list[str]:
        """Give the functions that exist their new code. Return a warning for each that is older than its file."""
        seen, stale = set(), set()
        for function in _functions({old.co_name for _, old in self._wrapped}):
            code = function.__code__
            path = path if (path := os.path.realpath(code.co_filename)) in self._modules else ""
            if new := self._wrapped.get((path, code)):
                function.__code__ = new
                self._patcher.setitem(function.__globals__, calls.ALIAS, runtime)
                seen.add((path, code.co_name))
            elif getattr(sys.modules.get(function.__module__), "__dict__", None) is function.__globals__:
                stale.add((path, code.co_name))
        wanted = {(path, old.co_name) for path, old in self._wrapped if path}
        return [
            f"the loop in {name} is not being saved: {os.path.basename(path)} has been edited since it was imported; "
            "reload it, or restart the kernel"
            for path, name in sorted((wanted & stale) - seen)
        ]

    def _undo(self) -> None:
        plain = {new: old for (_, old), new in self._wrapped.items()}
        for function in _functions({code.co_name for code in plain}):
            function.__code__ = plain.get(function.__code__, function.__code__)


def _functions(names: set[str]) -> list[FunctionType]:
    """Return every function whose code has one of these names, whoever holds it."""
    everything = gc.get_objects() if names else []
    return [each for each in everything if type(each) is FunctionType and each.__code__.co_name in names]
