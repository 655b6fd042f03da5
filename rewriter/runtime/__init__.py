"""Inside the training process. Users' files call these functions, so each keeps working in every later release."""

import importlib
from typing import TYPE_CHECKING

from rewriter.runtime.header import start

if TYPE_CHECKING:
    from rewriter.engine.wrappers import fit, loop, loop_exit, loop_while
    from rewriter.record import log_folder, model_folder, tensorboard_writer
    from rewriter.runtime.extending import exclude, register

_HOMES = {
    **dict.fromkeys(("exclude", "register"), "runtime.extending"),
    **dict.fromkeys(("log_folder", "model_folder", "tensorboard_writer"), "record"),
    **dict.fromkeys(("fit", "loop", "loop_exit", "loop_while"), "engine.wrappers"),
}

__all__ = [
    "exclude",
    "fit",
    "log_folder",
    "loop",
    "loop_exit",
    "loop_while",
    "model_folder",
    "register",
    "start",
    "tensorboard_writer",
]


def __getattr__(name: str) -> object:
    """Load on first use: `start` may begin the process again, and what was imported before that is wasted."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for each in _HOMES if name == "loop_while" else (name,):
        globals()[each] = getattr(importlib.import_module(f"rewriter.{_HOMES[each]}"), each)
    if name == "loop_while":  # It is looked up at every step, which is slower in a module that has this function.
        globals().pop("__getattr__", None)
    return globals()[name]
