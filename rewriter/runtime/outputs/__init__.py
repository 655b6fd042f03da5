"""The files that the script writes."""


def install(process: object) -> None:
    """Called before the run is opened."""
