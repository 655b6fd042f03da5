"""Calls that hold a whole training loop."""

import ast
import re
from dataclasses import replace

from rewriter.source.signs import sessions
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.words import last_name, split

_KERAS = re.compile(
    r"(keras\w*|tf_keras|tensorflow\.(\w+\.)*keras|transformers\.TF\w+)\.(?!.*(preprocessing|[tT]okenizer|wrappers))"
)
_KERAS_OPTIONS = {"callbacks", "epochs", "initial_epoch", "steps_per_epoch", "validation_data", "validation_split"}
_FIT_OF_THEIR_OWN = ("lightgbm", "sklearn", "tensorflow.contrib", "tflearn", "xgboost")
_LIGHTNING = ("lightning", "pytorch_lightning")
_TRANSFORMERS = re.compile(r"(transformers|trl|sentence_transformers)\..*Trainer\(\)$")
_PREPARES_DATA = re.compile(r"preprocessing|feature_|decomposition|impute|[tT]okeniz|Scaler|Encoder\(|Vectorizer")

# Library, the origin of the callee, and whether such a call is mere set-up in a script that shows other training.
_WRAPPED = (
    ("Stable-Baselines3", r"^(stable_baselines3|sb3_contrib)\..*\.learn$", False),
    ("Ignite", r"^ignite\..*(trainer|Engine).*\.run$", False),
    ("XGBoost", r"^xgboost\.(training\.)?(train|cv)$", False),
    ("XGBoost", r"^xgboost\..*XGB\w+\(\).*\.fit$", True),
    ("LightGBM", r"^lightgbm\.(engine\.)?(train|cv)$", False),
    ("LightGBM", r"^lightgbm\..*LGBM\w+\(\).*\.fit$", True),
    ("Optuna", r"^optuna\..*[sS]tudy\(\)\.optimize$", False),
    ("scikit-learn", r"^sklearn\..*MLP(Classifier|Regressor)\(\).*\.fit$", True),
    ("skorch", r"^skorch\..*Net\w*\(\).*\.(fit|partial_fit)$", False),
    ("fastai", r"^fastai\..*[lL]earner\(\).*\.(fit\w*|fine_tune)$", False),
    ("MMEngine", r"^mmengine\..*Runner.*\.train$", False),
)
# Where the callee cannot be followed, as with a class from a table: the method, its receiver's name, and the imports.
_LIKELY = (
    ("Stable-Baselines3", "learn", r"model|agent|algo|ppo|dqn|sac|a2c|td3", ("stable_baselines3", "sb3_contrib")),
    ("Ignite", "run", "trainer|engine", ("ignite",)),
    ("Optuna", "optimize", "study", ("optuna",)),
    ("fastai", r"fit(_\w+)?|fine_tune", "learn", ("fastai",)),
    ("MMEngine", "train", "runner", ("mmengine",)),
)
_HOLDS_ESTIMATORS = re.compile(
    r"^sklearn\..*((ipeline|SearchCV|clone|Calibrated\w+|(Bagging|MultiOutput|OneVs|Stacking|Target|Voting)\w+)\(\)\.fit"
    r"|\.cross_val\w+)$"
)
_ESTIMATOR_WITH_LOOP = re.compile(r"(MLP|XGB|LGBM|NeuralNet)\w*(Classifier|Regressor|Ranker)")

# Method, and what the origin of the callee must look like.
_OTHERS = {
    "fine_tune": ".",
    "fit": r"Trainer|Learner|_learner|^(keras|tflearn|mxnet|paddle|sentence_transformers|tensorflow)",
    "fit_flat_cos": ".",
    "fit_generator": "",
    "fit_one_cycle": "",
    "learn": r"baselines|^sb3|^sbx",
    "run": r"Trainer\(|^(mm\w+|rl_games|catalyst)\..*Runner",
    "train": r"Trainer|Runner|[eE]stimator|^(catboost|ultralytics|gensim|ray)\.|learning\.train",
    "train_and_evaluate": ".",
    "train_model": r"^(simpletransformers|allennlp|mm\w+)\.",
}
_CLASSICAL = re.compile(
    r"^(sklearn|catboost)\..*(Classifier|Regressor|Regression|SV[CR]|SearchCV|Ridge|Lasso|NB)\(\)\.fit$"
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
    return Sign(
        trainer=library, obstacle=f"{library} runs the loop, and has no adapter", lacks_adapter=True, is_weak=is_weak
    )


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
    if any(origin.startswith(_FIT_OF_THEIR_OWN) or _PREPARES_DATA.search(origin) for origin in origins):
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


@rule("lightning-cli")
def lightning_cli(context: Context) -> Sign | None:
    call = context.event.node
    if not isinstance(call, ast.Call) or not last_name(call.func)[:1].isupper():
        return None
    origins = [*context.origins(call), *(f"{origin}()" for origin in context.origins(call.func))]
    if not any(origin.endswith(".LightningCLI()") for origin in origins):
        return None
    if any(keyword.arg == "run" and getattr(keyword.value, "value", True) is False for keyword in call.keywords):
        return None
    return Sign(trainer="LightningCLI")


@rule("library-loop")
def library_loop(context: Context) -> Sign | None:
    """A call that leads to a loop which an adapter wraps inside the library."""
    call = context.event.node
    if not isinstance(call, ast.Call) or context.is_own:
        return None
    receiver = last_name(call.func.value) if isinstance(call.func, ast.Attribute) else ""
    if "evaluator" in split(receiver):
        return None
    origins = context.origins(call.func)
    for origin in origins:
        for library, pattern, is_weak in _WRAPPED:
            if re.search(pattern, origin):
                return Sign(trainer=library, is_weak=is_weak, is_whole=library != "Optuna")
        if _HOLDS_ESTIMATORS.search(origin) and context.mentions(_ESTIMATOR_WITH_LOOP):
            return Sign(trainer="scikit-learn", is_weak=True)
    for library, method, said, packages in _LIKELY if receiver else ():
        is_unknown = all(origin.partition(".")[0] in (*packages, "builtins") for origin in origins)
        is_named = re.fullmatch(method, last_name(call.func)) and re.search(said, receiver.lower())
        if is_named and is_unknown and context.imports(*packages):
            return Sign(trainer=library, is_whole=library != "Optuna")
    return None


@rule("other-trainer")
def other_trainer(context: Context) -> Sign | None:
    call = context.event.node
    if not isinstance(call, ast.Call) or context.is_own:
        return None
    name, origins = last_name(call.func), context.origins(call.func)
    said = split(last_name(call.func.value)) if isinstance(call.func, ast.Attribute) else frozenset()
    if name == "minimize" and call.args and last_name(call.args[0]) in ("sess", "session"):
        return Sign(trainer="TensorFlow 1", obstacle=sessions.OBSTACLE, hides_state=True)
    sets_mode = name == "train" and not call.keywords and all(isinstance(one, ast.Constant) for one in call.args)
    if "evaluator" in said or (sets_mode and said & {"model", "net"}):
        return None
    for origin in origins:
        library = origin.partition(".")[0]
        if _CLASSICAL.search(origin):
            return _without_adapter(library, is_weak=True)
        if name in _OTHERS and re.search(_OTHERS[name], origin) and not _PREPARES_DATA.search(origin):
            return _without_adapter(f"{library}'s {name}")
    is_trainer = name in ("fit", "train") and said & {"trainer", "estimator", "learn"}
    if said and not origins and (is_trainer or name in ("fit_generator", "fit_one_cycle", "fine_tune")):
        return replace(_without_adapter(f"a library's {name}", is_weak=True), is_whole=False)
    return None
