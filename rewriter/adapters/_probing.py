"""What `doctor`, `trace`, `verify` and the run record may ask of a library, without installing its adapter.

The answers are a library's probes. They stand in `probes.py` of its adapter's folder, or in the adapter itself where
that is one module. Each is optional. Plug-ins have none.

| Name | Gives |
|---|---|
| `devices()` | The devices that the library can see. It may start drivers |
| `devices_in_use()` | The accelerators that this process works on. It starts nothing |
| `built_with()` | Name: a version, True, False, or None where the release cannot tell |
| `threads()`, `determinism()` | Name: value |
| `problems()` | Pairs of a problem and its remedy |
| `watch_calls(watcher)` | Shows a `Watcher` which calls are its loaders, models and optimizers |
| `watch_operations(report)` | A context manager that reports each tensor `Operation` of this thread |
| `ARRAY_CLASSES`, `as_array(value)` | The names of its array classes, and the `Array` for an instance of one |
| `Profiler(folder, rank)` | One cycle of its profiler: `warm_up()`, `record(step)` before each step, `stop()` |
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

WITH_CALLS = ("torch", "tensorflow", "keras")
WITH_OPERATIONS = ("torch", "tensorflow")
WITH_ARRAYS = {name: name for name in ("torch", "tensorflow", "keras", "numpy", "jax")} | {"jaxlib": "jax"}
"""The library whose probes read an array, by the package of its class."""


class Array(NamedTuple):
    """The shape and bytes of an array of any library."""

    dtype: str
    shape: tuple[Any, ...]
    content: Callable[[], Any]
    """Returns a buffer of the values, or raises if there are none, as for a symbolic tensor."""
    name: str = ""
    """What the library itself calls it."""


class Watcher(Protocol):
    """The tracer, as a library's probes see it."""

    undo: ExitStack

    def watch_method(
        self, owner: type, name: str, kind: str, *, like: str = "", then: Callable[[Any, Any], None] | None = None
    ) -> None:
        """Record the calls of a method, once however often this is asked.

        `like` names the method whose parameters it takes. `then` gets the receiver and the result of each call.
        """

    def updated(self, optimizer: object, what: str) -> None:
        """The weights have just been updated."""

    def began_drawing(self, iterator: object, loader: str) -> None:
        """Record what the iterator gives, as coming from the loader so described."""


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
