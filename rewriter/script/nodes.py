"""Walking syntax trees without recursion, and faster than `ast.walk`."""

import ast

# Fields that never hold a node worth a visit.
_LEAF_FIELDS = frozenset(("arg", "attr", "ctx", "id", "kind", "op", "ops", "type_comment"))
_FIELDS: dict[type, tuple[str, ...]] = {ast.Constant: ()}


def children(node: ast.AST) -> list[ast.AST]:
    """Return a node's children in order, without contexts and operators."""
    found: list[ast.AST] = []
    if node.__class__ not in _FIELDS:
        _FIELDS[node.__class__] = tuple(field for field in node._fields if field not in _LEAF_FIELDS)
    for field in _FIELDS[node.__class__]:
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
            if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
                pairs = list(zip(left, right, strict=True))
            else:
                pairs = [(left, right)]
            for item, twin in pairs:
                if isinstance(item, ast.AST) and isinstance(twin, ast.AST):
                    pending.append((item, twin))
                elif item.__class__ is not twin.__class__ or item != twin:
                    return False
    return True
