"""Signs of training. Each file holds small rules; the first rule that answers decides."""

from rewriter.source.signs import by_hand, frameworks, optimizers, sessions, trainers  # noqa: F401  (they register)
from rewriter.source.signs.rule import RULES, Context, Sign, read_sign

__all__ = ["RULES", "Context", "Sign", "read_sign"]
