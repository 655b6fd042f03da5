"""Updates written as arithmetic. Each needs two things of three: weights, a rate, and a gradient."""

import ast
import bisect
import re

from rewriter.source.scopes import Assigned, Loop, Scope
from rewriter.source.signs.feedback import part_changed
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.words import chain, last_name, names_in, split, vocabulary

_RATE = re.compile(r"(?i:(.*_)?(lr|l_?rate|learn(ing)?_?rate)(_.*|\d)?)")
_MAYBE_RATE = vocabulary("alpha epsilon eta gamma mu rate step stepsize α η")  # noqa: RUF001
_WEIGHT = re.compile(
    r"w[a-z]?|w[hxy][hxy]|b|weights?|bias(es)?|thetas?|θ|param(eter)?s?|coefs?|coeffs?|intercept|betas?|syn|synapse|kernels?|filters?|q|centroids?|centers?"
)
_GRADIENT = re.compile(
    r"g|gs|.*grad(ient)?s?|grad.*|d[wb][a-z]{0,2}|g[wb]|dtheta|dparam|nabla|n[wb]|deriv.*|deltas?|velocit(y|ies)|vel|momentum|updates?|adjustments?|slopes?|∇"
)
_ERROR = vocabulary("err error errors label labels residual residuals target targets td y yi")
_NOT_WEIGHTS = re.compile(
    r".*loss(es)?|costs?|total|sum|count|n|num|errors?|err|acc|score|rewards?|returns?|time|norm|penalty|reg|idx|index|steps?|decay|noise|cache|pred.*"
)
_ADDS = vocabulary("add_ addcdiv_ addcmul_ assign_add assign_sub lerp_ scatter_sub sub_")


@rule("update-by-hand")
def update_by_hand(context: Context) -> Sign | None:
    node, statement = context.event.node, context.event.statement
    weights: ast.expr
    if isinstance(node, ast.AugAssign):
        weights, change, in_place = node.target, node.value, True
    elif isinstance(node, ast.BinOp):
        weights, change = node.left, node.right
        while isinstance(weights, ast.BinOp):  # w - a - b, and w * decay - a
            sides = [weights.left, weights.right] if isinstance(weights.op, ast.Mult) else [weights.left]
            weights = max(sides, key=lambda side: (_is_weights(side), not isinstance(side, ast.Constant)))
        in_place = _stored_back(weights, statement)
    else:
        return None
    descends = isinstance(node.op, ast.Sub)
    if _is_update(weights, [change], context, in_place=in_place, descends=descends):
        return Sign(part_changed(weights, [change], context))
    if in_place and _over_parameters(weights, context.event.loop, descends):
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
            is_update = _is_update(weights, change, context, in_place=True, descends="sub" in method)
            if is_update or _over_parameters(weights, context.event.loop, "sub" in method):
                return Sign(weights)
    return None


class _Terms:
    """What some expressions are made of."""

    def __init__(self, parts: list[ast.expr]) -> None:
        nodes = [node for part in parts for node in ast.walk(part)]
        operators = {type(node) for node in nodes}
        self.names = {name for part in parts for name in names_in(part)} - {"self", "args", "np"}
        self.words = frozenset[str]().union(*map(split, self.names))
        self.is_algebra = ast.MatMult in operators or bool(self.words & {"dot", "einsum", "matmul", "outer"})
        self.scales = ast.Mult in operators or self.is_algebra or bool(self.words & {"mul", "multiply"})
        self.divides = ast.Div in operators
        self.has_fraction = any(isinstance(node, ast.Constant) and isinstance(node.value, float) for node in nodes)
        self.has_named_rate = any(map(_RATE.fullmatch, self.names)) and len(self.names) > 1
        self.has_gradient = any(map(_is_gradient, self.names))


def _is_update(weights: ast.expr, change: list[ast.expr], context: Context, *, in_place: bool, descends: bool) -> bool:
    is_plain = isinstance(change[0], ast.Name | ast.Attribute | ast.Subscript)
    if not _meaningful(weights) or isinstance(change[0], ast.Constant) or (is_plain and not in_place):
        return False
    terms, is_weights = _Terms(change), _is_weights(weights)
    scales = terms.scales or len(change) > 1
    if scales and terms.has_named_rate and terms.has_gradient and descends:
        return True  # whatever it is taken from: weights, or their momentum
    if not _could_be_weights(weights) or ("sign" in terms.words and not is_weights):
        return False  # a step by the gradient's sign is an attack on the input
    if scales and terms.has_named_rate:
        return in_place or is_weights or terms.has_gradient
    if context.scope.name in ("forward", "call") or ("score" in terms.words and not is_weights):
        return False  # residual connections and the steps of a diffusion sampler look much the same
    has_rate = scales and (terms.has_fraction or bool(terms.words & _MAYBE_RATE))
    if not in_place:
        is_step = is_weights and descends and bool(terms.words & {"alpha", "eta", "rate", "step"})
        return has_rate and (is_step or (terms.has_gradient and (is_weights or descends))) and _is_numerical(context)
    if not (is_weights or has_rate or descends):
        return False
    deep = _Terms(_with_definitions(change, context.scope))
    if not (deep.scales or deep.divides or descends or terms.has_gradient):
        return False  # a plain sum, as when a model's branches are fused
    if deep.has_gradient and (is_weights or (has_rate and (terms.has_gradient or descends))):
        return terms.has_gradient or _is_numerical(context)
    if deep.has_named_rate and (is_weights or deep.has_gradient):
        return True
    has_error = bool(deep.words & _ERROR)
    if not is_weights:
        return has_rate and descends and deep.is_algebra and _is_numerical(context)
    if scales and (terms.words & _MAYBE_RATE or terms.words & _ERROR - {"y"}):
        return True
    moves_toward = last_name(weights) in terms.names and len(last_name(weights)) > 2
    hints = (deep.is_algebra, scales and has_error, has_rate and descends, moves_toward)
    return any(hints) and (scales or terms.divides or descends) and _is_numerical(context)


def _is_numerical(context: Context) -> bool:
    return context.imports("autograd", "cupy", "jax", "mlx", "numpy", "tensorflow", "torch")


def _is_gradient(name: str) -> bool:
    return any(map(_GRADIENT.fullmatch, split(name))) or bool(re.match(r"d[A-Z]|d_(?!model|ff|[kv]$|head)", name))


def _meaningful(node: ast.expr) -> list[str]:
    return [name for name in chain(node) if name not in ("self", "data", "T", "value")]


def _could_be_weights(node: ast.expr) -> bool:
    names = _meaningful(node)
    if not names or isinstance(node, ast.Call) or _RATE.fullmatch(names[-1]) or "grad" in names:
        return False
    words = split(names[-1])
    is_other = any(map(_NOT_WEIGHTS.fullmatch, words)) or words & {"rate", "eps", "epsilon"}
    return not (is_other or _is_gradient(names[-1]))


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


def _with_definitions(parts: list[ast.expr], scope: Scope) -> list[ast.expr]:
    """Add what the variables were last made of, a few levels back: `step = lr * grad`, and then `w -= step`."""
    found, level, seen = list(parts), parts, set()
    for _ in range(3):
        names = [node for part in level for node in ast.walk(part) if isinstance(node, ast.Name)]
        level = []
        for name in names:
            if name.id not in seen:
                seen.add(name.id)
                # Bindings are in source order, so the search is short even in a very long script.
                given = scope.names.get(name.id, [])
                end = bisect.bisect_right(given, parts[0].lineno, key=_line_of)
                level += [one.value for one in given[end - 1 : end] if isinstance(one, Assigned) and not one.iterated]
        found += level
    return found


def _line_of(given: object) -> int:
    return getattr(given.value, "lineno", 0) if isinstance(given, Assigned) else 0


def _over_parameters(weights: ast.expr, loop: Loop | None, descends: bool) -> bool:
    """Whatever is added to each of a model's parameters in turn is an update: noise, or a moving average.

    So is a subtraction from each of anything that is paired with gradients.
    """
    if not loop or not isinstance(loop.node, ast.For) or not _could_be_weights(weights):
        return False
    calls = {last_name(node) for node in ast.walk(loop.node.iter) if isinstance(node, ast.Call)}
    names = set(names_in(loop.node.iter))
    is_model = calls & {"parameters", "named_parameters"} or names & {"trainable_variables", "trainable_weights"}
    is_paired = descends and "zip" in calls and any("grad" in name.lower() for name in names)
    return bool(is_model or is_paired) and chain(weights)[0] in names_in(loop.node.target)
