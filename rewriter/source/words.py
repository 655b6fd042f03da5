"""What the names in an expression say. Without types, they are much of the evidence."""

import ast
import functools
import re

from rewriter import debug

_LONGEST_QUOTE = 60


def vocabulary(text: str) -> frozenset[str]:
    return frozenset(text.split())


@functools.cache
def split(name: str) -> frozenset[str]:
    """`optimizerD_2` gives optimizer and d."""
    return frozenset(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_a-zA-Z]+", name))


def last_name(node: ast.AST) -> str:
    """The name that says most about a value: `opt` for `self.opt`, `cfg["opt"]`, `opt[0]` and `opt()`."""
    while True:
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return name
            case ast.Subscript(slice=ast.Constant(value=str(name))):
                return name
            case ast.Subscript(value=node) | ast.Call(func=node) | ast.Starred(value=node):
                continue
        return ""


def chain(node: ast.AST) -> list[str]:
    """The names along `self.layers[i].w`, from the left."""
    names = []
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Attribute):
            names.append(node.attr)
        elif isinstance(node, ast.Subscript) and isinstance(key := getattr(node.slice, "value", None), str):
            names.append(key)
        node = node.func if isinstance(node, ast.Call) else node.value
    return [*([node.id] if isinstance(node, ast.Name) else []), *reversed(names)]


def words_of(node: ast.AST) -> frozenset[str]:
    """The words of every name along the chain."""
    return frozenset().union(*map(split, chain(node)))


def names_in(node: ast.AST) -> list[str]:
    """Every variable, attribute and string key anywhere in an expression."""
    kinds = ast.Name | ast.Attribute | ast.Subscript
    return [last_name(part) for part in ast.walk(node) if isinstance(part, kinds)]


def quote(node: ast.AST) -> str:
    try:
        text = " ".join(ast.unparse(node).split())
    except (RecursionError, ValueError):
        debug.swallowed()
        text = "..."
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."
