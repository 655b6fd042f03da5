"""The state in which a cell began, and the way back to it.

A resume needs the cell to begin as it first did. In a new kernel the earlier cells see to that. After the stop button
nothing does, so the objects are put back from a copy. Their digests check that, and a rewind that missed something is
taken back.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import sys
from collections.abc import Collection
from typing import Any

import xxhash

from rewriter import debug
from rewriter.notebook import names
from rewriter.notebook.cells import Notebook
from rewriter.notebook.names import History, Namespace
from rewriter.notebook.reach import MODULE, SIMPLE, Reach, Seen
from rewriter.process import Process
from rewriter.state import fingerprints
from rewriter.state.baseline import read
from rewriter.state.handler import Memory, Parts, bytes_of, view_memory

MOST_BYTES = 1 << 30
"""Arrays are copied for a rewind, the smallest first, up to this much. So a large dataset is left out."""
_SMALL_BYTES, _MOST_WATCHED = 1 << 18, 100
SETTINGS = "the settings of libraries"
RNG = "the random numbers of "


class CannotRewind(Exception):
    """The message says why."""


class Start:
    """Made just before the statements `block` of the notebook's last cell run."""

    def __init__(self, process: Process, notebook: Notebook, namespace: Namespace, block: list[ast.stmt]) -> None:
        self._process, self._notebook, self._namespace = process, notebook, namespace
        earlier = notebook.cells[:-1]
        self._history = History(statement for cell in earlier for statement in cell.statements())
        settings, uses = names.library_settings(earlier, vars(notebook.module)), names.uses_of_block(block)
        self._uses = uses._replace(read=uses.read.union(*map(names.names_in, settings)))
        self._replaced = set() if uses.reflects else self._history.replaced_by(block) - uses.read
        self._global_state = process.read_global_state()
        self._modules = set(notebook.modules())
        reach = self.reach = self._look(self._replaced)
        self.digests = {**reach.digests, SETTINGS: xxhash.xxh3_128_hexdigest(repr([*map(ast.dump, settings)]).encode())}
        """What identifies the state."""
        for name in sorted(name for name, each in process.global_state.items() if each.reseed):
            fresh = Reach(process, notebook, {}, History(()))
            self.digests[RNG + name] = fresh.digest_of(name, self._global_state.get(name))

        _, behind = self._history.behind(reach.read)
        self.orders_a_set = any(map(names.orders_a_set, (*behind, *block)))

        # What the cell assigns before it reads it is of no more use, and may be a whole model that must be freed.
        self._ids = {name: id(value) for name, value in self._variables().items()}
        reach.variables = {
            name: value
            for name, value in self._variables().items()
            if name in reach.digests or (name in reach.written and type(value) in SIMPLE)
        }
        room = MOST_BYTES
        for seen in sorted((each for each in reach.seen if isinstance(each.handler, Memory)), key=_size):
            if (room := room - _size(seen)) >= 0:
                with debug.suppress(MemoryError):
                    seen.data = _bytes_of(seen)
        self._at_stop: dict[str, str] = {}
        self._imported: set[str] = set()
        self.is_spoilt = False
        """A rewind has proved incomplete."""
        self.dropped: list[Seen] = []
        """Some small arrays that the stopped cell had made, and that the rewind has taken out of its state."""

    def _variables(self) -> Parts:
        variables = vars(self._notebook.module)
        outputs = {
            name: variables[name] for name in self._uses.read & {*variables} if names.OUTPUT_HISTORY.fullmatch(name)
        }
        return self._namespace.read(self._notebook.module) | outputs

    def _look(self, without: Collection[str] = (), *, lax: bool = False) -> Reach:
        variables = {name: value for name, value in self._variables().items() if name not in without}
        return Reach(self._process, self._notebook, variables, self._history, lax=lax).walk(self._uses)

    def _look_again(self) -> Reach:
        """Look at what the cell began with, and at what it lacked, but not at what it makes itself."""
        return self._look(self.reach.written.difference(self.reach.digests), lax=True)

    def note_stop(self) -> None:
        self._at_stop, self._imported = self._look_again().digests, self._notebook.modules().keys() - self._modules

    def rewind(self) -> None:
        """Put back all that the cell can reach. If that would lose a change of the user's, or fails, touch nothing."""
        began, process, present = self.reach, self._process, self._variables()
        if self.is_spoilt:
            raise CannotRewind("a cache holds parts of its earlier state")
        stopped = self._look_again()
        if edited := first_difference(self._at_stop, stopped.digests):
            raise CannotRewind(f"{shown(edited)} has been changed since it stopped")
        process.handlers.wait_for_devices()
        changes = list(filter(None, map(_change, began.seen)))
        assigned = [name for name in began.written if self._ids.get(name) != id(present.get(name, self))]
        modules = {name: sys.modules.pop(name) for name in self._imported if name in sys.modules}
        try:
            _write([was for was, _ in changes])
            self._assign(assigned, began.variables)
            if missed := first_difference(began.digests, self._look(self._replaced).digests):
                raise CannotRewind(f"{shown(missed)} cannot be put back as it was when the cell began")
            for each in began.seen:
                each.handler.rewound(each.obj)
        except BaseException:
            _write([now for _, now in changes])
            self._assign(assigned, present)
            sys.modules.update(modules)
            raise
        kept = {id(each.obj) for each in began.seen}
        new = (each for each in stopped.seen if id(each.obj) not in kept and isinstance(each.handler, Memory))
        self.dropped = [each for each in new if _size(each) <= _SMALL_BYTES][:_MOST_WATCHED]
        for name in modules:  # Or `from package import module` would not run it again.
            package, _, leaf = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(leaf, None)
        process.write_global_state(self._global_state)
        for name, rng in process.global_state.items():
            if rng.reseed and name not in self._global_state:  # The cell imported this library, which seeded it.
                rng.reseed(process.seed)

    def still_in_use(self) -> str | None:
        """Name the variable that held a dropped array, if something unseen has gone on changing that array."""
        dropped, self.dropped = self.dropped, []
        self._process.handlers.wait_for_devices()
        for each in dropped:
            with debug.suppress(Exception):  # It may have been freed, as a donated buffer is.
                if isinstance(each.handler, Memory) and each.handler.digest(each.obj) != each.digest:
                    is_back = any(other.obj is each.obj for other in self._look().seen)
                    return None if is_back else shown(each.variable)
        return None

    def _assign(self, chosen: list[str], values: Parts) -> None:
        variables = vars(self._notebook.module)
        for name in chosen:
            variables.update({name: values[name]}) if name in values else variables.pop(name, None)


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    return next((name for name in (*before, *now) if before.get(name) != now.get(name)), None)


def shown(name: str) -> str:
    """Put a key of `Start.digests` into words."""
    return name if name.startswith((SETTINGS, RNG)) else f"`{name.removeprefix(MODULE)}`"


def _change(was: Seen) -> tuple[Seen, Seen] | None:
    """Return what has changed of an object, as it was and as it is. Nothing is touched."""
    obj, handler = was.obj, was.handler
    now = Seen(obj, handler, was.variable)
    if was.items is not None and fingerprints.digest_of(obj) != was.digest:
        now.items = copy.copy(obj)
    elif was.parts is not None and not handler.frozen and not _are_same(was.parts, parts := read(handler, obj)):
        if handler.one_way or handler.needs_advance(obj, was.parts):
            raise CannotRewind(f"{shown(was.variable)} holds a {type(obj).__name__} that cannot be moved back")
        now.parts = dict(parts)
    if isinstance(handler, Memory) and handler.digest(obj) != was.digest:
        if was.data is None or len(was.data) != handler.size(obj):
            raise CannotRewind(f"{shown(was.variable)} was too large to be copied when the cell began")
        now.data = _bytes_of(now)
    same: dict[str, Any] = {name: None for name in ("parts", "items", "data") if getattr(now, name) is None}
    return (dataclasses.replace(was, **same), now) if len(same) < 3 else None


def _write(objects: list[Seen]) -> None:
    for each in objects:
        if each.data and isinstance(each.handler, Memory):
            if (address := each.handler.address(each.obj)) is None:
                each.handler.put(each.obj, memoryview(each.data))
            else:
                view_memory(address, len(each.data))[:] = each.data
    writes = [(each, each.parts if each.items is None else each.handler.read(each.items)) for each in objects]
    wanted = [(each, parts) for each, parts in writes if parts is not None]
    for each, parts in sorted(wanted, key=lambda pair: pair[0].handler.order(pair[1])):
        each.handler.write(each.obj, dict(parts))


def _size(seen: Seen) -> int:
    assert isinstance(seen.handler, Memory)
    return seen.handler.size(seen.obj)


def _bytes_of(seen: Seen) -> bytearray:
    assert isinstance(seen.handler, Memory)
    return bytearray(bytes_of(seen.handler, seen.obj) if _size(seen) else b"")


def _are_same(before: Parts, now: Parts) -> bool:
    return list(before) == list(now) and all(map(_is_same, before.values(), now.values()))


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is tuple and one is not other:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or (type(one) is type(other) and type(one) in SIMPLE and repr(one) == repr(other))
