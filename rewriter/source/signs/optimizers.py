"""Updates made through an optimizer object."""

import ast
import re

from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.values import Instance
from rewriter.source.words import chain, last_name, split, words_of

_OPTIMIZER = re.compile(r"opts?|[a-z]opt|opt[dg]|.*optim(s|i[sz]er.*|[dg])?|adamw?|sgd|l?bfgs|rmsprop|svi|tx")
_SOMETHING_ELSE = re.compile(r".*sched.*|envs?|.*environment|prof(iler)?|p?bar|progress|warmup|timer|ema|lr|rate")
_FROM_LIBRARY = re.compile(r"[oO]ptim|^optax\.|gluon\.Trainer|deepspeed\.initialize|\.SVI\(")
_METHODS = frozenset("first_step optimize second_step step step_and_update_lr update update_params".split())


def is_optimizer(node: ast.expr, context: Context) -> bool:
    origins = context.origins(node)
    if any(_FROM_LIBRARY.search(origin) and not re.search("[sS]chedul|LR|swa_utils", origin) for origin in origins):
        return True
    if any(re.search("[sS]chedul|LR|^argparse|^gym", origin) for origin in origins):
        return False
    said = split(last_name(node)) | (words_of(node) if isinstance(node, ast.Subscript) else frozenset())
    return any(map(_OPTIMIZER.fullmatch, said)) and not any(map(_SOMETHING_ELSE.fullmatch, said))


@rule("optimizer-step")
def optimizer_step(context: Context) -> Sign | None:
    match context.event.node:
        case ast.Call(ast.Attribute(receiver, method), arguments) if method in _METHODS:
            if not is_optimizer(receiver, context):
                return None
            # `opt` is as often a dict of options, and a home-made `optimize` may hold the whole loop.
            from_library = any(map(_FROM_LIBRARY.search, context.origins(receiver)))
            is_options = last_name(receiver) in ("opt", "opts") or split(last_name(receiver)) & {
                "args",
                "cfg",
                "config",
                "kwargs",
                "params",
                "state",
            }
            if method == "update" and not from_library and is_options and len(arguments) < 2:
                return None
            if method == "optimize" and context.is_own:
                return None
            return Sign(receiver)
        case ast.Call(func, [optimizer, *_]) if last_name(func) == "optimizer_step" and not context.is_own:
            return Sign(optimizer)
    return None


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
            if any(re.search("[sS]chedul|LR|^gym|profil", origin) for origin in context.origins(receiver)):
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
