"""Thread pools and process pools."""


def install(process: object) -> None:
    """Called before the run is opened."""
