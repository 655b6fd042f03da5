"""Inside the training process. Users' files call these functions, so each keeps working in every later release."""

from rewriter.runtime.extending import exclude, register
from rewriter.runtime.record import log_folder, model_folder, tensorboard_writer
from rewriter.runtime.startup import start
from rewriter.runtime.wrappers import fit, loop, loop_while

__all__ = [
    "exclude",
    "fit",
    "log_folder",
    "loop",
    "loop_while",
    "model_folder",
    "register",
    "start",
    "tensorboard_writer",
]
