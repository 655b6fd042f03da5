"""What the source says about the ways out of a loop: its `break` and `return` statements, and where a jump may go."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from rewriter.script import calls
from rewriter.script.project import Project

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LATER = ("orelse", "finalbody")


class Exit(NamedTuple):
    statement: ast.Break | ast.Return
    is_own: bool
    """No other loop lies between the statement and this one."""
    landing: int | None
    """The line from which the script reaches the statement and does nothing else, if a jump may go there."""

    @property
    def line(self) -> int:
        return self.statement.lineno

    @property
    def is_return(self) -> bool:
        return isinstance(self.statement, ast.Return)


class Shape(NamedTuple):
    """A loop statement."""

    body: range
    has_else: bool
    exits: list[Exit]


def shape_of(project: Project, filename: str, line: int) -> Shape | None:
    """Return the loop whose header is on this line."""
    tree = project.tree(filename)
    return _shape_at(tree, line) if tree else None


def of_saved_loop(project: Project, where: str) -> list[Exit]:
    """Return the exits of the loop that a snapshot names as `file:line`."""
    file, _, line = where.rpartition(":")
    filename = next((name for name in list(project.sources) if project.relative(name) == file), None)
    shape = shape_of(project, filename, int(line)) if filename else None
    return shape.exits if shape else []


@functools.lru_cache(64)
def _shape_at(tree: ast.Module, line: int) -> Shape | None:
    for node in ast.walk(tree):
        if isinstance(node, _LOOPS) and node.lineno <= line < node.body[0].lineno:
            body = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
            return Shape(body, bool(node.orelse), list(_exits_in(node.body, None, is_own=True, is_open=True)))
    return None


def _exits_in(block: list[ast.stmt], holder: ast.If | None, is_own: bool, is_open: bool) -> Iterator[Exit]:
    """`is_open` says that only `if` statements lie around the block. A jump may enter nothing else."""
    block = [each for each in block if not calls.is_exit(each)]
    for index, statement in enumerate(block):
        if isinstance(statement, (ast.Break, ast.Return)):
            landing = statement.lineno if is_open else None
            if index and block[index - 1].end_lineno == statement.lineno:
                landing = None
            elif holder and holder.test.end_lineno == statement.lineno:  # `if done: return`, whose test runs again.
                acts = any(isinstance(node, (ast.Call, ast.NamedExpr)) for node in ast.walk(holder.test))
                landing = None if acts or not is_open else holder.lineno
            yield Exit(statement, is_own, landing)
        elif isinstance(statement, ast.If):
            yield from _exits_in(statement.body, statement, is_own, is_open)
            yield from _exits_in(statement.orelse, None, is_own, is_open)
        elif not isinstance(statement, _SCOPES):
            clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            yield from _exits_in(
                getattr(statement, "body", []), None, is_own and not isinstance(statement, _LOOPS), False
            )
            for inner in (*(clause.body for clause in clauses), *(getattr(statement, key, []) for key in _LATER)):
                yield from _exits_in(inner, None, is_own, False)
