"""Digests of Python code that leave out what Python itself ignores, and our own calls."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import xxhash

from rewriter import debug
from rewriter.script import calls

_LITERAL_PARTS = (ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.UnaryOp, ast.USub, ast.Load)


def parse(source: bytes) -> ast.Module | None:
    """A docstring that the module reads, as docopt does for its defaults, comes back as an assignment."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        debug.swallowed()
        return None
    if b"__doc__" in source and _reads_docstring(tree):
        text = ast.Constant(ast.get_docstring(tree, clean=False))
        tree.body.insert(0, ast.Assign([ast.Name("__doc__", ast.Store())], text, lineno=0, end_lineno=0))
    return tree


def _reads_docstring(tree: ast.Module) -> bool:
    shown: set[ast.AST] = set()
    for node in ast.walk(tree):  # Parents come first.
        is_help = isinstance(node, ast.keyword) and node.arg in ("description", "epilog", "help", "usage")
        if is_help or (isinstance(node, ast.Call) and last_name(node.func) in ("print", "ArgumentParser")):
            shown.update(ast.walk(node))
        elif isinstance(node, ast.Name) and node.id == "__doc__" and node not in shown:
            return True
    return False


def syntax_digest(source: bytes) -> str:
    """Hash what a module says, apart from comments, layout, docstrings and our own calls."""
    tree = parse(source)
    return xxhash.xxh3_64_hexdigest(source) if tree is None else tree_digest(tree)


def tree_digest(tree: object, view: Callable[[ast.stmt], object] = lambda statement: statement) -> str:
    """Hash a node or a list of them. `view` gives what stands for a statement, or None to leave it out."""
    waiting: list[Any] = [tree]
    words = []
    while waiting:
        node = waiting.pop()
        while calls.runtime_function(node) and node.args:
            node = node.args[0]
        if isinstance(node, ast.AST):
            words.append(type(node).__name__)
            # Empty fields are left out because releases of Python add new ones.
            fields = [
                (name, value) for name, value in ast.iter_fields(node) if value not in (None, []) and name != "kind"
            ]
            words += (name for name, _ in fields)
            waiting += (value for _, value in fields)
        elif isinstance(node, list):
            seen = [(item, view(item) if isinstance(item, ast.stmt) else item) for item in node]
            kept = [shown for item, shown in seen if not says_nothing(item) and (shown is not None or item is None)]
            words.append(str(len(kept)))
            waiting += kept
        else:
            words.append(ascii(node))
    return xxhash.xxh3_64_hexdigest(" ".join(words).encode(errors="surrogateescape"))


def says_nothing(statement: object) -> bool:
    """Tell a docstring, or a statement that we inserted."""
    if calls.is_inserted(statement):
        return not isinstance(statement, ast.ImportFrom)  # Stored digests count that spelling of our import.
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def constant_name(statement: ast.stmt) -> str | None:
    """Return the name, if the statement does nothing but give one name a literal value."""
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            return name if all(isinstance(node, _LITERAL_PARTS) for node in ast.walk(value)) else None
    return None


def dotted(node: ast.AST) -> str:
    """Spell `a.b.c`. What is not a name, such as the call in `f().c`, is spelled `?`."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "?", *reversed(parts)])


def last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
