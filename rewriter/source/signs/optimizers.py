"""Updates made through an optimizer object."""

import ast
import re

from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.values import Instance
from rewriter.source.words import chain, last_name, split, vocabulary, words_of

_OPTIMIZER = re.compile(r"opts?|[a-z]opt|opt[dg]|.*optim(s|i[sz]er.*|[dg])?|adamw?|sgd|l?bfgs|rmsprop|svi|tx")
_SOMETHING_ELSE = re.compile(r".*sched.*|envs?|.*environment|prof(iler)?|p?bar|progress|warmup|timer|ema|lr|rate")
_FROM_LIBRARY = re.compile(r"[oO]ptim|^optax\.|gluon\.Trainer|deepspeed\.initialize|\.SVI\(")
_NOT_FROM_LIBRARY = re.compile(r"[sS]cheduler|[sS]chedules?\b|_schedule|LR\b|swa_utils|^argparse|^gym|profil")
_OPTIONS = vocabulary("args cfg config kwargs params state")
_METHODS = vocabulary("first_step optimize second_step step step_and_update_lr update update_params")


def is_optimizer(node: ast.expr, context: Context) -> bool:
    origins = context.origins(node)
    if any(_FROM_LIBRARY.search(origin) and not _NOT_FROM_LIBRARY.search(origin) for origin in origins):
        return True
    if origins and all(map(_NOT_FROM_LIBRARY.search, origins)):
        return False
    said = split(last_name(node)) | (words_of(node) if isinstance(node, ast.Subscript) else frozenset())
    return any(map(_OPTIMIZER.fullmatch, said)) and not any(map(_SOMETHING_ELSE.fullmatch, said))


@rule("optimizer-step")
def optimizer_step(context: Context) -> Sign | None:
    match context.event.node:
        case ast.Call(ast.Attribute(receiver, method), arguments) if method in _METHODS:
            if not is_optimizer(receiver, context):
                return None
            if method == "update" and _may_be_a_dict(receiver, arguments, context):
                return None
            if method == "optimize" and context.is_own:
                return None  # it may hold the whole loop
            return Sign(receiver)
        case ast.Call(func, [optimizer, *_]) if last_name(func) == "optimizer_step" and not context.is_own:
            return Sign(optimizer)
    return None


def _may_be_a_dict(receiver: ast.expr, arguments: list[ast.expr], context: Context) -> bool:
    """`opt` is as often a dict of options, and a dict of state may hold an optimizer."""
    if len(arguments) > 1 or any(origin.startswith(("chainer", "flax")) for origin in context.origins(receiver)):
        return False
    said = split(last_name(receiver))
    return bool(said & _OPTIONS) or not any(word.startswith("optimi") for word in said)


@rule("scaler-step")
def scaler_step(context: Context) -> Sign | None:
    match context.event.node:
        case ast.Call(ast.Attribute(scaler, "step"), [optimizer, *_]):
            if "scaler" in words_of(scaler) or any("GradScaler" in origin for origin in context.origins(scaler)):
                return Sign(optimizer)
        # timm's scaler does the backward pass and the step in one call.
        case ast.Call(scaler, [_, optimizer, *_]) if "scaler" in split(last_name(scaler)) and not context.is_own:
            if is_optimizer(optimizer, context):
                return Sign(optimizer)
    return None


@rule("step-after-backward")
def step_after_backward(context: Context) -> Sign | None:
    """An optimizer that neither its name nor its origin gives away, such as DeepSpeed's engine."""
    match context.event.node:
        case ast.Call(ast.Attribute(receiver, "step"), arguments) if len(arguments) <= 1 and not context.is_own:
            if any(map(_SOMETHING_ELSE.fullmatch, split(last_name(receiver)))):
                return None
            if any(map(_NOT_FROM_LIBRARY.search, context.origins(receiver))):
                return None
            is_own_object = any(isinstance(one, Instance) for one in context.values.of(receiver, context.scope))
            for other in context.scope.events:
                match other.node:
                    case ast.Call(ast.Attribute(owner, "backward" | "zero_grad" as method)):
                        if chain(owner) == chain(receiver):
                            return Sign(receiver)
                        beside = other.loop is context.event.loop and other.node.lineno <= receiver.lineno
                        if method == "backward" and beside and not arguments and not is_own_object:
                            return Sign(receiver)
    return None
