"""Why a stored checkpoint may be refused."""

from rewriter.errors import DetrainError


class Damaged(DetrainError):
    """A file is missing, cut short or changed. An older checkpoint may still be good."""


class Untrusted(DetrainError):
    """Somebody else could have written the checkpoint, and resuming would run their code."""


class NewerFormat(DetrainError):
    """A later release wrote this. Falling back past it would throw work away, so it is not a kind of damage."""
