"""Every tensor operation of this thread. Each module has a context manager `watch(report)`."""

from collections.abc import Callable
from typing import Any, NamedTuple

LIBRARIES = ("torch", "tensorflow")


class Operation(NamedTuple):
    name: str
    inputs: Any
    outputs: Any
    began: int | None
    """By `time.perf_counter_ns`, where the library tells us before the operation too."""
    computes: bool
    """False for a view or a bare allocation, whose memory may not have been written yet."""
    is_random: bool


Report = Callable[[Operation], None]
