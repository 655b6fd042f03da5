"""Updates written as arithmetic. Each needs two things of three: weights, a rate, and a gradient."""

import ast
import re

from rewriter.source.scopes import Assigned, Loop, Scope
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.words import chain, last_name, names_in, split

_RATE = re.compile(r"(?i:(.*_)?(lr|l_?rate|learn(ing)?_?rate)(_.*|\d)?)")
_MAYBE_RATE = frozenset("alpha epsilon eta gamma mu rate step stepsize α η".split())  # noqa: RUF001
_WEIGHT = re.compile(
    r"w[a-z]?|w[hxy][hxy]|b|weights?|bias(es)?|thetas?|θ|param(eter)?s?|coefs?|coeffs?|intercept|betas?|syn|synapse|kernels?|filters?|q|centroids?|centers?"
)
_GRADIENT = re.compile(
    r"g|gs|.*grad(ient)?s?|grad.*|d[wb][a-z]{0,2}|g[wb]|dtheta|dparam|nabla|n[wb]|deriv.*|deltas?|velocit(y|ies)|vel|momentum|updates?|adjustments?|slopes?|∇"
)
_ERROR = frozenset("err error errors label labels residual residuals target targets td y yi".split())
_NOT_WEIGHTS = re.compile(
    r".*loss(es)?|costs?|total|sum|count|n|num|errors?|err|acc|score|rewards?|returns?|time|norm|penalty|reg|idx|index|steps?|decay|noise|cache"
)
_ADDS = frozenset("add_ addcdiv_ addcmul_ assign_add assign_sub lerp_ scatter_sub sub_".split())


@rule("update-by-hand")
def update_by_hand(context: Context) -> Sign | None:
    node, statement = context.event.node, context.event.statement
    if isinstance(node, ast.AugAssign):
        weights, change, in_place = node.target, node.value, True
    elif isinstance(node, ast.BinOp):
        weights, change = node.left, node.right
        while isinstance(weights, ast.BinOp):  # w - a - b, and w * decay - a
            sides = [weights.left, weights.right] if isinstance(weights.op, ast.Mult) else [weights.left]
            weights = next((side for side in sides if _is_weights(side)), sides[0])
        in_place = _stored_back(weights, statement)
    else:
        return None
    if _is_update(weights, [change], in_place, context) or (in_place and _over_parameters(weights, context.event.loop)):
        return Sign(weights)
    return None


@rule("update-in-place")
def update_in_place(context: Context) -> Sign | None:
    match context.event.node:
        case ast.Call(ast.Attribute(weights, method), arguments, keywords) if method in _ADDS and arguments:
            change = [*arguments, *(keyword.value for keyword in keywords)]
            if chain(weights) in (["tf"], ["K"]) or not isinstance(context.event.statement, ast.Expr):
                return None  # a node of a graph, or part of a larger expression
            while isinstance(weights, ast.Call) and isinstance(weights.func, ast.Attribute):
                weights = weights.func.value
            if _is_update(weights, change, True, context) or _over_parameters(weights, context.event.loop):
                return Sign(weights)
    return None


def _is_update(weights: ast.expr, change: list[ast.expr], in_place: bool, context: Context) -> bool:
    if not _could_be_weights(weights) or all(isinstance(part, ast.Constant) for part in change):
        return False
    is_weights = _is_weights(weights)
    if not (in_place or isinstance(change[0], ast.BinOp | ast.Call) or is_weights):
        return False
    parts = change + (_definitions(change, context.scope) if in_place and is_weights else [])
    names = [name for part in parts for name in names_in(part)]
    words = frozenset().union(*map(split, names))
    if "sign" in words and not is_weights:
        return False  # an adversarial step, on the input
    nodes = [node for part in parts for node in ast.walk(part)]
    products = [node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.MatMult)]
    scales = bool(products) or len(change) > 1 or bool(words & {"dot", "mul", "multiply", "outer", "matmul"})
    has_gradient = any(map(_GRADIENT.fullmatch, words)) or any(
        re.fullmatch(r"d_?[A-Z]\w*|d_\w+", name) for name in names
    )
    if scales and any(map(_RATE.fullmatch, names)) and len({*names} - {"self", "args"}) > 1:
        return in_place or is_weights or has_gradient
    is_fraction = any(isinstance(node, ast.Constant) and isinstance(node.value, float) for node in nodes)
    has_rate = scales and (is_fraction or bool(words & _MAYBE_RATE))
    if not in_place:
        return is_weights and has_gradient and has_rate
    if is_weights:
        is_algebra = any(isinstance(node.op, ast.MatMult) for node in products) or bool(words & {"dot", "outer"})
        return has_gradient or is_algebra or (scales and bool(words & (_ERROR | _MAYBE_RATE)))
    return has_gradient and has_rate


def _meaningful(node: ast.expr) -> list[str]:
    return [name for name in chain(node) if name not in ("self", "data", "T", "value")]


def _could_be_weights(node: ast.expr) -> bool:
    names = _meaningful(node)
    if not names or isinstance(node, ast.Call) or _RATE.fullmatch(names[-1]) or "grad" in names:
        return False
    words = split(names[-1])
    is_gradient = any(_GRADIENT.fullmatch(word) for word in words) or re.match(r"d_?[A-Z]|d_", names[-1])
    return not is_gradient and not any(map(_NOT_WEIGHTS.fullmatch, words)) and not words & {"rate", "eps", "epsilon"}


def _is_weights(node: ast.expr) -> bool:
    names = _meaningful(node)[-2 if isinstance(node, ast.Subscript) else -1 :]
    return any(_WEIGHT.fullmatch(word) for name in names for word in split(name)) or (
        isinstance(node, ast.Attribute) and node.attr == "data" and chain(node)[:1] != ["self"]
    )


def _stored_back(weights: ast.expr, statement: ast.stmt | None) -> bool:
    match statement:
        case ast.Assign(targets):
            stored = [item for target in targets for item in getattr(target, "elts", [target])]
        case ast.Expr(ast.Call(ast.Attribute(target, "assign" | "copy_" | "set_value"))):
            stored = [target]
        case _:
            return False
    return any(_meaningful(target) == _meaningful(weights) for target in stored)


def _definitions(parts: list[ast.expr], scope: Scope) -> list[ast.expr]:
    """What the variables of a change were last made of: `step = lr * grad`, then `w -= step`."""
    names = {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}
    line = parts[0].lineno
    found = []
    for name in sorted(names):
        given = [one.value for one in scope.names.get(name, ()) if isinstance(one, Assigned) and not one.iterated]
        found += [value for value in given if isinstance(value, ast.BinOp) and value.lineno <= line][-1:]
    return found


def _over_parameters(weights: ast.expr, loop: Loop | None) -> bool:
    """Whatever is added to each of a model's parameters in turn is an update: noise, or a moving average."""
    if not loop or not isinstance(loop.node, ast.For) or not _could_be_weights(weights):
        return False
    calls = [last_name(node) for node in ast.walk(loop.node.iter) if isinstance(node, ast.Call)]
    return bool({"parameters", "named_parameters"} & {*calls}) and chain(weights)[0] in names_in(loop.node.target)
