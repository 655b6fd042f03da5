"""What the source says about a variable: where it is set, and whether its value outlives an iteration."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from rewriter.script.project import Project
from rewriter.state.builtin.code import LiveFrame

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.While)


def scope_of(project: Project, holder: object) -> tuple[str, ast.AST | None]:
    """Return the file and the syntax tree of a frame's function, or of a module."""
    if isinstance(holder, LiveFrame):
        code = holder.frame.f_code
        tree = project.tree(code.co_filename)
        for node in ast.walk(tree) if tree else ():
            first = (
                min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                if isinstance(node, _FUNCTIONS)
                else 0
            )
            if first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
                return code.co_filename, node
        return code.co_filename, None
    file = project.file_of(holder) if isinstance(holder, ModuleType) else None
    return (file, project.tree(file)) if file else ("", None)


def left_by_sets(project: Project, holder: object, values: dict[str, Any]) -> set[str]:
    """Return the variables that a `for` over a set binds. What it leaves in them is another in each process."""
    loops = _loops_in(scope_of(project, holder)[1])
    if loops and isinstance(holder, LiveFrame):
        values = holder.frame.f_globals | values
    return {name for source, names in loops if _is_set(source, values) for name in names}


@functools.lru_cache(64)
def _loops_in(scope: ast.AST | None) -> list[tuple[ast.expr, set[str]]]:
    """Return what each `for` runs over, and the names that it binds."""
    loops = [node for node in _inside(scope, "") if isinstance(node, ast.For)] if scope else []
    return [
        (loop.iter, {node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and _binds(node, node.id)})
        for loop in loops
    ]


def _is_set(source: ast.expr, values: dict[str, Any]) -> bool:
    """Tell whether an expression goes through a set of objects in the set's own order. None of it is run."""
    match source:
        case ast.BinOp(left):
            return _is_set(left, values)
        case ast.Call(ast.Name("enumerate" | "zip" | "list" | "tqdm"), arguments):
            return any(_is_set(each, values) for each in arguments)
        case ast.Call(ast.Name("set" | "frozenset")) | ast.Set() | ast.SetComp():
            return True
    found = _look_up(source, values)
    return type(found) in (set, frozenset) and type(next(iter(found), "")) not in (str, int)


def _look_up(source: ast.expr, values: dict[str, Any]) -> Any:
    if isinstance(source, ast.Attribute):
        return inspect.getattr_static(_look_up(source.value, values), source.attr, None)
    return values.get(source.id) if isinstance(source, ast.Name) else None


def line_of(scope: ast.AST | None, name: str) -> int | None:
    """Return the line on which a variable is given its value, passing over a placeholder of None."""
    nodes = list(_inside(scope, name)) if scope else []
    empty = {
        id(node.targets[0]) for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.value) == "None"
    }
    found = [(id(node) in empty, node.lineno) for node in nodes if _binds(node, name)]  # type: ignore[attr-defined]
    return min(found)[1] if found else None


def is_scratch(scope: ast.AST | None, name: str, lines: list[int]) -> bool:
    """Tell whether every use of a variable comes after an assignment with no safe point between them.

    `lines` are those of the loops that are being saved in this file. Such a variable's value is never needed again.
    """
    body = getattr(scope, "body", None)
    if not isinstance(body, list):
        return False
    loops = {node for node in ast.walk(scope) if isinstance(node, _LOOPS) and any(_heads(node, n) for n in lines)}  # type: ignore[arg-type]
    in_loop = any(_binds(node, name) for loop in loops for node in _inside(loop, name))
    return in_loop and not _reads_stale(body, name, loops, fresh=False)


def reads_before_setting(block: list[ast.stmt], name: str) -> bool:
    """Tell whether these statements may use the value that a variable had before them."""
    return _reads_stale(block, name, set(), fresh=False)


def _heads(loop: ast.For | ast.While, line: int) -> bool:
    return loop.lineno <= line <= ((loop.iter if isinstance(loop, ast.For) else loop.test).end_lineno or 0)


def _reads_stale(block: list[ast.stmt], name: str, loops: set[ast.For | ast.While], fresh: bool) -> bool:
    for statement in block:
        if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            if not _has_own(statement, name) and _reads(statement, name):
                return True
            fresh = fresh or _binds(statement, name)
            continue
        blocks = [part for key in ("body", "orelse", "finalbody") if (part := getattr(statement, key, None))]
        clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        head = [
            part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt) and part not in clauses
        ]
        pausing = any(node in loops for node in ast.walk(statement))
        if isinstance(statement, ast.While) and statement in loops:
            fresh = False
        is_update = isinstance(statement, ast.AugAssign) and _binds(statement.target, name)
        if not fresh and (is_update or any(_reads(part, name) for part in head)):
            return True
        bound = any(_binds(node, name) for part in head for node in _inside(part, name)) or _binds(statement, name)
        inner = bound or (fresh and not (pausing and isinstance(statement, _LOOPS)))
        if any(_reads_stale(part, name, loops, inner) for part in blocks):
            return True
        if any(_reads_stale(clause.body, name, loops, inner or _binds(clause, name)) for clause in clauses):
            return True
        within = isinstance(statement, ast.With) and any(
            isinstance(s, ast.Assign) and _binds(s.targets[0], name) for s in statement.body
        )
        fresh = not pausing and (fresh or within or (bound and not isinstance(statement, ast.For)))
    return False


def _inside(tree: ast.AST, name: str) -> Iterator[ast.AST]:
    """Walk a tree, but not into functions that have a variable of this name for themselves."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        if node is tree or not (isinstance(node, _FUNCTIONS) and _has_own(node, name)):
            waiting += ast.iter_child_nodes(node)


def _has_own(function: ast.AST, name: str) -> bool:
    nodes = list(ast.walk(function))[1:]
    shared = any(isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names for node in nodes)
    return isinstance(function, _FUNCTIONS) and not shared and any(_binds(node, name) for node in nodes)


def _reads(tree: ast.AST, name: str) -> bool:
    return any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load) for n in _inside(tree, name))


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.alias):
        return (node.asname or node.name) == name
    return name in (getattr(node, "name", None), getattr(node, "arg", None)) and not isinstance(node, ast.keyword)
