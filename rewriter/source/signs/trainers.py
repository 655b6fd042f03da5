"""Calls that hold a whole training loop."""

import ast
import re

from rewriter.source.signs import sessions
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.words import last_name, split

_KERAS = re.compile(r"(keras\w*|tf_keras|tensorflow|transformers\.TF\w+)\.(?!.*(preprocessing|[tT]okenizer|wrappers))")
_KERAS_OPTIONS = {"callbacks", "epochs", "initial_epoch", "steps_per_epoch", "validation_data", "validation_split"}
_LIGHTNING = ("lightning", "pytorch_lightning")
_TRANSFORMERS = re.compile(r"(transformers|trl|sentence_transformers)\..*Trainer\(\)$")
_PREPARES_DATA = re.compile(r"preprocessing|feature_|decomposition|impute|[tT]okeniz|Scaler|Encoder\(|Vectorizer")

# Method, and what the origin of the callee must look like.
_OTHERS = {
    "fine_tune": ".",
    "fit": r"Trainer|Learner|_learner|^(fastai|keras|tflearn|skorch|mxnet|paddle|sentence_transformers|tensorflow)",
    "fit_flat_cos": ".",
    "fit_generator": "",
    "fit_one_cycle": "",
    "learn": r"baselines|^sb3|^sbx",
    "run": r"^ignite\..*(trainer|Engine)|Trainer\(|Runner",
    "train": r"Trainer|Runner|[eE]stimator|^(xgboost|lightgbm|catboost|ultralytics|gensim|ray)\.|learning\.train",
    "train_and_evaluate": ".",
    "train_model": r"^(simpletransformers|allennlp|mm\w+)\.",
}
_CLASSICAL = re.compile(
    r"^(sklearn|xgboost|lightgbm|catboost)\..*(Classifier|Regressor|Regression|SV[CR]|SearchCV|Ridge|Lasso|NB)\(\)\.fit$"
    r"|^scipy\.optimize\.(minimize|fmin\w*)$|Scipy\w*\(\)\.minimize$|lbfgs_minimize$"
)


def _method_call(context: Context, method: str) -> ast.expr | None:
    match context.event.node:
        case ast.Call(ast.Attribute(receiver, name)) if name == method and not context.is_own:
            return receiver
    return None


def _is_called_trainer(receiver: ast.expr) -> bool:
    return "trainer" in split(last_name(receiver))


def _without_adapter(library: str, *, is_weak: bool = False) -> Sign:
    return Sign(trainer=library, obstacle=f"{library} runs the loop, and has no adapter", is_weak=is_weak)


@rule("lightning-fit")
def lightning_fit(context: Context) -> Sign | None:
    if not (receiver := _method_call(context, "fit")):
        return None
    origins = context.origins(receiver)
    known = any(origin.partition(".")[0] in _LIGHTNING and "rainer" in origin for origin in origins)
    likely = not origins and _is_called_trainer(receiver) and context.imports(*_LIGHTNING)
    return Sign(trainer="Lightning") if known or likely else None


@rule("keras-fit")
def keras_fit(context: Context) -> Sign | None:
    if not (receiver := _method_call(context, "fit")):
        return None
    call, origins = context.event.node, context.origins(receiver)
    assert isinstance(call, ast.Call)
    if any(map(_KERAS.match, origins)):
        return Sign(trainer="Keras")
    if any(
        origin.startswith(("sklearn", "xgboost", "lightgbm", "tflearn")) or _PREPARES_DATA.search(origin)
        for origin in origins
    ):
        return None
    likely = _KERAS_OPTIONS & {keyword.arg for keyword in call.keywords} or "model" in split(last_name(receiver))
    return Sign(trainer="Keras") if likely and context.imports("keras", "tensorflow", "tf_keras") else None


@rule("transformers-train")
def transformers_train(context: Context) -> Sign | None:
    if not (receiver := _method_call(context, "train")):
        return None
    origins = context.origins(receiver)
    if any(map(_TRANSFORMERS.match, origins)):
        return Sign(trainer="Transformers")
    if not origins and _is_called_trainer(receiver) and context.imports("transformers", "trl"):
        return Sign(trainer="Transformers", is_whole=False, is_weak=True)
    return None


@rule("other-trainer")
def other_trainer(context: Context) -> Sign | None:
    call = context.event.node
    if not isinstance(call, ast.Call) or context.is_own:
        return None
    name, origins = last_name(call.func), context.origins(call.func)
    if name == "minimize" and call.args and last_name(call.args[0]) in ("sess", "session"):
        return Sign(trainer="TensorFlow 1", obstacle=sessions.OBSTACLE, hides_state=True)
    for origin in origins:
        library = origin.partition(".")[0]
        if origin.endswith(".LightningCLI"):
            if any(keyword.arg == "run" and getattr(keyword.value, "value", 1) is False for keyword in call.keywords):
                return None
            return Sign(
                trainer="LightningCLI",
                obstacle="LightningCLI calls fit itself; give it run=False and call cli.trainer.fit",
            )
        if _CLASSICAL.search(origin):
            return _without_adapter(library, is_weak=True)
        if name in _OTHERS and re.search(_OTHERS[name], origin) and not _PREPARES_DATA.search(origin):
            if not (
                name == "run"
                and re.search(
                    "[eE]valuator|^(asyncio|unittest|click|typer)",
                    origin + last_name(getattr(call.func, "value", call)),
                )
            ):
                return _without_adapter(library if library != "tensorflow" else f"tensorflow's {name}")
    if not origins and isinstance(call.func, ast.Attribute):
        is_trainer = name in ("fit", "train") and split(last_name(call.func.value)) & {"trainer", "estimator", "learn"}
        if name in ("fit_generator", "fit_one_cycle", "fine_tune") or is_trainer:
            return Sign(
                trainer=name, obstacle=f"the library behind {name} has no adapter", is_weak=True, is_whole=False
            )
    return None
