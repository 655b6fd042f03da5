"""Updates that TensorFlow, Keras, JAX and others make in one call."""

import ast
import re

from rewriter.source.signs.optimizers import is_optimizer
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.signs.sessions import builds_graph
from rewriter.source.words import last_name, split

_STEP_NAME = re.compile(
    r"_?(p_|jit_)?train(ing)?_(one_|on_)?(step|batch|iter|iteration)(_fn)?|train_fn|optimize_parameters|opt_update"
)
_BOOSTER = re.compile(r"(lightgbm|xgboost)\.(\w+\.)?(Booster|train)\(\)")


def _receiver(call: ast.Call) -> ast.expr | None:
    return call.func.value if isinstance(call.func, ast.Attribute) else None


@rule("apply-gradients")
def apply_gradients(context: Context) -> Sign | None:
    call = context.event.node
    if not isinstance(call, ast.Call) or not (receiver := _receiver(call)):
        return None
    name = last_name(call.func)
    if name in ("apply", "minimize", "stateless_apply"):
        in_session = call.args and last_name(call.args[0]) in ("sess", "session")
        is_scipy = any(origin.startswith("scipy") or "Scipy" in origin for origin in context.origins(receiver))
        if in_session or is_scipy or context.is_own or not is_optimizer(receiver, context):
            return None
    elif name not in ("apply_gradient", "apply_gradients"):
        return None
    return None if builds_graph(context) else Sign(receiver)


@rule("optax-update")
def optax_update(context: Context) -> Sign | None:
    call = context.event.node
    is_update = isinstance(call, ast.Call) and last_name(call.func) == "apply_updates" and not context.is_own
    return Sign() if is_update else None


@rule("train-on-batch")
def train_on_batch(context: Context) -> Sign | None:
    call = context.event.node
    if not isinstance(call, ast.Call) or last_name(call.func) not in ("train_on_batch", "partial_fit", "learn_one"):
        return None
    receiver = _receiver(call)
    if receiver and any(re.search("preprocessing|feature_extraction", one) for one in context.origins(receiver)):
        return None
    if receiver and split(last_name(receiver)) & {"metric", "normalizer", "scaler"}:
        return None
    return Sign(receiver, is_whole=False)


@rule("boosting-round")
def boosting_round(context: Context) -> Sign | None:
    call = context.event.node
    if not isinstance(call, ast.Call) or last_name(call.func) not in ("update", "boost") or context.is_own:
        return None
    if not ((receiver := _receiver(call)) and context.imports("lightgbm", "xgboost")):
        return None
    is_known = any(map(_BOOSTER.fullmatch, context.origins(receiver)))
    return Sign(receiver) if is_known or split(last_name(receiver)) & {"booster", "bst", "gbm"} else None


@rule("study-tell")
def study_tell(context: Context) -> Sign | None:
    call = context.event.node
    is_tell = isinstance(call, ast.Call) and last_name(call.func) == "tell" and call.args and not context.is_own
    return Sign() if is_tell and context.imports("optuna") else None


@rule("named-step")
def named_step(context: Context) -> Sign | None:
    """A call that cannot be followed, but whose name leaves little doubt."""
    call = context.event.node
    if not isinstance(call, ast.Call) or context.is_own or isinstance(call.func, ast.Call):
        return None
    is_theano = context.imports("theano") and any(
        origin == "theano.function()" and "train" in last_name(call.func) for origin in context.origins(call.func)
    )
    if is_theano or _STEP_NAME.fullmatch(last_name(call.func)):
        return Sign(_receiver(call), is_whole=False)
    return None
