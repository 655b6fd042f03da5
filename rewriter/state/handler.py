"""Type handlers: each knows how to read, write and make the objects of some classes.

A handler's `read` takes an object apart into named *parts*, such as its attributes, and each part is saved by its own
handler in turn. A resume runs the script's set-up again, and `write` puts the saved parts into the object that set-up
made. For an object that was made inside the loop, a *recipe* first makes a blank one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import xxhash

from rewriter import debug
from rewriter.cpython.views import view_memory as view_memory

Parts = dict[Any, Any]
"""An object's parts by their keys, which are strings or integers. Checkpoints hold the keys."""
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function at the top level of a module, and the arguments with which it makes a blank object."""
LAYOUT = "@layout"
"""The part of a tensor that places it in the memory in its part `@`: its offset, then its sizes and its strides."""


class Unsavable(Exception):
    """A handler raises this for an object that cannot be saved. The message ends "it cannot be saved: ..."."""


class Disposable(Unsavable):
    """`recipe` raises this for an object that can be left out without a warning, such as a closed file."""


class SaveLater(Exception):
    """A handler raises this to put the save off until a later safe point, at which the object can be read."""


class Inexact(Exception):
    """A handler raises this if a restore cannot be exact. The run then falls back on an earlier checkpoint."""


class TypeHandler:
    """Saves and restores the objects of a class. Most subclasses override only `read`, `write` and `recipe`.

    As it stands, it treats an object as having no parts, and as one that only set-up can make.
    """

    phase = 1
    """Writes happen in this order: 0 plain containers and instances, 1 most others, 2 iterators, 3 generators."""

    weak = False
    """Remember the object by a weak reference, so that we do not keep large leftovers alive."""

    frozen = False
    """The parts cannot be replaced, as in a tuple. Once one differs, the object is saved as a new one."""

    ordered = True
    """The keys of `read` find the same parts in another process. A set's do not."""

    one_way = False
    """For an iterator that cannot be moved back. It is written last, after any `advance` that may draw from it."""

    incidental = False
    """Libraries keep such objects for their own ends, so a problem is named only where the user's code holds one."""

    selective = False
    """`read` picks a few of the attributes. Those that a subclass of the project's sets are then saved beside them."""

    holds_others = False
    """After `advance` it holds other objects out of our sight, so those are written again, and not made anew."""

    runs_user_code = False
    """`read` or `recipe` calls the user's code, which may change or free an array. No bytes are copied meanwhile."""

    is_rng = False
    """An RNG, with its state in the part `@`. A rank that joins a run keeps its own, if each rank has another."""

    def read(self, obj: Any) -> Parts:
        """Return the object's parts by string or integer keys, without disturbing it. The values are walked in turn.

        A part has changed when it is another object than at the loop's entry, or an unequal plain value. So an array
        or list that is made afresh by each call is saved every time, whereas bytes and tuples of numbers are compared.
        """
        return {}

    def write(self, obj: Any, parts: Parts) -> None:
        """Make `read(obj)` give `parts`, in place. A part that could not be saved keeps its value, or is absent."""

    def recipe(self, obj: Any) -> Recipe:
        """Return a function and its arguments that make a blank like `obj`, for one that was made inside the loop.

        The arguments are walked like parts. They exist when the function is called, but are not yet written to.
        """
        raise Unsavable(f"a {type(obj).__name__} that was made inside the loop cannot be made again")

    def fixed(self, obj: Any) -> object:
        """Return a plain value for what `write` cannot change. Once it differs, the object is saved as a new one."""
        return None

    def before_restore(self, obj: Any, changed: Parts) -> bool:
        """Run code that must see the state of the loop's entry, before anything is written. Tell whether any ran.

        Only objects of the baseline are asked, with those of their changed parts that are plain values.
        """
        return False

    def rewound(self, obj: Any) -> None:
        """A notebook's state has gone back to a cell's start. Drop any cache that points to objects made since."""

    def needs_advance(self, obj: Any, parts: Parts) -> bool:
        """Tell whether `advance` must run before `write` can."""
        return False

    def advance(self, obj: Any, parts: Parts) -> None:
        """Run code that brings the object to where it can be written, such as starting workers or building layers.

        All other state is in place by then, and is written again afterwards, so side effects on it do no harm.
        """

    def unreadable(self, obj: Any) -> str | None:
        """Return why part of the object's state is hidden from `read`, if it is.

        An iterator that a loop draws from is then moved by replay. Anything else is named in a warning.
        """
        return None

    def last_item(self, obj: Any) -> str | None:
        """For an unreadable iterator, describe what it last gave. A replay that ends on another item is refused."""
        return None

    def order(self, parts: Parts) -> int:
        """Return the phase, for a handler whose phase depends on the parts."""
        return self.phase

    def settings(self, obj: Any) -> str | None:
        """Describe settings that tell one run from another, such as an optimizer's."""
        return None

    def layout(self, obj: Any) -> Weight | None:
        """For an array, return where its elements lie, so that they are stored with their dtype and shape."""
        return None

    def visible_span(self, parts: Parts) -> tuple[int, int] | None:
        """For an array over the memory in its part `@`, return its first byte and how many follow without a gap."""
        return None

    def visible_digest(self, parts: Parts) -> str:
        """Hash the elements of such an array, and nothing else of its memory."""
        raise NotImplementedError

    def weights(self, obj: Any) -> Mapping[str, Weight | Shard] | None:
        """For a model, return where each of its weights lies, so that `checkpoints export` can find them."""
        return None

    def summary(self, obj: Any) -> bytes | None:
        """For a model that has no arrays, such as one of trees, return bytes for the self-check to compare."""
        return None

    def share(self, obj: Any) -> dict[str, Any] | None:
        """Note what this rank holds of the object, as `Shard`s and plain values, for another number of ranks."""
        return None

    def ranked_parts(self, obj: Any) -> Collection[Any]:
        """Return the keys of the parts that another number of ranks must not take from an old rank."""
        return ()

    def reshard_problem(self, obj: Any, notes: list[dict[str, Any]]) -> str | None:
        """Return why `reshard` would fail on an object of the baseline. Nothing has been written yet."""
        return None

    def reshard(self, obj: Any, notes: list[dict[str, Any]]) -> int | None:
        """Give the object this rank's share, after the rest is restored. `notes` are those of the old ranks.

        A source of samples returns how many items of a whole pass now count as given.
        """
        return None


Weight = tuple[object, str, tuple[int, ...], int, tuple[int, ...]]
"""An object with a `Memory` handler, a safetensors dtype, the shape, the offset in bytes, and the strides in elements.

A model's weight that has no plain layout, such as a quantized one, stands there itself, with its class's name as dtype.
"""


class Shard(NamedTuple):
    """What one rank holds of an array."""

    layout: Weight
    whole: tuple[int, ...] | None = None
    """The shape of the whole array, or None if every rank holds all of it."""
    start: tuple[int, ...] = ()
    """Where the shard begins on each axis. A single number for several axes counts elements in row order."""
    is_summand: bool = False
    """The ranks' copies may differ, because they have yet to be averaged."""


def layout_of(weight: Weight | Shard) -> Weight:
    """Return where the elements lie that this rank has of a weight."""
    return weight.layout if isinstance(weight, Shard) else weight


class WeightName(str):
    """The name of a weight in a wrapped model, which also knows the name that it has without the wrappers."""

    plain: str

    def __new__(cls, name: str, plain: str = "") -> WeightName:
        made = super().__new__(cls, name)
        made.plain = plain
        return made


class External(TypeHandler):
    """For an object that faces the outside world, such as a logger. A resume leaves it as set-up made it."""

    incidental = True

    def recipe(self, obj: Any) -> Recipe:
        if callable(obj):  # Whatever it is, it may compute something.
            return super().recipe(obj)
        raise Disposable

    def unreadable(self, obj: Any) -> str | None:
        """One that the script draws items from, such as a pipe, has a position."""
        if not hasattr(type(obj), "__next__"):
            return None
        with debug.suppress(AttributeError, OSError, ValueError):
            if obj.closed or not obj.readable() or obj.isatty():
                return None
        return f"the position of a {type(obj).__name__} cannot be read"


class Ignored(External):
    """For an object that is neither saved nor warned of: the user has excluded it, or it is known to hold no state."""

    def unreadable(self, obj: Any) -> str | None:
        return None


IGNORED = Ignored()


class Unreadable(TypeHandler):
    """For an object whose state cannot be read. The user is warned, and `reason` ends "it cannot be saved: ..."."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def unreadable(self, obj: Any) -> str | None:
        return self._reason

    def recipe(self, obj: Any) -> Recipe:
        raise Unsavable(self._reason)


class Memory(TypeHandler):
    """For an object that owns a block of bytes, such as a storage. They are hashed to see a change, and stored raw.

    Give `address` for bytes in ordinary memory, or else `fetch` and `put`.
    """

    weak = True

    lends = True
    """A restore may put another library's view over these bytes. Not so where they can be freed while it lives."""

    def size(self, obj: Any) -> int:
        """Return the number of bytes."""
        raise NotImplementedError

    def address(self, obj: Any) -> int | None:
        """Return where the bytes start, or None if they are not in ordinary memory."""
        return None

    def fetch(self, obj: Any, into: memoryview) -> None:
        """Copy the bytes out. The copy may be left running until `settle`."""
        raise NotImplementedError

    def settle(self) -> None:
        """Wait for every copy that `fetch` began."""

    def put(self, obj: Any, data: memoryview) -> None:
        """Overwrite the bytes."""
        raise NotImplementedError

    def digest(self, obj: Any) -> str:
        """Hash the bytes. Override this where they can be hashed without a copy, as on a GPU."""
        digest = xxhash.xxh3_128()
        digest.update(bytes_of(self, obj))  # Of xxhash's calls, only this lets other threads run.
        return digest.hexdigest()

    def has_digest(self, obj: Any, digest: str | None) -> bool | None:
        """Tell whether `digest` would still return this, or return None if only calling it can tell."""
        return None

    def peek(self, obj: Any, spans: list[tuple[int, int]]) -> bytes | None:
        """Return the bytes from each start to its end, or None where that would take a large copy."""
        if self.address(obj) is None and self.size(obj) > 1 << 20:
            return None
        data = bytes_of(self, obj)
        return b"".join(data[start:end] for start, end in spans)

    def allocator(self, obj: Any) -> Callable[[int], memoryview] | None:
        """Return a function that allocates the buffers for `fetch`, if ordinary memory will not do."""
        return None

    def borrowed(self, obj: Any) -> bool:
        """Tell whether the bytes may belong to another library's object, as after `torch.from_numpy`."""
        return False

    def borrow(self, lender: memoryview, *args: Any) -> Any:
        """Make an object over another's bytes. `args` are those of the recipe."""
        raise NotImplementedError


def bytes_of(handler: Memory, obj: Any) -> memoryview:
    """Return a view of an object's bytes, or a copy of them if they are on a device."""
    size, address = handler.size(obj), handler.address(obj)
    if address is not None:
        return view_memory(address, size)
    handler.fetch(obj, copy := memoryview(bytearray(size)))
    handler.settle()
    return copy
