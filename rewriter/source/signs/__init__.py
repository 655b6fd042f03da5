"""Signs of training. Each file holds small rules; the first rule that answers decides, and a fallback is asked last."""

from rewriter.source.signs import agents, by_hand, feedback, frameworks, optimizers, sessions, trainers  # noqa: F401
from rewriter.source.signs.rule import RULES, Context, Sign, read_sign

__all__ = ["RULES", "Context", "Sign", "read_sign"]
