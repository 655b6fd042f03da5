"""Take the difference between the state now and a baseline.

The result is a table of records, one for each object that changed, was made since, or is referred to by one that did.
In a record's values a one-item list `[n]` refers to record n; anything else is a plain value.

| Key of a record | Meaning |
|---|---|
| `at` | An object of the baseline: the record of its holder (None for the roots), its key there, its class's name |
| `make` | A new object: a function and its arguments |
| `lost` | A new object that could not be saved |
| `set`, `drop`, `order` | The parts that differ from the baseline's, those that are gone, and the keys in order |
| `all`, `copy` | All the parts; or a container of immutable values with the same parts |
| `was` | What changed numbers and strings were in the baseline |
| `bytes`, `tensor`, `lender` | Its memory: in place, by a tensor's name, or as an offset in another record's |
| `digest` | The fingerprint of contents that are left out, because set-up makes them again |
| `shown` | The same of only the elements that arrays show, if they do not show all of the memory |
| `shape` | For the container of a graph, a hash of what leads to what. A member's key is `("member", position)` |
| `stale` | Something in that graph has changed, so an inner loop finds its members afresh |
| `pieces` | A large container of members: each changed piece's codes and other items |
| `length`, `graphs` | With `pieces`: their count, and each graph's record by its first code |
| `fixed` | What must be the same about a member, for it to be written in place |
"""

from __future__ import annotations

import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from rewriter import debug
from rewriter.cpython import frames, set_tables
from rewriter.cpython.switch import UNAVAILABLE
from rewriter.state import fingerprints, stable_ids
from rewriter.state.baseline import CHANGING, EMPTY_WHEN_FALSE, UNNAMED, Baseline, Node, is_address, may_be_id, read
from rewriter.state.builtin.code import LiveFrame, imported, shared_variables
from rewriter.state.builtin.external import Connection
from rewriter.state.copying import digest_all
from rewriter.state.graph_diff import GraphDiff
from rewriter.state.handler import Disposable, Memory, Parts, TypeHandler, Unsavable
from rewriter.state.plans import plan_for

Record = dict[str, Any]
_ABSENT = object()
_SPELLED_BYTES = 1 << 14
_SHOWN = (bool, int, float, str)


def is_change(record: Record) -> bool:
    """Tell whether a record has anything to write. Others only name or fingerprint an object of the baseline."""
    return not record.keys() <= {"at", "digest", "shown", "shape", "stale"}


@dataclass
class Difference:
    """The records, and what `snapshot` needs to know beside them."""

    records: list[Record] = field(default_factory=list)
    numbers: dict[Node, int] = field(default_factory=dict)
    seen: dict[int, tuple[Node, Any]] = field(default_factory=dict)
    """Every object that was reached, by id, and held so that no id is used twice."""
    memories: list[tuple[Node, Any]] = field(default_factory=list)
    """The objects whose bytes must be copied."""
    problems: list[tuple[Node, Any, str]] = field(default_factory=list)
    """What could not be saved, and why."""
    models: list[tuple[Node, Any]] = field(default_factory=list)
    ids: dict[int, int] = field(default_factory=dict)
    """The record of each object whose `id` stands among the keys and values."""


class DiffBuilder:
    """Walks the objects as they are now, beside the baseline's nodes. `run` returns the difference."""

    def __init__(
        self,
        baseline: Baseline,
        *,
        only_parts: bool = False,
        spell_out: int = 0,
        before_user_code: Callable[[], None] | None = None,
    ) -> None:
        """With `only_parts`, neither memory nor new objects are looked at.

        The parts of the first `spell_out` objects are saved even if unchanged, for a process whose baseline will not
        be made again exactly. `before_user_code` is called ahead of the first new object that may run some.
        """
        self.baseline, self._only_parts, self._spell_out = baseline, only_parts, spell_out
        self.result = Difference()
        self._before_user_code = before_user_code
        self._unsure: list[tuple[Node, Any, Memory]] = []
        self._addresses: list[int] = []
        self._constants: dict[int, Any] = {}
        """The functions and classes, by id, that have proved to be plain values."""
        self._handler_of, self._plain = baseline.context.handlers.of, baseline.context.handlers.plain
        self._waiting: deque[tuple[Node, Any, bool]] = deque()
        self.graphs = GraphDiff(self, for_storing=not only_parts)

    def run(self) -> Difference:
        self.graphs.reach_outsiders()
        outsiders, self._waiting = self._waiting, deque([(self.baseline.root, self.baseline.roots, False)])
        self._walk()
        self._waiting = outsiders
        self._walk()
        for address, code in self.baseline.graphs.search(set(self._addresses) - self.result.seen.keys()):
            self.result.ids[address] = self.number(self.graphs.member(code))
        self._walk()
        if not self._only_parts:
            self.graphs.note_stale()
        return self._finish()

    def _walk(self) -> None:
        while self._waiting or self.graphs.waiting:
            if not self._waiting:
                self.graphs.record(self.graphs.waiting.pop())
                continue
            node, obj, new = self._waiting.popleft()
            try:
                if not new:
                    self._compare(node, obj)
                elif not self._only_parts:
                    self._describe(node, obj)
                hidden = node.handler.unreadable(obj)
            except Unsavable as error:
                hidden = None if isinstance(error, Disposable) else str(error)
                if new:
                    self.record(node).clear()
                    self.record(node)["lost"] = True
            if hidden and (not node.handler.incidental or self._is_users(node)):
                self.result.problems.append((node, obj, hidden))
            if type(node.handler).weights is not TypeHandler.weights:
                self.result.models.append((node, obj))

    def _finish(self) -> Difference:
        answers = [handler.has_digest(obj, node.digest) for node, obj, handler in self._unsure]
        digests = iter(digest_all([each[1:] for each, same in zip(self._unsure, answers, strict=True) if same is None]))
        for (node, obj, _), same in zip(self._unsure, answers, strict=True):
            if same or (same is None and next(digests) == node.digest):
                self.record(node)["digest"] = node.digest
            else:
                self._save_memory(node, obj)
        # An object that the walk met before its graph has a node as well. Its bytes are saved once, by that node.
        once = {id(obj): node for node, obj in self.result.memories if not node.is_member}
        self.result.memories = [(n, obj) for n, obj in self.result.memories if once.setdefault(id(obj), n) is n]
        for address in self._addresses:
            if address in self.result.seen and address not in self.result.ids:
                self.result.ids[address] = self.number(self.result.seen[address][0])
        if not self._only_parts and not (frames.available() and set_tables.available()):
            self._name_approximations()
        return self.result

    def _name_approximations(self) -> None:
        """Name what is saved only roughly without `rewriter.cpython`. A generator's handler names it by itself."""
        reached, numbers = self.result.seen, self.result.numbers
        changed = {node: obj for node, obj in reached.values() if node in numbers and is_change(self.record(node))}
        running = [obj.frame.f_code for _, obj in reached.values() if type(obj) is LiveFrame]
        for node, obj in changed.items():
            if issubclass(node.cls, set) and not set_tables.available():
                # A library's sets of objects go by address, so nothing can depend on their order.
                if self._is_users(node) or (len(obj) > 1 and self._plain.issuperset(map(type, set.copy(obj)))):
                    self.result.problems.append((node, obj, f"the order of a set cannot be kept {UNAVAILABLE}"))
            elif node.cls is FunctionType and not frames.available():
                for name in shared_variables(obj, running):
                    cell = reached.get(id(obj.__closure__[obj.__code__.co_freevars.index(name)]))
                    if cell and cell[0] in numbers and "make" in self.record(cell[0]):
                        reason = f"it cannot go on sharing `{name}` with the function around it {UNAVAILABLE}"
                        self.result.problems.append((node, obj, reason))

    def _is_users(self, node: Node) -> bool:
        """Tell whether a variable holds the object, or an attribute of a project's class, containers aside."""
        while node.parent and node.parent.cls in fingerprints.CLASSES and not node.parent.is_scope():
            node = node.parent
        if node.parent is None or node.parent.is_scope():
            # Importing a module again opens its connections again.
            is_imported = node.parent in self.result.numbers and "make" in self.record(node.parent or node)
            return not (is_imported and isinstance(node.handler, Connection))
        owns, cls = self.baseline.context.project.owns_class, node.parent.cls
        if not isinstance(node.key, str) or node.key.startswith("@") or not owns(cls):
            return False
        # A private attribute may be that of a library's base class, unless the project's own methods name it.
        methods = (method for base in filter(owns, cls.__mro__) for method in vars(base).values())
        names = (method.__code__.co_names for method in methods if type(method) is FunctionType)
        return not node.key.startswith("_") or any(node.key in each for each in names)

    def record(self, node: Node) -> Record:
        return self.result.records[self.result.numbers.get(node) or self.number(node)]

    def number(self, node: Node) -> int:
        """Return the index of a node's record. One of the baseline gets it now, after those of its holders."""
        numbers, records = self.result.numbers, self.result.records
        if (known := numbers.get(node)) is not None:
            return known
        unnumbered = []
        step: Node | None = node
        while step is not None and step not in numbers:
            unnumbered.append(step)
            step = step.parent
        for step in reversed(unnumbered):
            numbers[step] = len(records)
            records.append({"at": (step.parent and numbers[step.parent], step.key, stable_ids.class_name(step.cls))})
            if type(step.key) is int and is_address(step.key):
                self._addresses.append(step.key)
        return numbers[node]

    def _reach(self, value: Any, holder: Node, key: Any) -> Any:
        """Return the node of a mutable object, which is then visited once; or a plain value as it is."""
        seen, address = self.result.seen, id(value)
        if address in seen:
            return seen[address][0]
        node, new = self.baseline.nodes.get(address), False
        if address in self.graphs.index and (node is None or node.is_member or node.get() is not value):
            node = self.graphs.member(self.graphs.index[address])
            seen[address] = (node, value)
            return node
        if node is not None and address in self.graphs.replaced:
            node = None
        if node is not None and node.cls in EMPTY_WHEN_FALSE and node.get() is value and not value:
            seen[address] = (node, value)
            if node.parts or node.fingerprint or node.graph:
                self._waiting.append((node, value, False))
            return node
        if node is None or node.get() is not value or not self._is_same(node, value):
            handler = self._handler_of(value)
            if handler is None:
                return value
            if self._before_user_code and self.baseline.context.handlers.runs_user_code(handler, type(value)):
                self._before_user_code()
                self._before_user_code = None
            node, new = Node(value, handler, holder, key), True
            self.result.numbers[node] = len(self.result.records)
            self.result.records.append({})
        seen[address] = (node, value)
        self._waiting.append((node, value, new))
        return node

    def _is_same(self, node: Node, obj: Any) -> bool:
        """Tell whether the baseline's object can be brought to its present state in place."""
        handler = node.handler
        try:
            if node.fixed is not None and handler.fixed(obj) != node.fixed:
                return False
            if node.graph or node.is_member or not handler.frozen:
                return True
            if not handler.ordered:  # A member that only this set holds is saved as a new one, so the set must be too.
                return all(part is not UNNAMED for part in node.parts.values())
            if node.fingerprint:
                return node.fingerprint.matches(obj)
            parts = read(handler, obj)
        except Unsavable:
            debug.swallowed()
            return True
        return parts.keys() == node.parts.keys() and all(
            _is_equal(self._reach(value, node, key), node.parts[key]) for key, value in parts.items()
        )

    def tokens(self, node: Node, parts: Parts, under: str | None = None) -> Parts:
        plain, reach = self._plain, self._reach
        for key, value in parts.items():
            if type(value) not in plain:
                parts[key] = reach(value, node, under or key)
        return parts

    def encode_parts(self, node: Node, parts: Parts, under: str | None = None) -> Parts:
        """Do `tokens` and `_encode` in one pass, in place."""
        plain, numbers, addresses = self._plain, self.result.numbers, self._addresses
        for key, value in parts.items():
            if type(key) is int and is_address(key):
                addresses.append(key)
            cls = type(value)
            if cls is int:
                if is_address(value):
                    addresses.append(value)
            elif cls not in plain and id(value) not in self._constants:
                token = self._reach(value, node, under or key)
                if type(token) is Node:
                    parts[key] = self._refer(token) if cls is tuple else [numbers.get(token) or self.number(token)]
                elif cls is not tuple:
                    self._constants[id(value)] = value
        return parts

    def _note_addresses(self, values: Iterable[Any]) -> None:
        self._addresses += [value for value in values if type(value) is int and is_address(value)]

    def _encode(self, tokens: Parts) -> Parts:
        self._note_addresses((*tokens, *tokens.values()))
        return {key: self._refer(token) if type(token) is Node else token for key, token in tokens.items()}

    def _refer(self, node: Node) -> Any:
        """A tuple has a node if an item's class was not yet known to be plain. Another process may give it none."""
        return node.get() if node.cls is tuple and self._handler_of(node.get()) is None else [self.number(node)]

    def _compare(self, node: Node, obj: Any) -> None:
        handler, before = node.handler, node.parts
        if node.graph in self.graphs.whole:
            self._write_whole(node, obj)
            self.record(node)["stale"] = True
            return
        if node.graph:
            self.graphs.reach(node.graph)
            return
        if node.fingerprint:
            if node.fingerprint.matches(obj):
                self.record(node)["digest"] = node.fingerprint.digest
            else:
                self._write_whole(node, obj)
            return
        if node.fixed is None:
            handler.fixed(obj)  # Raises for an object that could not be fingerprinted at the baseline either.
        if not self._only_parts and isinstance(handler, Memory):
            self._compare_memory(node, obj, handler)
        if not before and node.cls in fingerprints.CLASSES and len(obj) >= fingerprints.SMALLEST:
            self._write_whole(node, obj)
            return
        now = read(handler, obj)
        if self._spell_out <= 0 and self._follow_plan(node, now):
            return
        now = self.tokens(node, now)
        same_keys = list(now) == list(before)
        self._spell_out -= 1
        if self._spell_out >= 0 and not handler.frozen and handler.phase < 2 and now:
            before, same_keys = dict.fromkeys(before, _ABSENT), False
        if handler.frozen or (same_keys and all(map(operator.is_, now.values(), before.values()))):
            if not (self._only_parts or node in self.baseline.plans):
                self.baseline.plans[node] = plan_for(node)
            return
        changed = {key: token for key, token in now.items() if not _is_equal(token, before.get(key, _ABSENT))}
        if same_keys and not changed:
            return
        record = self.record(node)
        record["set"] = self._encode(changed if handler.ordered else now)
        record["was"] = {key: before[key] for key in changed if type(before.get(key)) in _SHOWN}
        if not same_keys:
            record["drop"] = [key for key in before if key not in now]
            self._note_addresses((*before, *now))
            if not node.is_scope():
                record["order"] = list(now)

    def _follow_plan(self, node: Node, parts: Parts) -> bool:
        """Walk on by what an earlier walk noted. Tell whether that shows the object to be unchanged."""
        plan = self.baseline.plans.get(node)
        if plan is None or not plan.holds(parts):
            return False
        self.result.seen.update(plan.seen)
        return all(self._reach(parts[key], node, key) is part for key, part in plan.others)

    def _compare_memory(self, node: Node, obj: Any, handler: Memory) -> None:
        spelled = self._spell_out > 0 and handler.size(obj) < _SPELLED_BYTES
        if node.digest == CHANGING or spelled:
            self._save_memory(node, obj)
        else:
            self._unsure.append((node, obj, handler))

    def _save_memory(self, node: Node, obj: Any) -> None:
        if node.digest != CHANGING:
            node.digest = CHANGING
            self.baseline.context.digests.set(obj, CHANGING)
        self.number(node)
        self.result.memories.append((node, obj))

    def _describe(self, node: Node, obj: Any) -> None:
        maker, arguments = node.handler.recipe(obj)
        if maker is imported and len(arguments) == 2 and (id_ := stable_ids.id_of(*arguments)):
            maker, arguments = stable_ids.find, (id_,)
        self._write_whole(node, obj)
        self.record(node)["make"] = list(self.encode_parts(node, dict(enumerate((maker, *arguments))), "@").values())
        if isinstance(node.handler, Memory):
            self.result.memories.append((node, obj))

    def write_member(self, node: Node) -> None:
        """Save all of a graph's member, since only a hash is known of what it was."""
        obj, handler = node.get(), node.handler
        self._write_whole(node, obj)
        if (fixed := handler.fixed(obj)) is not None:
            self.record(node)["fixed"] = fixed
        if isinstance(handler, Memory) and not self._only_parts:
            self.result.memories.append((node, obj))

    def _is_id(self, value: Any) -> bool:
        return may_be_id(value) and (value in self.baseline.nodes or any(self.baseline.graphs.search({value})))

    def _write_whole(self, node: Node, obj: Any) -> None:
        if node.cls in (list, dict, deque) and len(obj) >= fingerprints.SMALLEST:
            copy = obj.copy()  # First, since another thread may be changing it.
            if fingerprints.is_immutable_inside(copy) and not self._is_id(next(iter(copy), None)):
                self.record(node)["copy"] = copy
                return
            if self.graphs.write_listing(node, copy):
                return
        self.record(node)["all"] = self.encode_parts(node, read(node.handler, obj))


def _is_equal(token: Any, before: Any) -> bool:
    """Compare exactly: `==` would take 0 for 0.0, and -0.0 for either."""
    if token is before:
        return True
    if type(token) is not type(before) or type(token) is Node:
        return False
    if type(token) in (int, str, bytes) or (type(token) is tuple and {int}.issuperset(map(type, token + before))):
        return bool(token == before)
    return pickle.dumps(token) == pickle.dumps(before)
