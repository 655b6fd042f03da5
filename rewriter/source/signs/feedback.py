"""Updates written as arithmetic, known by the flow of data: what is added depends on what it is added to."""

import ast
import itertools
from typing import NamedTuple

from rewriter.script.nodes import walk
from rewriter.source import flow
from rewriter.source.flow import Flow, Use, indexes_of, lines_of, place_of, unalias, variables_in
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.words import chain, last_name, vocabulary

_ADDS = vocabulary(
    "add_ addcmul_ addmm_ addr_ assign_add assign_sub index_add_ scatter_add scatter_add_ scatter_sub sub_"
)


class Change(NamedTuple):
    """Something is added to `target`."""

    target: ast.expr
    terms: list[ast.expr]
    is_stored: bool = True
    """Otherwise the sum is returned, or is an item of a comprehension."""


@rule("table-update", is_fallback=True)
def table_update(context: Context) -> Sign | None:
    """Q-learning and its kin: one entry of a table moves toward a value that is made from other entries."""
    change = _change(context)
    if not change or not change.is_stored or not _may_learn(change, context):
        return None
    indexes = indexes_of(change.target)
    own = variables_in(indexes)
    if any(isinstance(index, ast.Slice) for index in indexes) or not _is_scaled(change, context):
        return None
    trail = _flow(change.target, context)
    trail.of(*change.terms)
    if not own:  # With eligibility traces the whole table moves, by the difference of two entries.
        entries = {frozenset(variables_in(indexes_of(read))) for read in trail.reads}
        is_traced = len(entries) > 1 and all(entries) and not isinstance(context.event.node, ast.Call)
        return Sign(change.target, is_weak=True) if is_traced else None
    if any(variables_in(indexes_of(read)) - own for read in trail.reads):
        return Sign(part_changed(change.target, change.terms, context))
    # A bandit's estimates choose the entry that is updated, whereas a table of running means has no say.
    if trail.reads and Use.READ in _flow(change.target, context).of(*indexes):
        return Sign(part_changed(change.target, change.terms, context), is_weak=True)
    return None


@rule("feedback-update", is_fallback=True)
def feedback_update(context: Context) -> Sign | None:
    """A gradient step. A simulation can look the same, so it counts only where nothing else trains, unless the rows
    that it changes are picked by the data."""
    change = _change(context)
    if not change or (change.is_stored and not _may_learn(change, context)):
        return None
    if not change.is_stored and not _is_scaled(change, context):
        return None
    trail = _flow(change.target, context)
    use = trail.of(*change.terms)
    if Use.DERIVATIVE in use or _is_mapped_over_derivatives(context):
        is_attack = any(last_name(part) == "sign" for term in change.terms for part in walk(term))
        is_step = _is_scaled(change, context) and not is_attack and "grad" not in chain(change.target)
        return Sign(change.target, is_weak=True) if is_step and _descends(change, context) else None
    if not change.is_stored and not _is_stored_by_a_caller(change.target, context):
        return None
    # A perceptron's weights decide whether they are changed, and not by how much.
    if Use.SCALED not in use and not (Use.COMPARED in trail.of(*_tests(context)) and _is_scaled(change, context)):
        return None
    changed = part_changed(change.target, change.terms, context)
    return Sign(changed, is_weak=changed is not None)


def part_changed(target: ast.expr, terms: list[ast.expr], context: Context) -> ast.expr | None:
    """Return the target, or None if the loop's data picks its rows: such a loop does not go over a model's parts."""
    loop, used = context.event.loop, variables_in(indexes_of(target))
    if not loop or not used:
        return target
    if isinstance(loop.node, ast.For) and used & variables_in([loop.node.target]):
        source = variables_in([loop.node.iter])
        if "range" in source or (not source - {"enumerate", "list", "reversed", "sorted", *place_of(target)[:1]}):
            return target
    trail = Flow(place_of(target), context.scope, context.values, lines_of(loop))
    return None if Use.READ in trail.of(*terms) else target


def _change(context: Context) -> Change | None:
    node, statement = context.event.node, context.event.statement
    match node:
        case ast.AugAssign(target, _, value):
            return Change(target, [value])
        case ast.Call(ast.Attribute(ast.Attribute(_, "add" | "subtract"), "at"), [target, _, value]):
            return Change(target, [value])
        case ast.Call(ast.Attribute(ast.Subscript(ast.Attribute(_, "at")) as target, "add"), [value]):
            return Change(target, [value])
        case ast.Call(ast.Attribute(target, method), arguments) if method in _ADDS and isinstance(statement, ast.Expr):
            return Change(target, arguments) if arguments else None
        case ast.BinOp(left, _, right):
            return _change_by_sum(node, left, right, context)
    return None


def _change_by_sum(node: ast.expr, left: ast.expr, right: ast.expr, context: Context) -> Change | None:
    """`a = a + b`, `a = (1 - k) * a + k * b`, and the same with `a` read or stored through another name."""
    scope, lines = context.scope, lines_of(context.event.loop)
    factors = [left.left, left.right] if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult) else [left]
    targets = _targets(node, context.event.statement)
    for target, factor in itertools.product(targets, factors):
        for old in (factor, unalias(factor, scope, lines)):
            if (place := place_of(old)) and place == place_of(target):
                return Change(target, [right])
            if isinstance(old, ast.Subscript) and place and _is_put_into(target, place, context):
                return Change(old, [right])
            is_looked_up = isinstance(old, ast.Call) and isinstance(target, ast.Subscript) and place_of(target)
            if is_looked_up and _flow(target, context).of(old) == Use.READ:  # As by `table.get(key, 0)`.
                return Change(target, [right])
    is_result = not targets and factors == [left] and isinstance(left, ast.Name)
    return Change(left, [right], is_stored=False) if is_result else None


def _targets(value: ast.expr, statement: ast.stmt | None) -> list[ast.expr]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(items)):
            return [target for target, item in zip(targets, items, strict=False) if item is value]
        case ast.Assign(targets, item) if item is value:
            return targets
        case ast.Expr(ast.Call(ast.Attribute(target, "assign" | "copy_"), [item])) if item is value:
            return [target]
    return []


def _is_put_into(variable: ast.expr, place: flow.Place, context: Context) -> bool:
    scope = context.scope
    stores = scope.owner.attributes.get(place[-1], []) if scope.owner else []
    stores = [*stores, *(one for home in (scope, scope.module) for one in flow.bindings(place[0], home, None))]
    return isinstance(variable, ast.Name) and any(
        one.is_item and isinstance(one.value, ast.Name) and one.value.id == variable.id for one in stores
    )


def _may_learn(change: Change, context: Context) -> bool:
    return (
        not all(isinstance(term, ast.Constant) for term in change.terms)
        and context.scope.name not in flow.MODEL_METHODS
        and flow.outlives_a_step(change.target, context.scope, context.values)
    )


def _is_stored_by_a_caller(target: ast.expr, context: Context) -> bool:
    """As in `w = step(w, batch)`."""
    scope = context.scope
    if not isinstance(context.event.statement, ast.Return) or scope.name in flow.MODEL_METHODS:
        return False
    for passed in context.values.arguments.get((scope, last_name(target)), ()):
        if isinstance(passed, tuple) and isinstance(passed[0], ast.Name):
            is_stored = any(passed[0] in walk(one.value) for one in flow.bindings(passed[0].id, passed[1], None))
            if is_stored and flow.outlives_a_step(*passed, context.values):
                return True
    return False


def _flow(target: ast.expr, context: Context) -> Flow:
    scope, place = context.scope, place_of(target)
    # In `for w, d in zip(ws, ds)` it is `ws` that the step was worked out from.
    for given in flow.bindings(place[0], scope, lines_of(context.event.loop)):
        if not given.is_item and (source := place_of(given.value)):
            place = source
    return Flow(place, scope, context.values, _lines_that_carry(place, context))


def _lines_that_carry(place: flow.Place, context: Context) -> range | None:
    """A sum that an outer loop starts anew cannot feed back through that loop. A parameter can through its callers'."""
    scope, loop = context.scope, context.event.loop
    while loop and loop.parent:
        if any(not one.iterated for one in flow.fresh_values(place[0], scope, lines_of(loop.parent))):
            return lines_of(loop)
        loop = loop.parent
    return None if place[0] in scope.parameters else lines_of(loop)


def _is_scaled(change: Change, context: Context) -> bool:
    term = unalias(change.terms[-1], context.scope, lines_of(context.event.loop))
    term = unalias(term, context.scope, None)
    return isinstance(term, ast.BinOp) and isinstance(term.op, ast.Mult | ast.Div)


def _descends(change: Change, context: Context) -> bool:
    """Gradients that are added up, as over micro-batches, are not yet a step."""
    is_minus = isinstance(getattr(context.event.node, "op", None), ast.Sub) or "sub" in last_name(context.event.node)
    return is_minus or any(isinstance(part, ast.UnaryOp) for term in change.terms for part in walk(term))


def _tests(context: Context) -> list[ast.expr]:
    """The conditions of the `if` statements around the event, inside its loop."""
    loop, line = context.event.loop, context.event.node.lineno
    first = loop.node.lineno if loop else 0
    return [node.test for node in context.scope.branches if first <= node.lineno <= line <= (node.end_lineno or 0)]


def _is_mapped_over_derivatives(context: Context) -> bool:
    """As in `jax.tree.map(lambda a, b: a - 0.1 * b, values, derivatives)`."""
    function, outer = context.scope.node, context.scope.parent
    if not isinstance(function, ast.Lambda) or not outer:
        return False
    calls = (event.node for event in outer.events if isinstance(event.node, ast.Call))
    mapped = [one for call in calls if call.args[:1] == [function] for one in call.args[2:]]
    return Use.DERIVATIVE in Flow((), outer, context.values).of(*mapped)
