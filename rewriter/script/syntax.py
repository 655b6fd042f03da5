"""Look-ups in the syntax trees of the project's modules, those that are yet to be imported included.

The functions that go up a tree work on nodes that came from a `ProjectSyntax`, which links each to its parent.
"""

from __future__ import annotations

import ast
import functools
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType

from rewriter import debug
from rewriter.script.project import Project, read_bytes

Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^)]*|[\w., \t]*)", re.MULTILINE)


def parent(node: ast.AST) -> ast.AST:
    return vars(node)["parent"]  # type: ignore[no-any-return]


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    while not isinstance(node, ast.Module):
        yield (node := parent(node))


def scope_of(node: ast.AST) -> ast.AST:
    return next(each for each in ancestors(node) if isinstance(each, _SCOPES))


def module_of(node: ast.AST) -> ModuleIndex:
    return vars([node, *ancestors(node)][-1])["module"]  # type: ignore[no-any-return]


def last_name(node: ast.AST) -> str:
    """Return the variable, attribute or string key in which an expression ends."""
    if isinstance(node, ast.Subscript):
        return text_of(node.slice)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def dotted(node: ast.AST) -> str:
    return f"{dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else last_name(node)


def text_of(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def place_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


class ModuleIndex:
    """One module's tree, with its names and calls listed."""

    def __init__(self, filename: str, tree: ast.Module | None) -> None:
        self.filename, self.tree = filename, tree or ast.Module([], [])
        vars(self.tree)["module"] = self
        self.named: dict[str, list[ast.AST]] = defaultdict(list)
        """The variables, attributes, string keys, definitions, parameters and imports, by name."""
        self.calls: list[ast.Call] = []
        for node in ast.walk(self.tree):
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, (ast.expr_context, ast.operator, ast.unaryop, ast.cmpop, ast.boolop)):
                    vars(child)["parent"] = node  # The others are shared among all trees.
            if isinstance(node, ast.Call):
                self.calls.append(node)
                if last_name(node.func) in ("get", "getattr", "pop"):
                    self.named[next(filter(None, map(text_of, node.args)), "")].append(node)
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.alias)):
                self.named[node.name].append(node)
            elif name := node.arg if isinstance(node, ast.arg) else last_name(node):
                self.named[name].append(node)

    def binder(self, name: str, scope: ast.AST) -> ast.AST:
        """Return the scope to which a variable that is used in `scope` belongs."""
        binding = {
            scope_of(node)
            for node in self.named.get(name, ())
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }
        for each in (scope, *(outer for outer in ancestors(scope) if not isinstance(outer, ast.ClassDef))):
            if each in binding and not isinstance(each, ast.Module):
                declared = (node for node in ast.walk(each) if isinstance(node, (ast.Global, ast.Nonlocal)))
                if not any(name in node.names and scope_of(node) is each for node in declared):
                    return each
        return self.tree


class ProjectSyntax:
    """Finds nodes across the project. It follows `import` statements to the files that are not loaded yet."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._sources: dict[str, bytes] = {}
        self._followed: dict[str, None] = {}
        """The files whose imports have been read too, in that order."""
        self._modules: dict[str, ModuleIndex] = {}

    def calls_at(self, frame: FrameType) -> list[ast.Call]:
        """Return the call that a frame is making, or all on its line where Python does not tell the columns."""
        line, code = frame.f_lineno, frame.f_code
        calls = [call for call in self._module(code.co_filename).calls if call.lineno <= line <= (call.end_lineno or 0)]
        if sys.version_info >= (3, 11):
            _, last, _, column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
            return [call for call in calls if (call.end_lineno, call.end_col_offset) == (last, column)] or calls
        return calls

    def named(self, name: str) -> list[ast.AST]:
        """Return what bears this name anywhere in the project. Only the files that have the word are parsed."""
        loaded = (vars(module).get("__file__") or "" for module in self._project.modules().values())
        for file in (*self._sources, *loaded):
            self._follow(self._absolute(file))
        text = name.encode()
        word = re.compile(rb"%b(?<!\w%b)(?!\w)" % (re.escape(text), re.escape(text)))  # So the search is for a literal.
        files = [file for file in self._followed if word.search(self._sources[file])]
        return [node for file in files for node in self._module(file).named.get(name, ())]

    def _module(self, filename: str) -> ModuleIndex:
        filename = self._absolute(filename)
        if filename not in self._modules:
            self._modules[filename] = ModuleIndex(filename, self._project.parse(filename, self._read(filename)))
        return self._modules[filename]

    def _absolute(self, filename: str) -> str:
        """The name of a notebook's cell may be no path."""
        return filename if filename.startswith("<") else os.path.abspath(filename)

    def _read(self, file: str) -> bytes:
        if file not in self._sources:
            self._sources[file] = b""
            with debug.suppress(OSError):
                self._sources[file] = self._project.sources.get(file) or read_bytes(file)
        return self._sources[file]

    def _follow(self, first: str) -> None:
        waiting = [first]
        while waiting:
            if (file := waiting.pop()) not in self._followed:
                self._followed[file] = None
                waiting += self._imported_by(file)

    def _imported_by(self, file: str) -> Iterator[str]:
        on_path = _folders_under(os.path.abspath(self._project.root), os.getcwd(), *sys.path)
        for dots, package, names in _IMPORT.findall(self._read(file)):
            for folder in [os.path.join(file, *[os.pardir] * len(dots))] if dots else on_path:
                home = os.path.normpath(os.path.join(folder, *package.decode().split(".")))
                inside = re.findall(r"[\w.]+", names.decode("latin-1")) if os.path.isdir(home) else []
                for stem in (home, *(os.path.normpath(os.path.join(home, *name.split("."))) for name in inside)):
                    yield from filter(self._project.owns, (f"{stem}.py", os.path.join(stem, "__init__.py")))


@functools.lru_cache(1)
def _folders_under(root: str, working_folder: str, *path: str) -> list[str]:
    folders = (os.path.normpath(os.path.join(working_folder, each)) for each in path)
    return sorted(each for each in {root, *folders} if each.startswith(root) and "-packages" not in each)
