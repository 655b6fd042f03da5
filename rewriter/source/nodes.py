"""Walking syntax trees without recursion, and faster than `ast.walk`."""

import ast
import functools

# Fields that never hold a node worth a visit.
_LEAF_FIELDS = frozenset(("arg", "attr", "ctx", "id", "kind", "op", "ops", "type_comment"))


@functools.cache
def _fields(kind: type[ast.AST]) -> tuple[str, ...]:
    return () if kind is ast.Constant else tuple(field for field in kind._fields if field not in _LEAF_FIELDS)


def children(node: ast.AST) -> list[ast.AST]:
    """Return a node's children in order, without contexts and operators."""
    found: list[ast.AST] = []
    for field in _fields(node.__class__):
        value = getattr(node, field, None)
        if value.__class__ is list:
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST):
            found.append(value)
    return found


def walk(tree: ast.AST) -> list[ast.AST]:
    found = [tree]
    for node in found:
        found += children(node)
    return found


def is_deeper(tree: ast.AST, limit: int) -> bool:
    level = [tree]
    for _ in range(limit):
        level = [child for node in level for child in children(node)]
        if not level:
            return False
    return True


def same_tree(first: ast.AST, second: ast.AST) -> bool:
    """Compare all but positions."""
    pending: list[tuple[ast.AST, ast.AST]] = [(first, second)]
    for one, other in pending:
        if one.__class__ is not other.__class__:
            return False
        for field in one._fields:
            left, right = getattr(one, field, None), getattr(other, field, None)
            if left is right:
                continue
            is_list = isinstance(left, list) and isinstance(right, list)
            lefts, rights = (left, right) if is_list else ((left,), (right,))
            if len(lefts) != len(rights):
                return False
            for item, twin in zip(lefts, rights, strict=True):
                if isinstance(item, ast.AST):
                    pending.append((item, twin))
                elif item != twin or item.__class__ is not twin.__class__:
                    return False
    return True
