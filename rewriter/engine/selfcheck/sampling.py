"""Digests of a few of the script's values, cheap enough to take between two steps.

A value is named by the path from a variable. The work is bounded whatever the size of the state, and a value that one
process leaves out is simply not compared.
"""

from __future__ import annotations

import functools
import math
import re
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal

import xxhash

from rewriter import debug
from rewriter.determinism.pools import streams_of
from rewriter.engine.loops import LoopStack
from rewriter.engine.variables import left_by_sets
from rewriter.process import Process
from rewriter.state.baseline import CHANGING, Baseline, Node, outermost_models
from rewriter.state.builtin.code import LiveFrame
from rewriter.state.handler import External, Memory, TypeHandler, Unsavable, Weight, layout_of, view_memory

Role = Literal["weight", "array", "number", "rng", "global rng"]

_MOST_OBJECTS, _MOST_PER_VARIABLE, _MOST_WEIGHTS, _DEEPEST = 1500, 256, 16, 5
_WHOLE_BYTES, _WINDOWS = 1 << 16, 32
"""Memory up to this size is hashed whole. Of more, as many bytes are read in evenly spaced windows."""
_THOROUGH_BYTES = 32 << 20
"""So much of the larger arrays is hashed whole as well, since an update of a few rows falls between the windows."""
_RNG_CLASS = re.compile("Random|RandomState|Generator|BitGenerator")
_CLOCK_CALLS = frozenset({"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now"})
_CONTAINERS = (list, tuple, dict, deque)
_MODELS: weakref.WeakKeyDictionary[Baseline, list[Node]] = weakref.WeakKeyDictionary()


@dataclass
class Sample:
    """One value, or all those that share a path, such as the items of a list."""

    role: Role
    scope: str
    """The name of the function whose variable leads here; empty for a module's."""
    path: str
    digests: list[str] = field(default_factory=list)

    def digest(self) -> str:
        """Order does not count, since a list that was made from a set has another in each process."""
        return xxhash.xxh3_64_hexdigest("".join(sorted(self.digests)).encode())


def take_samples(process: Process, loops: LoopStack, wanted: Collection[str] = ()) -> dict[str, Sample]:
    """Return the samples by a key that is the same in every process. Of the weights, `wanted` ones are preferred.

    A pool's task may be changing any RNG, array or number, and waiting for it would hold up training. So while one
    runs, only weights are sampled.
    """
    with process.state.threads_at_rest():
        is_busy = streams_of(process).outstanding.may_be_running()
        samples = _Sampler(process, loops).take(wanted)
    return {key: sample for key, sample in samples.items() if sample.role == "weight" or not is_busy}


class _Sampler:
    """Walks a short way from each variable, and digests the weights, arrays, numbers and RNGs that it finds."""

    def __init__(self, process: Process, loops: LoopStack) -> None:
        self._process, self._loops, self._handler_of = process, loops, process.handlers.of
        self._samples: dict[str, Sample] = {}
        self._models: dict[int, tuple[str, str, str, dict[str, Weight]]] = {}
        self._arrays: list[tuple[str, str, str, Weight]] = []
        self._large: defaultdict[tuple[Role, str, str, str], list[tuple[Any, memoryview]]] = defaultdict(list)
        self._objects_left = _MOST_OBJECTS

    def take(self, wanted: Collection[str]) -> dict[str, Sample]:
        for variable in self._variables():
            self._walk(*variable)
        if not self._models:
            self._ask_baselines()
        weights = self._weights()
        chosen = [each for each in weights.values() if _key(*each[:3]) in wanted] or self._spread(weights.values())
        for role, arrays in (("array", [each for each in self._arrays if id(each[3][0]) not in weights]),
                             ("weight", chosen)):  # fmt: skip
            for owner, scope, path, layout in arrays:
                self._add_array(layout, (role, owner, scope, path))  # type: ignore[arg-type]
        self._add_large()
        for name, global_state in list(self._process.global_state.items()):
            state = global_state.read() if global_state.reseed else None
            for part, value in state.items() if isinstance(state, dict) else [("", state)]:
                pieces: list[Any] = value if type(value) is list else [value]
                if pieces and all(type(piece) is bytes for piece in pieces):
                    self._add("global rng", f"rng {part}", "", name, b"".join(pieces))
        return self._samples

    def _add(self, role: Role, owner: str, scope: str, path: str, data: bytes | memoryview | None) -> None:
        if data is not None:
            sample = self._samples.setdefault(_key(owner, scope, path), Sample(role, scope, path))
            sample.digests.append(xxhash.xxh3_64_hexdigest(data))

    def _variables(self) -> Iterator[tuple[str, str, str, Any, bool]]:
        """Yield each variable's owner, function, name and value, and whether it is the user's own. Inner ones first."""
        scopes = self._loops.scopes()
        frames = {name: scope for name, scope in reversed(scopes.items()) if isinstance(scope, LiveFrame)}
        given = {name: root for loop in self._loops.active for name, root in loop.roots.items()}
        given = {name: root for name, root in given.items() if not name.startswith(("@frame", "@module", "@iterator"))}
        for owner, holder in {**frames, **scopes, **given}.items():
            if not isinstance(holder, (LiveFrame, ModuleType)):
                yield "@trainer", "", owner, holder, False
            elif handler := self._handler_of(holder):
                scope = holder.frame.f_code.co_name if isinstance(holder, LiveFrame) else ""
                values, is_running = handler.read(holder), scope or owner == "@module __main__"
                unordered = left_by_sets(self._process.project, holder, values) if is_running else ()
                for name, value in values.items():
                    if isinstance(name, str) and name not in unordered and type(value) not in (type, FunctionType):
                        yield owner, scope, name, value, owner in scopes

    def _walk(self, owner: str, scope: str, name: str, value: Any, is_users: bool) -> None:
        """Go level by level, and take a level whole or not at all, so that the order within one has no bearing."""
        level, seen = [(name, value, is_users, True)], set()
        for _ in range(_DEEPEST):
            following: list[tuple[str, Any, bool, bool]] = []
            for path, obj, is_users, counts in level:
                if isinstance(obj, float):
                    self._add("number", owner, scope, path, obj.hex().encode() if is_users and counts else None)
                elif (
                    (path, id(obj)) not in seen
                    and (handler := self._handler_of(obj))
                    and _may_hold_values(obj, handler)
                ):
                    seen.add((path, id(obj)))
                    with debug.suppress(Unsavable):
                        if not self._note(owner, scope, path, obj, handler, counts):
                            following += self._parts(path, obj, handler, is_users, counts)
            if not following or len(seen) + len(following) > min(_MOST_PER_VARIABLE, self._objects_left):
                break
            level = following
        self._objects_left -= max(len(seen) - 1, 0)

    def _note(self, owner: str, scope: str, path: str, obj: Any, handler: TypeHandler, counts: bool) -> bool:
        """Take note of a model, an array or an RNG. False for anything else."""
        if type(handler).weights is not TypeHandler.weights and (
            id(obj) in self._models or (weights := _layouts(handler, obj))
        ):
            if id(obj) not in self._models and "[*]" not in path:
                self._models[id(obj)] = (owner, scope, path, weights or {})
            elif id(obj) not in self._models:  # One of several, which are told apart by nothing but their contents.
                self._arrays += (
                    (owner, scope, f"{path}.{name}", each) for name, each in [*(weights or {}).items()][-2:]
                )
        elif layout := handler.layout(obj):
            self._arrays += [(owner, scope, path, layout)] * counts
        elif (summary := handler.summary(obj)) is not None:
            self._add("weight", owner, scope, path, summary)
        elif is_rng(obj.__class__) and type(state := handler.read(obj).get("@")) is bytes:
            baseline = self._loops.active[0].baseline if self._loops.active else None
            node = baseline and baseline.node_of(obj)
            if counts and not (node and node.parts.get("@") == state):  # One that is never drawn from does no harm.
                self._add("rng", owner, scope, path, state)
        else:
            return False
        return True

    def _parts(self, path: str, obj: Any, handler: TypeHandler, is_users: bool, counts: bool) -> Iterator[Any]:
        """A library's tables and numbers are full of times, ids and addresses, so only its arrays and RNGs count."""
        if isinstance(obj, _CONTAINERS):
            if len(obj) > _MOST_PER_VARIABLE or (isinstance(obj, dict) and not is_users):
                return
        else:
            is_users = self._process.project.owns_class(type(obj)) or (is_users and _is_namespace(obj))
            counts = is_users or not _reads_clock(obj.__class__)
        for key, part in handler.read(obj).items():
            if (is_users and isinstance(part, float)) or type(part) not in self._process.handlers.plain:
                key = key.decode() if type(key) is bytes else key
                if not isinstance(key, str):
                    yield f"{path}[*]", part, is_users, counts
                elif isinstance(obj, dict):
                    yield f"{path}[{key!r}]", part, is_users, counts
                elif not key.startswith("__"):
                    yield path if key.startswith("@") else f"{path}.{key}", part, is_users, counts

    def _ask_baselines(self) -> None:
        """A trainer may keep its model deeper than the walk goes."""
        for loop in self._loops.active:
            for node in _models_in(loop.baseline) if loop.baseline else ():
                if (model := node.get()) is not None and (weights := _layouts(node.handler, model)):
                    self._models.setdefault(id(model), ("baseline", "", node.path(), weights))

    def _weights(self) -> dict[int, tuple[str, str, str, Weight]]:
        """Name each weight after the largest model that has it, by the id of its memory."""
        found: dict[int, tuple[str, str, str, Weight]] = {}
        for owner, scope, path, weights in sorted(self._models.values(), key=lambda each: (-len(each[3]), each[:3])):
            for name, layout in weights.items():
                found.setdefault(id(layout[0]), (owner, scope, f"{path}.{name}", layout))
        return found

    def _spread(self, weights: Collection[tuple[str, str, str, Weight]]) -> list[tuple[str, str, str, Weight]]:
        """Choose a few weights of each model, passing over those that no snapshot has seen change."""
        by_model = defaultdict(list)
        for each in weights:
            if self._process.state.digests.get(each[3][0]) in (CHANGING, None):
                by_model[each[2].partition(".")[0]].append(each)
        share = max(2, _MOST_WEIGHTS // max(len(by_model), 1))
        return [each for own in by_model.values() for each in own[:: -(-len(own) // share)]]

    def _add_array(self, layout: Weight, name: tuple[Role, str, str, str]) -> None:
        """Add the bytes of an array that has no gaps, or some of them."""
        memory, dtype, shape, offset, strides = layout
        handler = self._handler_of(memory)
        if not isinstance(handler, Memory):  # A sharded or quantized weight, which holds plain tensors.
            parts = [part for name, part in handler.read(memory).items() if name != "grad"] if handler else []
            inner = next(filter(None, (own.layout(part) for part in parts if (own := self._handler_of(part)))), None)
            if inner:
                self._add_array(inner, name)
            return
        count = math.prod(shape)
        size = count * (int("".join(filter(str.isdigit, dtype.split("_")[0])) or 8) // 8)
        reach = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if not count or reach != count or offset + size > handler.size(memory):
            return
        if size <= _WHOLE_BYTES:
            self._add(*name, handler.peek(memory, [(offset, offset + size)]))
            return
        starts = range(offset, offset + size, size // _WINDOWS)[:_WINDOWS]
        self._add(*name, handler.peek(memory, [(start, start + _WHOLE_BYTES // _WINDOWS) for start in starts]))
        if address := handler.address(memory):
            self._large[name].append((memory, view_memory(address + offset, size)))

    def _add_large(self) -> None:
        """These go under keys of their own, so that it does no harm if another process chooses others."""
        left = _THOROUGH_BYTES
        sizes = {name: sum(len(data) for _, data in arrays) for name, arrays in self._large.items()}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            (role, owner, scope, path), arrays = name, self._large[name]
            if sizes[name] <= left and any(self._process.state.digests.get(memory) == CHANGING for memory, _ in arrays):
                left -= sizes[name]
                for _, data in arrays:
                    self._add(role, f"all of {owner}", scope, path, data)


def _models_in(baseline: Baseline) -> list[Node]:
    """Return the models that are not part of another, nor found by a position that may change."""
    if baseline not in _MODELS:
        outermost = outermost_models(baseline.nodes.values())
        _MODELS[baseline] = [node for node in outermost if all(type(each.key) is str for each in node.lineage())]
    return _MODELS[baseline]


def _key(owner: str, scope: str, path: str) -> str:
    return f"{owner.removeprefix('@')}|{scope}|{path}"


def _may_hold_values(obj: Any, handler: TypeHandler) -> bool:
    """An iterator may run ahead of training, and may be restored as another with the same effect."""
    is_code = isinstance(obj, (ModuleType, type, FunctionType, MethodType))
    return not (is_code or isinstance(handler, External) or not handler.ordered or hasattr(type(obj), "__next__"))


def _is_namespace(obj: Any) -> bool:
    return type(obj).__module__ in ("types", "argparse")


def _layouts(handler: TypeHandler, model: Any) -> dict[str, Weight]:
    """Return a model's weights, or this rank's shards of them where it has any."""
    weights = (handler.weights(model) or {}).items()
    return {name: layout_of(each) for name, each in weights if 0 not in layout_of(each)[2]}


@functools.lru_cache(1024)
def is_rng(cls: type) -> bool:
    return any(_RNG_CLASS.fullmatch(base.__name__) for base in cls.__mro__)


@functools.lru_cache(1024)
def _reads_clock(cls: type) -> bool:
    """The arrays of a library's object that reads the clock may be timers, as in Gymnasium's episode statistics."""
    methods = (each for base in cls.__mro__ for each in vars(base).values() if type(each) is FunctionType)
    return any(not _CLOCK_CALLS.isdisjoint(method.__code__.co_names) for method in methods)
