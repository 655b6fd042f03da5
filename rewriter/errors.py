"""The one kind of error that users are meant to read."""


class DetrainError(Exception):
    """Something that the user can mend. The message is one line that names the cause and the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        """Give the remedy apart from the cause where a caller shows them apart, as `doctor` does."""
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause, self.remedy = cause, remedy
