"""What a trace holds. Times are in seconds since the trace began."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(eq=False)
class Call:
    """A call that was watched, or a tensor operation. It keeps words and digests, never the objects themselves."""

    name: str
    kind: str
    """`loader`, `model`, `optimizer`, `op`, or `call` for one that was asked for by name."""
    file: str
    line: int
    """The innermost line of the user's that led to it."""
    start: float
    thread: int
    parent: Call | None = field(default=None, repr=False)
    arguments: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)
    """The parameters that the call left to their defaults."""
    seconds: float = 0.0
    result: str | None = None
    digest: str | None = None
    error: str | None = None


@dataclass
class Invocation:
    """What callbacks get. One that runs before may change `args` and `kwargs`; one that runs after, `result`."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any = None


@dataclass(eq=False)
class Loop:
    """A loop, or a call of a trainer, inside which the weights were updated."""

    file: str
    line: int
    kind: Literal["for", "while", "call"]
    code: str
    role: Literal["epoch", "step"] = "epoch"
    over: str | None = None
    """What a `for` loop was given."""
    spans: list[tuple[float, float]] = field(default_factory=list, repr=False)
    """The start and end of each iteration in which the weights were updated."""


@dataclass
class Place:
    """A line at which weights were updated, or batches drawn."""

    file: str
    line: int
    what: str
    count: int = 0


@dataclass
class Results:
    """All that was seen."""

    calls: list[Call] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    """The training loops, outermost first."""
    functions: list[Place] = field(default_factory=list)
    """The loops of installed libraries that no adapter knows, each with its `package.module:Class.method`."""
    loaders: list[Place] = field(default_factory=list)
    """Those that the step loops drew from."""
    updates: list[Place] = field(default_factory=list)
    never_found: list[str] = field(default_factory=list)
    """The names given to `watch` or `opaque` that the script never defined or imported."""
    dropped: int = 0
    """Calls beyond the limit, which were not kept."""
