"""Why a stored checkpoint may be refused."""

from pathlib import Path

from rewriter.errors import DetrainError


class Damaged(DetrainError):
    """A file is missing, cut short or changed. An older checkpoint may still be good."""


class Unreadable(Damaged):
    """A read failed, as with EIO or ESTALE. The file may well be sound, so a resume must not fall back past it."""


class Untrusted(DetrainError):
    """Somebody else could have written the checkpoint, and resuming would run their code."""


class NewerFormat(DetrainError):
    """A later release wrote this. Falling back past it would throw work away, so it is not a kind of damage."""


def read_failure(path: Path, error: OSError) -> Damaged:
    """Only an answer that the file is not there is damage. Any other error says nothing about it."""
    if isinstance(error, (FileNotFoundError, NotADirectoryError, IsADirectoryError)):
        return Damaged(f"{path} is missing")
    return Unreadable(f"{path} cannot be read ({error.strerror})")
