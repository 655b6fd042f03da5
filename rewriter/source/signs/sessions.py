"""TensorFlow 1, where an update is a node of the graph that a session runs."""

import ast
import re
from collections.abc import Iterator

from rewriter.source.scopes import Assigned, Scope
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.words import last_name, names_in, split, vocabulary, words_of

OBSTACLE = "its variables live in a TensorFlow 1 session, which a checkpoint cannot reach"

_MAKES_UPDATE = re.compile(
    r"\.(minimize|apply_gradients|assign_sub|create_train_op|optimize_loss)\(\)$|Variable\(\)\.assign(_add)?\(\)$"
)
_UPDATE_NAME = re.compile(
    r"(.*_)?(train(ing)?(_?(ops?|step)(_.*|\d)?)?|a?trainer|optim|optimi[sz]e.*|opt|opt_op|solver|minimi[sz]e.*"
    r"|apply_grad.*|update(_ops?|_step|_batch|_model)?|updates)|(train|opt|optim)_[a-z]|[acdg]train_op",
    re.IGNORECASE,
)
_NOT_AN_UPDATE = vocabulary("acc accuracy data init initializer is iterator loss metric metrics summary x y")
_SESSION = re.compile(r"^tensorflow\..*Session\(\)|managed_session")


def builds_graph(context: Context) -> bool:
    """Whether `minimize` or `apply_gradients` here only adds a node, to be run later."""
    call = context.event.node
    if not isinstance(call, ast.Call) or isinstance(context.event.statement, ast.Expr):
        return False
    return any(re.match(r"tensorflow\.(compat\.v1\.)?train\.", origin) for origin in context.origins(call.func))


@rule("session-run")
def session_run(context: Context) -> Sign | None:
    call = context.event.node
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute) or call.func.attr != "run":
        return None
    if context.is_own or not context.imports("tensorflow"):
        return None
    receiver = call.func.value
    if words_of(receiver) & {"sess", "session"} or any(map(_SESSION.search, context.origins(receiver))):
        fetches = call.args[:1] or [keyword.value for keyword in call.keywords if keyword.arg == "fetches"]
    elif (
        any(keyword.arg in ("feed_dict", "session") for keyword in call.keywords)
        or not call.args
        or isinstance(call.args[0], ast.Dict)
    ):
        fetches = [receiver]  # train_op.run(feed_dict)
    else:
        return None
    for fetch in fetches:
        named = [name for part in _expand(fetch, context.scope) for name in _last_names(part)]
        by_name = any(_UPDATE_NAME.fullmatch(name) and not split(name) & _NOT_AN_UPDATE for name in named)
        if by_name and fetch is receiver and not split(last_name(fetch)) & {"op", "step", "optimizer"}:
            by_name = False
        if by_name or any(map(_MAKES_UPDATE.search, context.origins(fetch))):
            return Sign(obstacle=OBSTACLE, hides_state=True)
    return None


def _expand(fetch: ast.expr, scope: Scope) -> Iterator[ast.expr]:
    """Yield the fetches, and the lists or dicts that their variables were given."""
    yield fetch
    for name in names_in(fetch):
        for given in scope.names.get(name, ()):
            if isinstance(given, Assigned) and not isinstance(given.value, ast.Call):
                yield given.value


def _last_names(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items):
            for item in items:
                yield from _last_names(item)
        case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
            yield from (*names_in(left), *names_in(right))
        case _:
            yield last_name(node)
