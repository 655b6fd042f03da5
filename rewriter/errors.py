"""The one kind of error that users are meant to read."""


class DetrainError(Exception):
    """Something that the user can mend. The message is one line that names the cause and the remedy."""
