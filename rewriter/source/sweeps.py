"""Telling a loop that is one update, spread over parameters, layers or optimizers, from a loop of updates."""

import ast

from rewriter.source.scopes import Assigned, Loop
from rewriter.source.words import last_name, names_in, split, vocabulary

_PARTS = vocabulary(
    "biases children grads gradients groups layer layers modules optimisers optimizers optims opts parameters params "
    "variables vars weights"
)
_PROGRESS = vocabulary(
    "batch batches data dataloader dataset episode episodes epoch epochs iter iteration iterations iters loader "
    "samples step steps"
)
_EXAMPLES = vocabulary("corpus examples pairs ratings sentences train training")


def names_parts(loop: Loop) -> bool:
    """Whether the loop says that it goes over the parts of a model."""
    if not isinstance(loop.node, ast.For):
        return False
    words = _heads(loop.node.iter)
    return bool(words & _PARTS) and not (words | _heads(loop.node.target)) & _PROGRESS


def picks_part(loop: Loop, changed: ast.expr | None) -> bool:
    """Whether each turn changes something else: `self.W[i] -= ...`, or `opt.step()` for each `opt`."""
    if not isinstance(loop.node, ast.For):
        return False
    if changed is None or (_heads(loop.node.iter) | _heads(loop.node.target)) & (_PROGRESS | _EXAMPLES):
        return False
    used, lines = _variables(changed), range(loop.node.lineno, (loop.node.end_lineno or 0) + 1)
    for name in list(used):  # layer = self.layers[i]
        for given in loop.scope.names.get(name, ()):
            value = given.value if isinstance(given, Assigned) else None
            if isinstance(value, ast.Subscript | ast.Attribute) and value.lineno in lines:
                used |= _variables(value)
    return not used.isdisjoint(names_in(loop.node.target))


def _variables(node: ast.expr) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _heads(node: ast.expr) -> frozenset[str]:
    """The words that name what is iterated: `epochs`, and not `params`, in `range(params.epochs)`."""
    words: set[str] = set()
    pending = [node]
    for part in pending:
        match part:
            case ast.Call(ast.Attribute(holder, "items" | "keys" | "values")):
                pending.append(holder)
            case ast.Call(func, arguments):
                pending += [func, *arguments]
            case ast.Name() | ast.Attribute() | ast.Subscript():
                words |= split(last_name(part))
            case _:
                pending += [child for child in ast.iter_child_nodes(part) if isinstance(child, ast.expr)]
    return frozenset(words)
