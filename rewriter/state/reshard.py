"""Restore a snapshot that was taken on another number of ranks.

Each new rank restores the snapshot of one old rank, its *donor*, as any resume would. It leaves out what belongs to
the donor's place among the ranks: shards, and positions in the data. The handlers then put those together from the
notes of all the old ranks. See `shares`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import xxhash

from rewriter import debug
from rewriter.messages import told
from rewriter.state import shares, stable_ids
from rewriter.state.baseline import Baseline, Node, is_address, outermost_models, step_to
from rewriter.state.diff import Record, is_change
from rewriter.state.handler import Inexact
from rewriter.state.restore import Restoration, load
from rewriter.state.shares import ITEMS, PROBLEM, STREAM, WRAPS, Piece
from rewriter.store import LoopSnapshot

_CLOCK = 1e9
Variable = tuple[str, str]
"""A root, such as a module or a frame, and a name in it."""


class OldRank:
    """What one rank of the checkpoint saved of one loop."""

    def __init__(self, snapshot: LoopSnapshot) -> None:
        self.saved = load(snapshot.objects)
        self.records: list[Record] = self.saved["records"]
        self.notes = shares.read(self.saved, snapshot)
        self._noted = {note.number: note.values for note in self.notes.values()}
        self._digests = shares.tensor_digests(snapshot)
        self._parts: dict[int | None, dict[Any, Any]] = {}
        for number, record in enumerate(self.records):
            if "at" in record:
                self._parts.setdefault(record["at"][0], {})[record["at"][1]] = [number]
        self.streams: set[Variable] = set()
        """The variables that lead to a generator which the loop has moved."""
        self.variables = {
            (root, name): self._contents((root, name), value)
            for root, [scope] in self._parts.get(self._parts[None][""][0], {}).items()
            if root.startswith(("@frame", "@module"))
            for name, value in self._changes(scope).items()
        }
        """A digest of what has changed under each variable, apart from what the handlers reshard."""

    def _changes(self, number: int) -> dict[Any, Any]:
        """Return a record's parts, without those that only point to an object which has another path."""
        record = self.records[number]
        written = (record.get("set") or record.get("all") or {}).items()
        own = {key: part for key, part in written if type(part) is not list or "at" not in self.records[part[0]]}
        return self._parts.get(number, {}) | own

    def _contents(self, variable: Variable, value: Any) -> str:
        digest, waiting, seen = xxhash.xxh3_64(), [value], set()
        for part in waiting:
            if type(part) is not list:
                is_clock = is_address(part) or (type(part) is float and part > _CLOCK)
                digest.update(b"" if is_clock else stable_ids.dumps(part))
            elif (number := part[0]) not in seen:
                seen.add(number)
                record, noted = self.records[number], self._noted.get(number, {})
                if STREAM in noted and is_change(record):
                    self.streams.add(variable)
                if STREAM in noted or not noted:
                    memory = shares.digest_in(record, self._digests) if is_change(record) else None
                    waiting += (memory, record.get("copy") and tuple(record["copy"]), *self._changes(number).values())
                    for codes, others in record.get("pieces", {}).values():
                        waiting += (codes, *others.values())
                    waiting += (each for each in record.get("make", ())[1:] if type(each) is str)  # A file's name.
        return digest.hexdigest()


class Resharding(Restoration):
    """The donor's snapshot on its way into this rank's objects. Nothing of the script's is touched before `apply`.

    With `is_own`, this rank has the donor's number, so it must make all the objects that the donor changed.
    """

    def __init__(self, baseline: Baseline, snapshots: list[LoopSnapshot], donor: int, *, is_own: bool) -> None:
        self.old = [OldRank(snapshot) for snapshot in snapshots]
        self._donor, self._is_own = self.old[donor], is_own
        self._anchors: dict[int, Node] = {}
        """The objects whose path led through a wrapper that set-up no longer makes."""
        self._wrappers: set[int] = set()
        self._wraps = {note.number: note.values[WRAPS] for note in self._donor.notes.values() if WRAPS in note.values}
        self._closed: set[int] = set()
        self.places: dict[int, int] = {}
        """After `apply`, for each source of samples by its `id`, how many of its items count as given."""
        self.afterwards: list[Callable[[], None]] = []
        baseline.fingerprint()  # So that the next capture finds all that the handlers write.
        super().__init__(baseline, snapshots[donor].objects, snapshots[donor].tensors)
        self._leave_out_shares()

    def _prepare(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved["description"]["offsets"] = {}  # A slice of a shard now lies elsewhere, and rightly so.
        return saved

    @property
    def global_state(self) -> dict[str, Any]:
        """What `apply` will write. The caller may edit it."""
        return self._global_state

    # Finding the objects.

    def _follow(self, number: int, nodes: dict[int, Node]) -> Node | None:
        if number in self._anchors:
            return self._anchors[number]
        holder, key, name = self._records[number]["at"]
        node = nodes[holder].parts.get(key) if holder in nodes and holder not in self._wrappers else None
        if type(node) is Node and not self._is_named(node.cls, name) and node.get() is not None:
            if (inner := (node.handler.share(node.get()) or {}).get(WRAPS)) is not None:
                found = self.baseline.node_of(inner)
                return found if found and self._is_named(found.cls, name) else None
            if number in self._wraps and self._unwrap(number, node):
                return node
        return None if holder in self._wrappers else super()._follow(number, nodes)

    def _unwrap(self, wrapper: int, model: Node) -> bool:
        """Take a model for the one that the donor had inside a wrapper. False if it is of another class."""
        inner, weights = self._wraps[wrapper]
        if "at" not in self._records[inner] or not self._is_named(model.cls, self._records[inner]["at"][2]):
            return False
        self._wrappers.add(wrapper)
        self._anchors[inner] = model
        for name, memory in shares.memories_of(model.handler, model.get()).items():
            node, number = self.baseline.node_of(memory), weights.get(name)
            if node and node.parent and number is not None and "at" in self._records[number]:
                self._anchors[number], tensor = node, self._records[number]["at"][0]
                if self._is_named(node.parent.cls, self._records[tensor]["at"][2]):
                    self._anchors[tensor] = node.parent
        return True

    def _must_be_found(self, number: int) -> bool:
        return False  # Only `_leave_out_shares` can tell.

    def _leave_out_shares(self) -> None:
        """Drop the changes that belong to the donor's place among the ranks. Raise if any other has no object."""
        notes = self._donor.saved["shares"]["notes"].values()
        shards = {place[0] for _, _, pieces in notes for place in pieces.values() if place[5] is not None}
        ranked = {number: node.handler.ranked_parts(node.get()) for number, node in self._nodes.items()}
        noted = {note.number for note in self._donor.notes.values() if _is_dispensable(note.values)}
        dropped = set(self._wrappers)
        for number, record in enumerate(self._records):
            if "at" not in record:
                continue
            holder, key, name = record["at"]
            is_missing = number not in self._nodes
            is_left = holder in dropped or key in ranked.get(holder, ()) or (is_missing and number in noted)
            if number in dropped or number in shards or (is_left and number not in self._anchors):
                dropped.add(number)
                self._records[number] = {"at": record["at"]}
            elif is_missing and is_change(record) and self._is_own:
                raise Inexact(f"set-up no longer makes the {name} `{self._name(number)}`")
            elif keys := ranked.get(number):
                for table in record.keys() & {"set", "was"}:
                    record[table] = {key: part for key, part in record[table].items() if key not in keys}
                if record.keys() == {"at", "set", "was"} and not record["set"]:
                    self._records[number] = {"at": record["at"]}
        if lost := next((number for number in shards if number in dropped and self._lacks_holder(number)), None):
            raise Inexact(f"set-up no longer makes the shards of `{self._name(lost)}`")

    def _lacks_holder(self, memory: int) -> bool:
        notes = self._donor.saved["shares"]["notes"].values()
        holders = [number for number, _, pieces in notes if any(place[0] == memory for place in pieces.values())]
        return any("at" in self._records[number] and number not in self._nodes for number in holders)

    @staticmethod
    def _pieces(values: dict[str, Any]) -> dict[str, Piece]:
        return {key: value for key, value in values.items() if type(value) is Piece}

    # Checking.

    def _shares(self) -> Iterator[tuple[str, int, list[dict[str, Any]]]]:
        """Yield each object's path, its record, and the old ranks' notes with the donor's first, in a common order."""
        for path, (number, _) in sorted(self._donor.notes.items()):
            node = self._nodes.get(number)
            if not (node and id(node.get()) in self._closed):
                ranks = [self._donor, *(rank for rank in self.old if rank is not self._donor)]
                yield path, number, [rank.notes[path].values for rank in ranks if path in rank.notes]

    def pass_over(self, sources: Collection[int]) -> None:
        """Leave the sources of samples with these ids where they are: they have not moved, or never will again."""
        self._closed.update(sources)

    def items_given(self) -> dict[int, int]:
        """Return how many items each source of samples in the baseline had given, by its `id`."""
        notes = (note for note in self._donor.notes.values() if ITEMS in note.values and note.number in self._nodes)
        return {id(self._nodes[note.number].get()): note.values[ITEMS] for note in notes}

    def check(self) -> None:
        """Raise `Inexact` if it is clear by now that the handlers cannot do their part."""
        for path, number, notes in self._shares():
            node = self._nodes.get(number)
            problem = next((note[PROBLEM] for note in notes if PROBLEM in note), None)
            if problem := problem or (node and node.handler.reshard_problem(node.get(), notes)):
                raise Inexact(problem)
            for key, piece in self._pieces(notes[0]).items():
                copies = [note[key] for note in notes if key in note]
                is_trained = piece.whole is None and any(copy.data is not None for copy in copies)
                if is_trained and not piece.is_summand and len({copy.digest for copy in copies}) > 1:
                    name = node.path() if node else path
                    raise Inexact(f"the ranks trained different values of `{name}`, which are no shards of one tensor")
        for variable in self._donor.streams:
            if len(self.old) == 1 or variable in self.uneven():
                raise Inexact(f"only the generator in `{variable[1]}` knows which samples each rank has yet to see")

    def uneven(self) -> list[Variable]:
        """Return the variables that the loop changed otherwise on each old rank, and that no handler reshards."""
        known = self._donor.variables.items()
        return [name for name, own in known if any(rank.variables.get(name, own) != own for rank in self.old)]

    def counters(self) -> dict[str, tuple[int, int]]:
        """Return each whole number that the loop has moved, as it began on the donor and as it begins here."""
        found = {}
        for number, node in self._nodes.items():
            for key, was in self._records[number].get("was", {}).items():
                now = node.parts.get(key)
                if type(was) is int and type(now) is int and max(was, now) < _CLOCK:
                    found[str(key) if node.is_scope() else f"{node.path()}{step_to(node, key)}"] = was, now
        return found

    def keep(self, nodes: Collection[Node]) -> None:
        """Leave these objects as set-up made them."""
        for number, node in self._nodes.items():
            if node in nodes:
                self._records[number] = {"at": self._records[number]["at"]}

    def common_weights(self) -> set[Node]:
        """Return the nodes of the memory of the weights that every old rank had alike."""
        outermost = outermost_models(self.baseline.nodes.values())
        memories = {id(each) for node in outermost for each in shares.memories_of(node.handler, node.get()).values()}
        digests = [{record.get("digest") for record in rank.records} for rank in self.old]
        return {
            node
            for number, node in self._nodes.items()
            if id(node.get()) in memories and all(self._records[number].get("digest") in each for each in digests)
        }

    # Writing.

    def left_out(self) -> list[str]:
        return []  # What is missing and matters has been refused.

    def apply(self, move_iterator: Callable[[], None] | None = None, skipped: Collection[int] = ()) -> None:
        super().apply(move_iterator, skipped)
        for step in self.afterwards:
            step()
        problems = []
        for path, number, notes in self._shares():
            obj = self._make(number)
            try:
                if (handler := self._context.handlers.of(obj)) and (place := handler.reshard(obj, notes)) is not None:
                    self.places[id(obj)] = place
            except Exception as error:  # The rest must run all the same: the other ranks may wait in a collective.
                debug.swallowed()
                name = self._nodes[number].path() if number in self._nodes else path
                problems.append(f"`{name}` {error if isinstance(error, Inexact) else f'raised {told(error)}'}")
        if problems:
            raise Inexact(problems[0])


def _is_dispensable(values: dict[str, Any]) -> bool:
    """Tell whether the script may do without such an object on another number of ranks, as without a sampler."""
    return not (values.keys() & {ITEMS, STREAM} or any(type(value) is Piece for value in values.values()))
