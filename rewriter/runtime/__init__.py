"""Inside the training process. Users' files call these functions, so each keeps working in every later release."""

from rewriter.runtime.extending import exclude, register
from rewriter.runtime.startup import start
from rewriter.runtime.wrappers import fit, loop, loop_while

__all__ = ["exclude", "fit", "loop", "loop_while", "register", "start"]
