"""A notebook's cells, which are source that no file holds, and the project that they belong to."""

from __future__ import annotations

import ast
import copy
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rewriter.script import calls
from rewriter.script.project import Project
from rewriter.script.wrapping import Wrappable, kind_of
from rewriter.source.sites import Site, wrappables, wrapped_sites
from rewriter.workspace.project import find_root

CELL = "cell"
"""The file name of every cell in messages and checkpoints. IPython's names differ from one kernel to the next."""
UNNAMED = "notebook"
"""The file name of a notebook whose front end does not tell it."""
HAS_HASH_SEED = os.environ.get("PYTHONHASHSEED", "").isdigit()
"""Asked early, since many notebooks set the variable in a cell, where it has no effect."""

_NAMED = re.compile(r"#\s*detrain:\s*loop\b")


class Cell:
    """One execution of a cell, or the code that a magic in it was given."""

    def __init__(self, filename: str, source: str, tree: ast.Module) -> None:
        self.filename, self.source = filename, source
        self.tree = tree
        """What runs, unless the cell trains. It never has our wrappers."""
        self.inner: list[Cell] = []
        """The code of its magics."""
        self.codes: list[CodeType] = []
        """For the code of a magic, its statements and its last expression as they are to run now."""
        self.trained: set[int] = set()
        """The indexes of the top-level statements that lead to a training loop."""
        self.succeeded = False

        plain, by_hand, lines = calls.unwrap_tree(copy.deepcopy(tree)), wrapped_sites(tree), source.split("\n")
        sites = {node: Site(kind_of(node), node.lineno, index) for index, node in enumerate(wrappables(plain))}
        marked = {number for number, line in enumerate(lines, 1) if _NAMED.search(line)}
        kept = iter(plain.body)
        self.flat: list[list[ast.stmt]] = [[] if calls.is_inserted(each) else [next(kept)] for each in tree.body]
        """For reading only: what each top-level statement amounts to, with the code of its magics in their place."""
        self.origins: dict[Wrappable, tuple[Cell, Site]] = {node: (self, site) for node, site in sites.items()}
        first = {site.line: node for node, site in reversed(sites.items()) if site.line in marked}
        self.named = {*first.values(), *(node for node, site in sites.items() if site in by_hand)}
        """What the user has chosen to wrap, by a comment or with our calls."""

    def statements(self, start: int = 0, stop: int | None = None) -> list[ast.stmt]:
        return [statement for group in self.flat[start:stop] for statement in group]

    def family(self) -> Iterator[Cell]:
        yield self
        for inner in self.inner:
            yield from inner.family()


class Notebook(Project):
    """The user's code in a kernel: the cells, and the modules under the root."""

    def __init__(self, module: ModuleType) -> None:
        file = _notebook_file(vars(module))
        super().__init__(find_root(Path(file)), file)
        self.module = module
        self.cells: list[Cell] = []
        """In the order in which they last ran."""
        self._filenames: set[str] = set()
        self._running = ""

    def add(self, cell: Cell) -> None:
        self.cells = [each for each in self.cells if each.source != cell.source] + [cell]
        self._filenames.update(each.filename for each in cell.family())
        self._owned = {self.script: True}  # Cells make files, and change the working folder.

    def show_sources(self, cells: Iterable[Cell]) -> None:
        """Have a run look at these cells, the one with its outermost loop first, and read each module anew."""
        self.sources = {cell.filename: cell.source.encode() for cell in cells}
        self._running = next(iter(self.sources), "")
        self._trees.clear()

    def is_cell(self, filename: str) -> bool:
        return filename in self._filenames

    def owns(self, filename: str) -> bool:
        return self.is_cell(filename) or super().owns(filename)

    def owns_module(self, module: object) -> bool:
        return module is self.module or super().owns_module(module)

    def file_of(self, module: ModuleType) -> str | None:
        return self._running if module is self.module else super().file_of(module)

    def relative(self, filename: str) -> str:
        return CELL if self.is_cell(filename) else super().relative(filename)

    def note_source(self, filename: str) -> None:
        """The notebook's file is not its code: it holds outputs, and cells that never ran."""
        if filename != self.script and not self.is_cell(filename):
            super().note_source(filename)


def _notebook_file(namespace: Mapping[str, Any]) -> str:
    """Return the notebook's path if the front end tells it, and else a name in the working folder."""
    told = (namespace.get("__vsc_ipynb_file__"), namespace.get("__session__"), os.environ.get("JPY_SESSION_NAME"))
    for name in told:
        if isinstance(name, str) and name.endswith(".ipynb"):
            # It may be relative to the server's folder, or made up for this kernel.
            for path in filter(os.path.isfile, (name, os.path.basename(name))):
                return os.path.abspath(path)
    return os.path.abspath(UNNAMED)


def compiled(tree: ast.Module | ast.Expression, filename: str, flags: int = 0) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user has had them, or will when the same code runs.
        mode = "exec" if isinstance(tree, ast.Module) else "eval"
        code: CodeType = compile(tree, filename, mode, flags, dont_inherit=True)
    return code


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all that are nested in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from codes_in(each)
