"""The calls that we insert into a user's file: how they are spelled, and how to recognise them in a syntax tree.

    import rewriter.runtime as _detrain          is_import
    _detrain.start(__name__)                     is_start
    for batch in _detrain.loop(loader):          is_wrapper, as are `loop_while(test)` and `fit(model.fit)`
        _detrain.loop_exit()                     is_exit
        return

Training processes use this module too, so it needs nothing but `ast`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TypeGuard

from rewriter.script.nodes import children, walk

ALIAS = "_detrain"
IMPORT = f"import rewriter.runtime as {ALIAS}"
EXIT = f"{ALIAS}.loop_exit()"
WRAPPERS = {"for": "loop", "while": "loop_while", "call": "fit"}

# The comments that go with the import and with `start`.
MARK = "# detrain-rewrite: `detrain-rewrite restore` undoes this"
KEEP_PLACE = "# isort: skip"
ALLOW_LATE_IMPORTS = "# ruff: noqa: E402 - detrain-rewrite seeds before the imports run"

_IN_TEXT = re.compile(rb"^[ \t]*import rewriter\.runtime as _detrain\b|^[^#\r\n]*\b_detrain\.(start|loop)\(", re.M)


def runtime_function(node: object) -> str | None:
    """Return `name`, if the node is the call `_detrain.name(...)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr if getattr(node.func.value, "id", "") == ALIAS else None
    return None


def is_wrapper(node: object) -> TypeGuard[ast.Call]:
    return (
        isinstance(node, ast.Call)
        and runtime_function(node) in WRAPPERS.values()
        and len(node.args) == 1
        and not node.keywords
        and not isinstance(node.args[0], ast.Starred)
    )


def unwrapped(node: ast.expr) -> ast.expr:
    """Return the expression as the user wrote it."""
    while is_wrapper(node):
        node = node.args[0]
    return node


def is_import(node: object) -> bool:
    match node:
        case ast.Import(names=[ast.alias(name="rewriter.runtime", asname="_detrain")]):
            return True
        # What a linter's fix makes of it.
        case ast.ImportFrom(module="rewriter", level=0, names=[ast.alias(name="runtime", asname="_detrain")]):
            return True
    return False


def is_start(node: object) -> bool:
    return isinstance(node, ast.Expr) and runtime_function(node.value) == "start"


def is_exit(node: object) -> bool:
    return isinstance(node, ast.Expr) and runtime_function(node.value) == "loop_exit"


def is_inserted(node: object) -> bool:
    """Tell whether a whole statement is ours."""
    return is_start(node) or is_exit(node) or (isinstance(node, ast.Import | ast.ImportFrom) and is_import(node))


def seem_present(data: bytes) -> bool:
    """Judge by the text alone, for a file that does not parse, such as one in the middle of a merge."""
    return bool(_IN_TEXT.search(data))


def has_calls(tree: ast.Module) -> bool:
    if any(map(is_import, tree.body)):
        return True
    nodes = [node for node in walk(tree) if is_inserted(node) or is_wrapper(node)]
    # Without our import, `_detrain.loop(...)` is ours only if the name is nobody else's.
    return any(map(is_import, nodes)) or (bool(nodes) and users_own_alias(tree) is None)


def users_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield every node but ours, parents first, in an order that our calls do not change."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call) and is_wrapper(node):
            pending.append(node.args[0])
        elif not (isinstance(node, ast.stmt) and is_inserted(node)):
            yield node
            pending += reversed(children(node))


def users_own_alias(tree: ast.Module) -> int | None:
    """Return the first line on which the user's code binds or uses our name."""
    for node in users_nodes(tree):
        if isinstance(node, ast.alias):
            names = [node.asname or node.name.partition(".")[0]]
        elif isinstance(node, ast.keyword):
            continue
        else:
            names = [getattr(node, field, "") for field in ("id", "arg", "name", "rest")]
        if ALIAS in names:
            return int(getattr(node, "lineno", 1))
    return None


def unwrap_tree(tree: ast.Module) -> ast.Module:
    """Drop our calls in place, keeping every line number."""
    for node in users_nodes(tree):
        for field, value in ast.iter_fields(node):
            if isinstance(value, list) and value:
                kept = [unwrapped(item) for item in value if not is_inserted(item)]
                setattr(node, field, kept if kept or node is tree else [ast.copy_location(ast.Pass(), value[0])])
            elif isinstance(value, ast.Call):
                setattr(node, field, unwrapped(value))
    return tree
