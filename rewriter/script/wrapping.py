"""Putting our calls around one loop or call in a syntax tree. No line number moves."""

import ast
from typing import Literal

from rewriter.script.calls import ALIAS, EXIT, WRAPPERS, is_exit, is_wrapper
from rewriter.script.nodes import walk

SiteKind = Literal["for", "while", "call"]
Wrappable = ast.For | ast.AsyncFor | ast.While | ast.Call

_FIELDS: dict[SiteKind, str] = {"for": "iter", "while": "test", "call": "func"}


def kind_of(node: Wrappable) -> SiteKind:
    return "call" if isinstance(node, ast.Call) else "while" if isinstance(node, ast.While) else "for"


def subject_of(node: Wrappable) -> ast.expr:
    """Return what gets wrapped: the iterable, the test or the callee."""
    subject: ast.expr = getattr(node, _FIELDS[kind_of(node)])
    return subject


def exits_of(node: Wrappable) -> list[tuple[list[ast.stmt], ast.stmt]]:
    """Return the statements that leave a loop unseen by its wrapper, each with the block that holds it.

    A `for` loop's wrapper hears of a `break`, but could not keep a resumed script out of the loop's `else`.
    """
    if not isinstance(node, ast.For | ast.While):
        return []
    wanted = (ast.Return, ast.Break) if isinstance(node, ast.While) or node.orelse else (ast.Return,)
    found: list[tuple[list[ast.stmt], ast.stmt]] = []
    blocks = [node.body]
    for block in blocks:
        for statement in block:
            if isinstance(statement, wanted):
                found.append((block, statement))
            elif isinstance(statement, ast.For | ast.AsyncFor | ast.While):
                blocks.append(statement.orelse)
            elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
                blocks += (getattr(part, field, []) for part in parts for field in ("body", "orelse", "finalbody"))
    return found


def wrap_node(node: Wrappable) -> None:
    subject, kind = subject_of(node), kind_of(node)
    if not is_wrapper(subject):
        name = ast.copy_location(ast.Name(ALIAS, ast.Load()), subject)
        callee = ast.copy_location(ast.Attribute(name, WRAPPERS[kind], ast.Load()), subject)
        setattr(node, _FIELDS[kind], ast.copy_location(ast.Call(callee, [subject], []), subject))
    for block, statement in exits_of(node):
        index = block.index(statement)
        if not (index and is_exit(block[index - 1])):
            block.insert(index, call := ast.parse(EXIT).body[0])
            for part in walk(call):
                ast.copy_location(part, statement)
