"""Which training loops a cell will reach: its own, those of earlier cells' functions, and those of modules.

The cell is joined with the earlier statements that it builds on into one script, which is searched like any other.
"""

from __future__ import annotations

import ast
import itertools
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rewriter import debug
from rewriter.notebook.cells import CELL, Cell, Notebook
from rewriter.notebook.magics import magic_of
from rewriter.notebook.names import History, names_in
from rewriter.script.wrapping import Wrappable
from rewriter.source.finder import Finder
from rewriter.source.graph import Graph
from rewriter.source.modules import Library, Modules
from rewriter.source.plan import own_loops
from rewriter.source.scopes import Scope, index_module
from rewriter.source.sites import Site, wrappables
from rewriter.source.values import Values
from rewriter.workspace.paths import import_boundary, in_environment, real

_CANDIDATES = (ast.Call, ast.For, ast.While, ast.Import, ast.ImportFrom)


@dataclass
class Plan:
    """The places to wrap for one cell."""

    cells: dict[Cell, list[Site]] = field(default_factory=dict)
    modules: dict[Path, list[Site]] = field(default_factory=dict)
    obstacles: list[str] = field(default_factory=list)
    """A sentence for each training loop that cannot be wrapped."""


class Files(Library):
    """Keeps the project's modules parsed from one cell to the next, until their files change."""

    def __init__(self) -> None:
        super().__init__()
        self._stamps: dict[Path, object] = {}

    def put(self, path: Path, tree: ast.Module) -> None:
        self._read[path], self._stamps[path] = index_module(tree, path), None

    def read(self, path: Path) -> Scope:
        stamp = None
        with debug.suppress(OSError):
            stamp = (status := os.stat(path)).st_mtime_ns, status.st_size
        if self._stamps.setdefault(path, stamp) != stamp:
            self._stamps[path] = stamp
            for table in (self._read, self.wrapped, self.added_lines):
                table.pop(path, None)
        return super().read(path)


class _Modules(Modules):
    def _added_folders(self, above: list[Path]) -> list[Path]:
        """There is no need to guess: the cells that edit `sys.path` have run."""
        return [
            *(real(Path(folder)) for folder in sys.path if not in_environment(Path(folder))),
            *super()._added_folders(above),
        ]


class _Script:
    """The last cell and what it builds on as one module, and the way back from its nodes to the cells'."""

    def __init__(self, cells: list[Cell]) -> None:
        own = cells[-1].statements()
        # What has trained already would hide the fainter signs in this cell.
        groups = (group for cell in cells[:-1] for index, group in enumerate(cell.flat) if index not in cell.trained)
        history = History(statement for group in groups for statement in group)
        _, needed = history.behind(name for statement in own for name in names_in(statement))
        earlier = [each for each in history.statements if each in needed or _is_import(each) or _as_import(each)]
        joined = ast.Module([_as_import(each) or each for each in (*earlier, *own)], [])
        self.tree = ast.parse(ast.unparse(joined))  # So that its lines are in order.

        origins = {node: origin for cell in cells for node, origin in cell.origins.items()}
        named = {node for cell in cells for node in cell.named}
        pairs = list(zip(wrappables(self.tree), wrappables(joined), strict=True))
        self.origins = {new: origins[old] for new, old in pairs}
        self.named = {new for new, old in pairs if old in named}
        indexes = (index for index, group in enumerate(cells[-1].flat) for _ in group)
        self.own = list(zip(indexes, own, self.tree.body[len(earlier) :], strict=True))
        """The last cell's statements: the index in the cell, the statement, and its copy here."""


def _is_import(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _as_import(statement: ast.stmt) -> ast.stmt | None:
    """`%run tools.py` leaves the file's functions in the notebook, as `from tools import *` would."""
    if (magic := magic_of(statement))[:1] == ["run"]:
        with debug.suppress(ValueError):
            file = next((word for word in shlex.split(magic[1]) if not word.startswith("-")), "")
            if all(map(str.isidentifier, parts := Path(file.removesuffix(".py")).parts)) and parts:
                return ast.ImportFrom(".".join(parts), [ast.alias("*")], 0)
    return None


def plan(notebook: Notebook, files: Files, functions: Sequence[str]) -> Plan:
    """Look for the loops that the notebook's last cell reaches, and note which of its statements lead to them.

    `functions` are those that the setting `loop` names.
    """
    cell, found = notebook.cells[-1], Plan()
    if not any(isinstance(node, _CANDIDATES) for node in ast.walk(cell.tree)):
        return found
    script, entry = _Script(notebook.cells), real(Path.cwd() / "<notebook>.py")
    files.put(entry, script.tree)
    modules = _Modules(entry, import_boundary(entry, real(notebook.root)), files)
    graph = Graph(Values(modules), [modules.entry])
    own = {name: own_loops(name, modules) for name in functions}
    named = itertools.chain(_named_loops(modules, files, script), *own.values())
    installed = [name for name in functions if not own[name]]
    findings = Finder(graph, [pair for pair in named if pair[0] in graph.bodies], installed).findings()
    loaded = {os.path.realpath(vars(each).get("__file__") or "") for each in notebook.modules().values()}
    reached = [(index, _reached(graph, copy, old, loaded)) for index, old, copy in (script.own if findings else ())]
    nodes = {path: wrappables(files.read(path).node) for path in {finding.file for finding in findings}}
    for finding in findings:
        node = nodes[finding.file][finding.site.index]
        if not (leading := {index for index, inside in reached if node in inside}):
            continue
        cell.trained |= leading
        owner, site = script.origins.get(node, (None, finding.site))
        where = f"{CELL if owner else notebook.relative(str(finding.file))}:{site.line}"
        debug.log(f"{where} trains, by the rule {finding.evidence.rule}: {finding.evidence.text}")
        if finding.obstacle:
            found.obstacles.append(f"the loop at {where} is not being saved: {finding.obstacle}")
        elif owner:
            found.cells.setdefault(owner, []).append(site)
        else:
            found.modules.setdefault(finding.file, []).append(site)
    return found


def _nodes_of(scope: Scope) -> list[ast.stmt | ast.expr]:
    return list(dict.fromkeys([*(loop.node for loop in scope.loops), *(event.node for event in scope.events)]))


def _named_loops(modules: Modules, files: Files, script: _Script) -> Iterator[tuple[Scope, Wrappable]]:
    """Yield what the user has chosen: by a comment in a cell, or by instrumenting a module."""
    for module in modules.imported:
        sites = files.wrapped.get(module.path, [])
        everything = wrappables(module.node) if sites else []
        chosen = script.named if module is modules.entry else {everything[site.index] for site in sites}
        for scope in module.descendants() if chosen else ():
            yield from ((scope, node) for node in _nodes_of(scope) if isinstance(node, Wrappable) and node in chosen)


def _reached(graph: Graph, statement: ast.stmt, original: ast.stmt, loaded: set[str]) -> set[ast.AST]:
    """Return the loops and calls that one top-level statement may run. A module that is loaded does not run again."""
    modules, inside = graph.values.modules, set(ast.walk(statement))
    entry, waiting, nodes = modules.entry, [modules.entry], set[ast.AST]()
    imports = (ast.unparse(node) for node in ast.walk(original) if _is_import(node))
    spelled = set(" ".join(imports).replace(",", " ").split())
    for scope in waiting:
        nodes.update(node for node in _nodes_of(scope) if scope is not entry or node in inside)
        edges = graph.bodies[scope].edges if scope in graph.bodies else []
        further = [edge.callee for edge in edges if edge.event.node in nodes]
        for one in (one for one in scope.imports if scope is not entry or one.module in spelled):
            further += (each for each in modules.run_by(one, scope.path) if str(each.path) not in loaded)
        waiting += (each for each in dict.fromkeys(further) if each not in waiting)
    return nodes
