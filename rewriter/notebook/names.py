"""Which of the notebook's variables some code uses, which statements made them, and which are IPython's own."""

from __future__ import annotations

import ast
import builtins
import dis
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from rewriter.engine.variables import reads_before_setting
from rewriter.notebook.cells import Cell, codes_in, compiled
from rewriter.patching.patcher import Patcher
from rewriter.state.builtin.code import ProjectModule
from rewriter.state.handler import Parts

OUTPUT_HISTORY = re.compile(r"_{1,3}|_\d+|Out|_oh")
_REFLECTION = frozenset({"globals", "eval", "exec", "user_ns", "user_global_ns", "__main__"})
_SETTER = re.compile(r"_?(set|use|enable|disable|allow|register|update|config)|.*_(mode|tensor_type)$")
_PLOTTING = ("matplotlib", "seaborn", "plotly", "pandas", "warnings", "logging", "IPython")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Uses(NamedTuple):
    """What some code does with global names."""

    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    imported: frozenset[str] = frozenset()
    reflects: bool = False
    """It may get at any variable, whatever names it spells."""


@functools.lru_cache(1024)
def uses_of(code: CodeType) -> Uses:
    names: dict[str, set[str]] = defaultdict(set)
    for each in codes_in(code):
        for instruction in dis.get_instructions(each):
            # A class's body stores its attributes as a module stores its variables.
            if instruction.opcode in dis.hasname and (each is code or instruction.opname != "STORE_NAME"):
                names[instruction.opname].add(instruction.argval)

    def of(*operations: str) -> frozenset[str]:
        return frozenset(name for operation in operations for name in names[operation])

    read = of("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL", "DELETE_NAME")
    written = of("STORE_GLOBAL", "STORE_NAME", "DELETE_GLOBAL", "DELETE_NAME")
    indirect = read | of("IMPORT_NAME") | (of("LOAD_ATTR") - {"eval", "exec"})
    at_top = code.co_name == "<module>" and not read.isdisjoint(("locals", "vars"))
    looks_up = any("__main__" in each.co_consts and "modules" in each.co_names for each in codes_in(code))
    reflects = at_top or looks_up or not _REFLECTION.isdisjoint(indirect)
    return Uses(read, written, of("IMPORT_NAME", "IMPORT_FROM"), reflects)


def uses_of_block(block: list[ast.stmt]) -> Uses:
    """Count as read only what the block may not have set first. Any word given to a magic or `!` may be a variable."""
    tree = ast.parse(ast.unparse(ast.Module(block, [])))
    uses = uses_of(compiled(tree, "<cell>", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
    read = {name for name in uses.read if name not in uses.written or reads_before_setting(block, name)}
    magics = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and _root(node) == "get_ipython")
    texts = (str(each.value) for node in magics for each in node.args if isinstance(each, ast.Constant))
    words = {word for text in texts for word in re.findall(r"[^\W\d]\w*", text)}
    return uses._replace(read=frozenset(read | (words - uses.written)))


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


@functools.lru_cache(4096)
def names_in(statement: ast.AST) -> set[str]:
    """Return the names that a statement reads, its functions' own variables among them."""
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def orders_a_set(statement: ast.stmt) -> bool:
    """Tell whether a statement goes through a set in the set's own order, as `list(set(words))` does."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Name("sorted")):
                return False
            case (
                ast.Call(ast.Name("list" | "tuple" | "enumerate" | "zip"), [source, *_])
                | ast.For(iter=source)
                | ast.comprehension(iter=source)
            ) if isinstance(source, ast.Set | ast.SetComp) or (isinstance(source, ast.Call) and _root(source) == "set"):
                return True
    return False


class History:
    """The top-level statements that have run, by the variables whose present values they may have had a part in."""

    def __init__(self, statements: Iterable[ast.stmt]) -> None:
        self.statements = list(statements)
        self.makers: dict[str, list[ast.stmt]] = defaultdict(list)
        for statement in self.statements:
            self._add(statement)

    def _add(self, statement: ast.stmt) -> None:
        replaced, touched = _effects(statement)
        self.makers.update({name: [] for name in replaced})
        for name in touched:
            self.makers[name].append(statement)

    def replaced_by(self, block: list[ast.stmt]) -> set[str]:
        """Return the variables that a block gives new values before it, or a function that it calls, can read them."""
        history, needed, replaced = History(self.statements), set[str](), set[str]()
        for statement in block:
            needed |= history.behind(names_in(statement))[0]
            replaced |= _effects(statement)[0] - needed
            history._add(statement)
        return replaced

    def behind(self, names: Iterable[str]) -> tuple[set[str], set[ast.stmt]]:
        """Return these variables and all that went into them, and the statements that did it."""
        waiting, statements = list(found := set(names)), set[ast.stmt]()
        for name in waiting:
            for statement in self.makers.get(name, ()):
                if statement not in statements:
                    statements.add(statement)
                    waiting += (new := names_in(statement) - found)
                    found |= new
        return found, statements


@functools.lru_cache(4096)
def _effects(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """Return the variables that a statement gives a wholly new value, and all that it may set or change."""
    touched = set(_touched(statement))
    if isinstance(statement, (*_DEFINITIONS, ast.ImportFrom)):
        return touched, touched
    if isinstance(statement, ast.Assign):
        return touched - names_in(statement), touched
    return set(), touched


def _touched(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
        return
    match node:
        case ast.alias(name, other):
            yield other or name.partition(".")[0]
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield _root(node)
        case ast.Expr(ast.Call(ast.Attribute() as method)):
            yield _root(method)
    for child in ast.iter_child_nodes(node):
        yield from _touched(child)


def library_settings(cells: list[Cell], namespace: Mapping[str, Any]) -> list[ast.stmt]:
    """Return the statements by which cells seem to have set something in a library, where no variable shows it."""
    found: dict[str, ast.stmt] = {}
    for statement in (statement for cell in cells if cell.succeeded for statement in cell.statements()):
        match statement:
            case ast.Assign([ast.Attribute() | ast.Subscript() as target]):
                pass
            case ast.Expr(ast.Call(ast.Attribute(_, name) as target)) if _SETTER.match(name) and "seed" not in name:
                pass
            case _:
                continue
        module = namespace.get(_root(target))
        # Environment variables count when they are read.
        if isinstance(module, ModuleType) and module.__name__ != "os" and not module.__name__.startswith(_PLOTTING):
            first = statement.value.args[:-1] if isinstance(statement, ast.Expr) else []  # type: ignore[attr-defined]
            found[" ".join(map(ast.unparse, (target, *first)))] = statement
    return [found[key] for key in sorted(found)]


def use_builtin_open(patcher: Patcher, variables: dict[str, Any]) -> None:
    """IPython gives its namespace an `open` of its own, which goes past our patches."""
    if _is_ipythons_open(variables.get("open")):
        patcher.setitem(variables, "open", builtins.open)


def _is_ipythons_open(value: object) -> bool:
    return value is builtins.open or getattr(getattr(value, "__code__", None), "co_name", "") == "_modified_open"


class Namespace(ProjectModule):
    """The handler of the notebook's module. Its parts are the user's variables, or those that the running cell uses."""

    def __init__(self, excluded: Collection[str], ipythons: Mapping[str, Any]) -> None:
        """`ipythons` has what IPython has put in the namespace: `In`, `Out`, `_` and the like."""
        super().__init__(excluded)
        self._ipythons = ipythons
        self.only: Collection[str] | None = None

    def read(self, obj: Any) -> Parts:
        return {
            name: value
            for name, value in super().read(obj).items()
            if (self.only is None or name in self.only)
            and not (name in self._ipythons and self._ipythons[name] is value)
            and name != "_exit_code"
            and not (name == "open" and _is_ipythons_open(value))
        }
