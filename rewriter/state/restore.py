"""Write a saved difference into the objects that set-up has made again."""

from __future__ import annotations

import contextlib
import functools
import pickle
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from rewriter import debug
from rewriter.cpython import switch
from rewriter.errors import DetrainError
from rewriter.messages import Progress, stop, told
from rewriter.state import fingerprints, graph_restore, matching, stable_ids
from rewriter.state.baseline import CHANGING, MEMBER, Baseline, Node, step_to
from rewriter.state.builtin.code import empty_cell
from rewriter.state.builtin.containers import SET_TABLE
from rewriter.state.builtin.iterators import CYCLE_INDEX, unstarted
from rewriter.state.chunk_restore import remainders, write_chunks
from rewriter.state.copying import address_of, allocate, move
from rewriter.state.diff import DiffBuilder, Record, is_change
from rewriter.state.handler import External, Inexact, Memory, Parts, TypeHandler, view_memory
from rewriter.state.snapshot import VERSION
from rewriter.store import ChunkedTensor, Tensor

_LOST = object()
_UNMADE = object()
_NEWER = "the checkpoint holds state from a newer release; upgrade detrain-rewrite"


def load(objects: bytes) -> dict[str, Any]:
    """Unpickle a snapshot's records and global state."""
    try:
        saved: dict[str, Any] = stable_ids.loads(objects)
    except stable_ids.UnknownId:
        raise stop(_NEWER) from None
    except Exception as error:
        raise Inexact(f"its objects cannot be loaded: {error!r}") from error
    if saved["version"] > VERSION:
        raise stop(_NEWER)
    return saved


class Restoration:
    """One snapshot on its way into a baseline's objects. Nothing of the script's is touched before `apply`."""

    def __init__(self, baseline: Baseline, objects: bytes, tensors: Sequence[Tensor | ChunkedTensor]) -> None:
        self.baseline, self._context = baseline, baseline.context
        saved = self._prepare(self._context.project.relocation.forward(load(objects)))
        self._records: list[Record] = saved["records"]
        self._version: int = saved["version"]
        self._global_state: dict[str, Any] = saved["ambient"]
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self._ids: dict[int, int] = saved.get("ids", {})
        self._context.handlers.wait_for_devices()
        if saved.get("cpython", True) != switch.is_on():
            self._refuse_other_setting()
        if not saved.get("graphs"):
            baseline.do_without_graphs()
        baseline.keep_entry_digests()
        self._moved = matching.fit(baseline, saved["description"], self._version) if "description" in saved else []
        self._nodes = self._find_nodes()
        names = {node: self._records[number].get("tensor") for number, node in self._nodes.items()}
        self.overwritten = {node: self._tensors[name] for node, name in names.items() if name}
        """The baseline's arrays that the snapshot holds, whole or in part."""
        self._remainders = remainders(baseline, self.overwritten.items())
        graph_restore.check(self._records, self._nodes)
        graphs = graph_restore.with_key("shape", self._records, self._nodes)
        self._undo = graph_restore.Undo(baseline, graphs.values())
        self._members_of = functools.cache(lambda number: list(graphs[number].members()))
        self._stale = set(graph_restore.with_key("stale", self._records, self._nodes).values())
        self._alive = [node.get() for node in baseline.nodes.values()]
        self._objects: list[Any] = []
        self._advanced: dict[int, Any] = {}
        self._skipped: Collection[int] = ()
        self._left_out: set[int] = set()

    def _prepare(self, saved: dict[str, Any]) -> dict[str, Any]:
        return saved

    def _refuse_other_setting(self) -> None:
        """Iterators, cells and sets may have other parts with `rewriter.cpython` than without. The rest is the same."""
        for record in self._records:
            if (
                ("at" in record and record["at"][2] in ("generator", "cell", "cycle"))
                or any(maker is unstarted or maker is empty_cell for maker in record.get("make", ())[:1])
                or any(key in record.get(parts, ()) for parts in ("set", "all") for key in (SET_TABLE, CYCLE_INDEX))
            ):
                raise stop(
                    "the checkpoint holds an iterator, a closure or a set that can only be restored as it was saved; "
                    f"resume with DETRAIN_CPYTHON={int(not switch.is_on())} on the same Python, "
                    "or start again with DETRAIN_RESUME=never"
                )

    def differing(self) -> list[Node]:
        """Return the arrays and large containers that the snapshot leaves out, and that set-up has made otherwise."""
        found: dict[Node, str | None] = {}
        for number, node in self._nodes.items():
            digest = self._records[number].get("digest")
            if digest is not None:
                if isinstance(node.handler, Memory):
                    node.digest = node.handler.digest(node.get())
                    self._context.digests.set(node.get(), node.digest)
                whole = node.fingerprint or node.graph
                if digest != (whole or node).digest and not self._has_moved(node, digest):
                    found[node] = self._records[number].get("shown")
        visible = self.baseline.visible_digests(node for node, digest in found.items() if digest)
        found |= {node: None for node, remainder in self._remainders.items() if not remainder.is_as_saved}
        return [node for node, digest in found.items() if not digest or digest != visible.get(node)]

    def has_saved_shape(self, node: Node) -> bool:
        """Tell whether a graph differs from the saved one in nothing but its values."""
        shapes = (self._records[number].get("shape") for number, each in self._nodes.items() if each is node)
        return node.graph is not None and node.graph.shape in shapes

    def _has_moved(self, node: Node, digest: str) -> bool:
        """Tell whether a large container differs only in that its paths lead to this machine's folders."""
        if node.graph:
            return digest in node.graph.digests_after(self._context.project.relocation.backward)
        earlier = self._context.project.relocation.backward(node.get()) if node.fingerprint else ()
        return digest in map(fingerprints.digest_of, earlier)

    def overridden(self) -> Iterator[tuple[str, object]]:
        """Yield the name and value of each thing that set-up now gives otherwise, and that the snapshot replaces."""
        for number, node in self._nodes.items():
            record = self._records[number]
            for key, was in record.get("was", {}).items():
                now = node.parts.get(key, was)
                if type(now) is not Node and now != was and not (isinstance(now, float) and now > 1e9):  # A clock.
                    name = key if node.is_scope() else f"{node.path()}{step_to(node, key)}"
                    yield name, now

    def left_out(self) -> list[str]:
        """After `apply`, name the objects that the restored state should point to, and that set-up has not made."""
        names, waiting = set(), list(self._left_out)
        while waiting:
            record = self._records[number := waiting.pop()]
            if "at" in record:
                names.add(self._name(number))
            elif "make" in record:  # One with neither could not be saved or need not be, which the save dealt with.
                waiting += (other for other in _made_from(record) if self._objects[other] is _LOST)
        return sorted(names)

    def apply(self, move_iterator: Callable[[], None] | None = None, skipped: Collection[int] = ()) -> None:
        """Write everything but the objects whose ids are `skipped`, which also stay in the roots.

        `move_iterator` runs the script's code, so it sees a restored state, and what it does to that is undone.
        """
        self._skipped, self.baseline.graphs.stale = skipped, self._stale
        try:
            matching.rearrange(self.baseline, self._moved)
            if self._before_restore():
                self.reset()
            writes = self._write(only_settled=move_iterator is not None, drain=False)
            behind = [write for write in writes if write[2].needs_advance(write[1], write[3])]
            if move_iterator or behind:
                self._keep_remainders()
                self._undo.keep()
                with contextlib.redirect_stdout(None):  # A logging generator would print its lines again.
                    self._advance(writes, move_iterator)
                self.reset()
                for _, obj, handler, parts in self._write():
                    if handler.needs_advance(obj, parts):
                        raise Inexact(f"a {type(obj).__name__} was moved past its saved place")
            else:
                for _, obj, handler, parts in writes:
                    if handler.one_way:
                        handler.write(obj, parts)
            self._context.wait_for_tasks()
            self._context.write_global_state(self._global_state)
        except (Inexact, DetrainError):
            raise
        except Exception as error:
            raise Inexact(f"writing it back raised {told(error)}") from error
        finally:
            for remainder in self._remainders.values():
                remainder.close()

    def _keep_remainders(self) -> None:
        for remainder in self._remainders.values():
            remainder.keep()

    def _before_restore(self) -> bool:
        """Call the handlers' hook of that name, and tell whether any ran the script's code."""
        ran = False
        with contextlib.redirect_stdout(None):
            for number, node in self._nodes.items():
                if (
                    type(node.handler).before_restore is not TypeHandler.before_restore
                    and id(node.get()) not in self._skipped
                ):
                    self._keep_remainders()
                    changed = self._records[number].get("set", {})
                    ran |= node.handler.before_restore(
                        node.get(), {key: new for key, new in changed.items() if type(new) is not list}
                    )
        return ran

    def _find_nodes(self) -> dict[int, Node]:
        """Follow each record's path in this process's baseline. Raise if a changed object is not there."""
        nodes: dict[int, Node] = {}
        missing = [number for number, record in enumerate(self._records) if "at" in record]
        while True:  # A key may be the `id` of an object that is found later.
            for number in missing:
                if node := self._follow(number, nodes):
                    nodes[number] = node
            before, missing = missing, [number for number in missing if number not in nodes]
            if missing == before or not self._ids:
                break
        for number in filter(self._must_be_found, missing):
            raise Inexact(f"set-up no longer makes the {self._records[number]['at'][2]} `{self._name(number)}`")
        return dict(sorted(nodes.items()))

    def _follow(self, number: int, nodes: dict[int, Node]) -> Node | None:
        """Take the last step of a record's path, given the `nodes` that have been found so far."""
        holder, key, name = self._records[number]["at"]
        if key in self._ids:
            key = id(nodes[self._ids[key]].get()) if self._ids[key] in nodes else None
        node = self.baseline.root if holder is None else holder in nodes and nodes[holder].parts.get(key)
        if holder in nodes and type(key) is tuple and key[0] == MEMBER:
            node = graph_restore.find_member(self.baseline, nodes[holder], self._records[holder], key[1])
        return node if type(node) is Node and self._is_named(node.cls, name) and node.get() is not None else None

    def _must_be_found(self, number: int) -> bool:
        return is_change(self._records[number])

    def _is_named(self, cls: type, name: str) -> bool:
        """Earlier states hold the names of our own classes, some of which have changed since."""
        return stable_ids.class_name(cls) == name or (
            self._version < stable_ids.FIRST_VERSION and stable_ids.is_ours(cls)
        )

    def _name(self, number: int) -> str:
        keys = []
        while (place := self._records[number]["at"])[0] is not None:
            number = place[0]
            keys.append(str(place[1]))
        return ".".join(keys[-2::-1] or keys)

    def _write(self, only_settled: bool = False, drain: bool = True) -> list[tuple[int, Any, TypeHandler, Parts]]:
        """Make the new objects, and write every record. Return the writes, for `_advance`."""
        self._objects = [_UNMADE] * len(self._records)
        for number, record in enumerate(self._records):
            if "make" not in record:
                self._objects[number] = self._nodes[number].get() if number in self._nodes else _LOST
        for number, obj in self._advanced.items():
            self._objects[number] = obj
        writes, memories = [], []
        for number, record in enumerate(self._records):
            obj = self._make(number)
            if obj is _LOST or not is_change(record) or id(obj) in self._skipped:
                continue
            node = self._nodes.get(number)
            handler = node.handler if node else self._context.handlers.of(obj)
            if handler is None:
                continue
            if isinstance(handler, Memory):
                memories.append((record, node, obj, handler))
            if (parts := self._parts(record, node, obj, handler)) is not None:
                if obj is self.baseline.roots:
                    parts |= {key: root for key, root in obj.items() if id(root) in self._skipped}
                writes.append((number, obj, handler, parts))
        self._fill_all(memories)
        writes.sort(key=lambda write: write[2].order(write[3]))
        for _, obj, handler, parts in writes:
            # Replay needs the iterators, and whatever holds them, where the baseline left them.
            if only_settled and (hasattr(type(obj), "__next__") or obj is self.baseline.roots):
                continue
            if (drain or not handler.one_way) and not handler.needs_advance(obj, parts):
                handler.write(obj, parts)
        return writes

    def _advance(
        self, writes: list[tuple[int, Any, TypeHandler, Parts]], move_iterator: Callable[[], None] | None
    ) -> None:
        """Run the code that moves what cannot simply be written: the loop's iterator, then each handler's `advance`."""
        if move_iterator:
            move_iterator()
        # Inner things first: a generator may draw from one that it holds. The walk found those later.
        for number, obj, handler, parts in sorted(writes, key=lambda write: (write[2].phase, -write[0])):
            if handler.needs_advance(obj, parts):
                debug.log(f"a {type(obj).__name__} cannot be written where it is, so it is run to its saved place")
                handler.advance(obj, parts)
                handler.write(obj, parts)
                self._advanced[number] = obj
                if handler.holds_others:
                    self._advanced |= {write[0]: write[1] for write in writes if _can_be_rewritten(*write[1:])}
        if self._advanced:  # What was advanced may hold new tensors out of our sight, as DDP's reducer does.
            self._advanced |= {number: obj for number, obj, handler, _ in writes if handler.weak}
            handler_of = self._context.handlers.of
            self._advanced |= {
                number: obj for number, obj in enumerate(self._objects) if isinstance(handler_of(obj), Memory)
            }

    def reset(self) -> None:
        """Undo what the script's code did meanwhile to objects that the snapshot has no word on."""
        self._context.wait_for_tasks()
        patched = {node for number, node in self._nodes.items() if is_change(self._records[number])}
        self._undo.write(patched)
        found = DiffBuilder(self.baseline, only_parts=True).run()
        for node, number in found.numbers.items():
            record = found.records[number]
            if (
                "at" in record
                and "set" in record
                and node not in patched
                and node.handler.phase < 2
                and node.handler.ordered
            ):
                node.handler.write(node.get(), node.values())

    def _make(self, wanted: int) -> Any:
        """Make a new object, after those that its recipe names. A chain of them may be longer than the stack."""
        objects, waiting = self._objects, [wanted]
        while waiting:
            number = waiting[-1]
            record = self._records[number]
            if objects[number] is not _UNMADE:
                waiting.pop()
                continue
            needed = _made_from(record)
            if unmade := [other for other in needed if objects[other] is _UNMADE]:
                if len(waiting) > 2 * len(objects):
                    raise Inexact("some objects can only be made from one another")
                waiting += unmade
                continue
            maker, *arguments = (objects[value[0]] if type(value) is list else value for value in record["make"])
            if any(objects[other] is _LOST for other in needed):
                objects[number] = _LOST
            else:
                objects[number] = (stable_ids.loads if maker is pickle.loads else maker)(*arguments)
                if "lender" in record:
                    objects[number] = self._borrow(objects[number], arguments, *record["lender"])
        return objects[wanted]

    def _borrow(self, blank: Any, arguments: list[Any], lender: int, offset: int, size: int) -> Any:
        owner = self._objects[lender]
        handler, lending = self._context.handlers.of(blank), self._context.handlers.of(owner)
        assert isinstance(handler, Memory) and isinstance(lending, Memory)
        return handler.borrow(view_memory((lending.address(owner) or 0) + offset, size, owner), *arguments)

    def _fill_all(self, memories: list[tuple[Record, Node | None, Any, Memory]]) -> None:
        with Progress("restoring the checkpoint") as progress:
            progress.total = sum(handler.size(obj) for record, _, obj, handler in memories if "tensor" in record)
            move([piece for each in memories for piece in self._fill(*each, progress.advance)], progress.advance)

    def _fill(
        self, record: Record, node: Node | None, obj: Any, handler: Memory, advance: Callable[[int], None]
    ) -> list[tuple[int, int, int]]:
        """Write an object's bytes, or return the piece for `move` to copy."""
        tensor = (
            self._tensors[record["tensor"]]
            if "tensor" in record
            else Tensor("", "U8", (), memoryview(record.get("bytes", b"")))
        )
        size = len(tensor.data) if isinstance(tensor, Tensor) else tensor.layout.size
        if not size:
            return []
        if size != handler.size(obj):
            raise Inexact(f"`{node.path() if node else 'an array'}` no longer has the size that it had")
        if node:
            node.digest = CHANGING
            self._context.digests.set(obj, CHANGING)
        address = handler.address(obj)
        if isinstance(tensor, ChunkedTensor):
            data = view_memory(address, size) if address else allocate(size)
            if node in self._remainders:
                self._remainders[node].put_back()
            write_chunks(tensor, data, advance)
            self._context.chunker.note_restored(tensor, data)
            if not address:
                handler.put(obj, data)
            return []
        if address is None:
            handler.put(obj, tensor.data)
        elif tensor.data.readonly:
            view_memory(address, size)[:] = tensor.data
        else:
            return [(address, address_of(tensor.data), size)]
        advance(size)
        return []

    def _parts(self, record: Record, node: Node | None, obj: Any, handler: TypeHandler) -> Parts | None:
        """Return all the parts that an object is to have, or None to leave it as it is."""
        if "copy" in record:
            return handler.read(record["copy"])
        if "pieces" in record:
            return graph_restore.listed_parts(
                record,
                obj,
                node,
                self._members_of,
                lambda others: self._parts({"all": others}, None, obj, handler) or {},
            )
        if "all" not in record and "set" not in record:
            return None
        if self._ids:
            record = self._with_new_ids(record)
        parts = node.values() if node and "set" in record else {}
        for key in record.get("drop", ()):
            parts.pop(key, None)
        for key, value in record["set" if "set" in record else "all"].items():
            found = self._make(value[0]) if type(value) is list else value
            if found is not _LOST:
                parts[key] = found
            elif node is None and isinstance(obj, types.ModuleType) and key in vars(obj):
                parts[key] = vars(obj)[key]  # Importing it again has made this again.
            else:
                self._left_out.add(value[0])
                if not handler.ordered:
                    return None
                if not isinstance(key, (str, bytes)) or isinstance(obj, dict):
                    parts.setdefault(key, None)  # The others keep their places.
        if "order" in record:
            parts = {**{key: parts[key] for key in record["order"] if key in parts}, **parts}
        return parts

    def _with_new_ids(self, record: Record) -> Record:
        """Replace the `id` that an object had, as a key or a value, by the one that it has now."""

        def new(value: Any) -> Any:
            found = self._make(self._ids[value]) if type(value) is int and value in self._ids else _LOST
            return value if found is _LOST else id(found)

        keys: Record = {name: list(map(new, record[name])) for name in ("drop", "order") if name in record}
        name = "set" if "set" in record else "all"
        return {**keys, name: {new(key): new(value) for key, value in record[name].items()}}


def _can_be_rewritten(obj: Any, handler: TypeHandler, parts: Parts) -> bool:
    """Tell whether a second `write` undoes whatever has been done to the object since the first."""
    if type(obj) is types.GeneratorType:  # One that is dropped would also run its `finally`.
        return not handler.needs_advance(obj, parts)
    return isinstance(handler, External) or (handler.phase == 0 and not handler.frozen)


def _made_from(record: Record) -> list[int]:
    """Return the numbers of the records whose objects a new object's recipe needs."""
    return [value[0] for value in record["make"] if type(value) is list] + list(record.get("lender", ()))[:1]


def restore(baseline: Baseline, objects: bytes, tensors: Sequence[Tensor | ChunkedTensor]) -> None:
    """Check and write a snapshot in one go."""
    restoration = Restoration(baseline, objects, tensors)
    if differing := restoration.differing():
        raise Inexact(f"`{differing[0].path()}` is not what it was")
    restoration.apply()
    baseline.fingerprint()
