"""Match objects by what they are where set-up puts them in another order in each process.

A checkpoint names an object by a path such as `body[3]`. If `body` was made from a set, that is another object in the
next process, and so is the variable that `for p in body` left behind. So a checkpoint also holds a *description* of
its baseline: a signature for each member of each list, and for each variable the object that it held. A restore first
puts the lists and variables back as they were described, and then every path leads where it did.

Both processes make the same survey. It names an object by its owner's attribute if it has one, and by a list or a
variable only failing that. A signature is such a name, or else a hash of the object's contents.

A description is a few tables by such names: `members` of lists, `variables`, and what may follow a list's order. That
is the containers that are its `companions`, the `indexes` that give each object a number, and the `offsets` of tensors
in a storage that they share.
"""

from __future__ import annotations

import marshal
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import xxhash

from rewriter import debug
from rewriter.state import stable_ids
from rewriter.state.baseline import Baseline, Description, Node, is_address
from rewriter.state.builtin.code import Cell, Class, Function, Scope
from rewriter.state.builtin.instances import attributes, blank
from rewriter.state.handler import LAYOUT, Inexact, Memory, Parts

_STRUCTURE, _VALUES, _BYTES = _DETAILS = range(3)
"""What a signature covers. More is added only while members cannot be told apart."""
_DEPTH, _VARIABLE_DEPTH = 8, 4
_LONG, _LONGEST = 256, 20_000
"""A long list, such as a dataset, is described only if its members have owners or one of them changes."""
_CLOCK = 1e9


def describe(baseline: Baseline, changed: Iterable[Node]) -> Description:
    """Return the description. It is made once, and again if something changes inside a long list that it left out."""
    if baseline.description is None:
        baseline.description = _Describing(baseline).run()
    left_out = {node for node, is_described in baseline.long_lists.items() if not is_described}
    if left_out and (needed := left_out.intersection(_ancestors(changed))):
        baseline.long_lists.update(dict.fromkeys(needed, True))
        baseline.description = _Describing(baseline).run()
    return baseline.description


def fit(baseline: Baseline, saved: Description, version: int) -> list[Node]:
    """Edit the baseline's nodes to fit another's description, and return them. The objects are left for `rearrange`."""
    fitting = _Fitting(baseline, saved, version)
    try:
        fitting.run()
    finally:
        if fitting.edited:
            baseline.rename()
    for node in fitting.edited if debug.enabled else ():
        debug.log(f"set-up gave `{node.path()}` another order, so it is put back as it was")
    return fitting.edited


def rearrange(baseline: Baseline, edited: list[Node]) -> None:
    """Write the edits into the objects. A tuple is replaced wherever it is held."""
    nodes, waiting = baseline.nodes, deque(edited)
    while waiting:
        node = waiting.popleft()
        if not node.handler.frozen:
            node.handler.write(node.get(), node.values())
        elif issubclass(node.cls, tuple):
            old = node.get()
            new = blank(node.cls, [part for key, part in node.values().items() if type(key) is int])
            attributes(new).update(attributes(old))
            nodes[id(new)] = nodes.pop(id(old))
            node.replace(new)
            holders = (baseline.root, *nodes.values())
            waiting += (
                each for each in holders if not each.graph and any(part is node for part in each.parts.values())
            )


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        while node.parent is not None and node.parent not in found:
            found.add(node := node.parent)
    return found


def _slots(node: Node) -> list[tuple[Any, ...]]:
    """Return the keys of each member of a list, or of a dictionary whose items go by position. Nothing for others."""
    parts = node.parts
    if (0, 0) in parts:
        return [((0, index), (1, index)) for index in range(len(parts) // 2) if (0, index) in parts]
    if 0 in parts and _has_items(node) and not hasattr(node.cls, "_fields"):
        count = sum(type(key) is not bytes for key in parts)
        return [(index,) for index in range(count)] if all(map(parts.__contains__, range(count))) else []
    return []


def _has_items(node: Node) -> bool:
    return node.handler.ordered and hasattr(node.cls, "__getitem__")


def _holds_variables(node: Node) -> bool:
    return isinstance(node.handler, (Scope, Cell))


def _hash(value: Any, seed: int = 0) -> int:
    """Hash a key or a plain value alike in every process. Addresses and readings of the clock count for nothing."""
    if type(value) is str:
        return xxhash.xxh3_64_intdigest(value.encode(errors="surrogatepass"), seed)
    if type(value) in (int, float) and value > _CLOCK:
        return seed
    try:
        return xxhash.xxh3_64_intdigest(marshal.dumps(value, 2), seed)
    except ValueError:
        debug.swallowed()
        return _hash(repr(value).partition(" at 0x")[0], seed)


class _Survey:
    """Names the baseline's objects, owners first. `meet` is called for each list before its members are named."""

    def __init__(self, baseline: Baseline, version: int = stable_ids.FIRST_VERSION) -> None:
        self.baseline, self.version = baseline, version
        self.names: dict[Node, int] = {}
        self.variables: dict[int, tuple[Node, Any]] = {}
        """The variables whose object may get its name from elsewhere."""
        self.lists: dict[Node, list[tuple[Any, ...]]] = {}
        self._owned: set[Node] = set()
        self._listed: set[Node] = set()
        self._waiting: list[Node] = []
        self._known_edges: dict[Node, list[tuple[Any, Node]]] = {}

    def wants(self, node: Node) -> bool:
        """Tell whether a long list is looked into."""
        raise NotImplementedError

    def meet(self, node: Node) -> None:
        raise NotImplementedError

    def digest(self, node: Node) -> str | None:
        return self.baseline.keep_entry_digests().get(node)

    def walk(self) -> None:
        root = self.baseline.root
        self._find_owners(root)
        self._name(root, 0)
        blocked: list[Node] = []
        while True:
            while True:
                count, waiting, blocked = len(self.names), [*blocked, *self._waiting], []
                self._waiting.clear()
                for node in waiting:
                    self._open(node) if self._is_ready(node) else blocked.append(node)
                if len(self.names) == count:
                    break
            # What is left has owners that own one another. Tensors are the likeliest leftovers, so they go last.
            held = [(name, scope.parts[key]) for name, (scope, key) in self.variables.items()]
            if unnamed := [each for each in held if each[1] not in self.names]:
                name, node = min(unnamed, key=lambda each: each[1].handler.weak)
                self._name(node, name)
            elif blocked:
                while blocked:
                    self._open(blocked.pop(0))
            else:
                return

    def _edges(self, node: Node) -> list[tuple[Any, Node]]:
        """Return the parts that have names of their own. For a list, note its slots.

        Most objects have one holder and no parts, as a layer's empty tables of hooks do. Nothing asks for their names.
        """
        if (edges := self._known_edges.get(node)) is not None:
            return edges
        parts = node.parts if node.handler.ordered and len(node.parts) <= _LONGEST else {}
        edges = [
            (key, part)
            for key, part in parts.items()
            if type(part) is Node and (part.parts or part.is_shared) and (type(key) is str or not is_address(key))
        ]
        may_be_list = 0 in parts or (0, 0) in parts
        holds_objects = may_be_list and any(type(parts[key]) is Node for key in parts if type(key) is not bytes)
        if holds_objects and (slots := _slots(node)):
            self.lists[node] = slots
            edges = [edge for edge in edges if type(edge[0]) is bytes]
        self._known_edges[node] = edges
        return edges

    def _members(self, node: Node) -> list[Node]:
        return [part for slot in self.lists[node] for key in slot if type(part := node.parts[key]) is Node]

    def _find_owners(self, root: Node) -> None:
        seen, waiting, owned = {root}, [root], self._owned
        for node in waiting:
            children = [child for _, child in self._edges(node)]
            for child in children if children and not _holds_variables(node) else ():
                # What an object's own parts say of it does not count, as when a layer points back at its model.
                if child not in owned and (child.parent is node or child not in seen or child not in node.lineage()):
                    owned.add(child)
            if node in self.lists and len(self.lists[node]) <= _LONG:
                self._listed.update(members := self._members(node))
                children += members
            for child in children:
                if child.parts and child not in seen:
                    seen.add(child)
                    waiting.append(child)

    def _name(self, start: Node, name: int) -> None:
        """Name an object and all that it owns."""
        names, waiting = self.names, [start]
        names[start] = name
        for node in waiting:
            edges = self._edges(node)
            is_scope = edges and _holds_variables(node)
            for key, child in edges:
                is_held = is_scope and (child in self._owned or child in self._listed)
                if is_held and not isinstance(child.handler, (Scope, Cell, Class, Function)):
                    self.variables[_hash(key, names[node])] = (node, key)
                elif child not in names:
                    names[child] = _hash(key, names[node])
                    if child.parts:
                        waiting.append(child)
            slots = self.lists.get(node)
            if slots and (len(slots) <= _LONG or self._members(node)[0] in self._owned or self.wants(node)):
                self._waiting.append(node)

    def _is_ready(self, node: Node) -> bool:
        return all(member in self.names or member not in self._owned for member in self._members(node))

    def _open(self, node: Node) -> None:
        if len(self.lists[node]) > 1:
            self.meet(node)
        for slot in self.lists[node]:
            for key in slot:
                if type(member := node.parts[key]) is Node and member not in self.names:
                    self._name(member, _hash(key, self.names[node]))

    def signatures(self, node: Node, detail: int) -> list[int]:
        sign = _Signer(self, detail, self.names).sign
        classes = [member.cls for member in self._members(node)]
        depth = 1 if len(set(classes)) == len(self.lists[node]) == len(classes) else _DEPTH
        # A dictionary's value adds nothing to a key that has a name.
        members = ([node.parts[key] for key in slot] for slot in self.lists[node])
        return [
            hash(tuple(sign(part, depth) for part in (each[:1] if _is_among(each[0], self.names) else each)))
            for each in members
        ]

    def contents(self, node: Node) -> int:
        return _Signer(self, _BYTES, {}).sign(node, _VARIABLE_DEPTH)

    def index(self, node: Node) -> dict[int, Any]:
        """For a dictionary from objects, or their ids, to whole numbers, return the key of each one's part by name."""
        parts, found = node.parts, {}
        for key, part in parts.items() if issubclass(node.cls, dict) else ():
            if type(key) is not bytes and not (type(key) is tuple and key[0] == 0):
                owner: Any = parts[0, key[1]] if type(key) is tuple else self.baseline.nodes.get(key)
                if type(part) is not int or is_address(part) or not _is_among(owner, self.names):
                    return {}
                found[self.names[owner]] = key
        return found


def _is_among(part: Any, names: dict[Node, int]) -> bool:
    return type(part) is Node and part in names


class _Signer:
    """Works out signatures at one level of detail."""

    def __init__(self, survey: _Survey, detail: int, names: dict[Node, int]) -> None:
        self._survey, self._detail, self._names = survey, detail, names
        self._known: dict[tuple[Node, int], int] = {}

    def sign(self, part: Any, depth: int) -> int:
        if type(part) is not Node:
            return _hash(part) if self._detail >= _VALUES else 0
        if part in self._names:
            return self._names[part]
        if not depth:
            return 0
        if (part, depth) not in self._known:
            self._known[part, depth] = self._contents(part, depth)
        return self._known[part, depth]

    def _contents(self, node: Node, depth: int) -> int:
        total = _hash(stable_ids.class_name(node.cls, self._survey.version)) + len(node.parts)
        if self._detail >= _VALUES and (node.fixed is not None or node.fingerprint):
            total += _hash(node.fingerprint.digest if node.fingerprint else node.fixed)
        if self._detail >= _VALUES and node.graph:
            total += _hash(node.graph.digest)
        if self._detail >= _VALUES and node.is_member:
            total += _hash(node.key)
        if self._detail >= _BYTES and isinstance(node.handler, Memory):
            total += _hash(self._survey.digest(node))
        if node.parts and node.handler.ordered and len(node.parts) <= _LONG and not node.is_scope():
            is_list = Node in map(type, node.parts.values()) and bool(_slots(node))  # Its own order may vary too.
            for key, part in node.parts.items():
                if type(part) is Node or self._detail >= _VALUES:
                    total += hash((0 if is_list else _hash(key), self.sign(part, depth - 1)))
        return hash(total)


def _ranks(node: Node) -> list[int]:
    """Return where a dictionary's keys, or a list's plain values, would stand if sorted. That tells nothing of them."""
    hashes = [_hash(each) for each in (node.parts.values() if _slots(node) else node.parts)]
    return sorted(range(len(hashes)), key=hashes.__getitem__)


def _is_companion(survey: _Survey, node: Node, lengths: set[int]) -> bool:
    """Tell whether a container may have been built from a list of one of these lengths: its sizes, its offsets."""
    return (
        node.cls in (list, dict)
        and not lengths.isdisjoint((len(node.parts), len(node.parts) - 1))
        and node not in survey.lists
        and not (node.graph or node.is_member)
        and (0, 0) not in node.parts
    )


def _is_slice(node: Node) -> bool:
    """Tell whether an object is one of several tensors over a storage, as weights in a flat buffer are."""
    return node.handler.weak and LAYOUT in node.parts and getattr(node.parts["@"], "is_shared", False)


class _Describing(_Survey):
    """The survey of the process that saves."""

    def __init__(self, baseline: Baseline) -> None:
        super().__init__(baseline)
        self._members_of: dict[int, list[bytes]] = {}
        self._lengths: set[int] = set()

    def wants(self, node: Node) -> bool:
        return self.baseline.long_lists.setdefault(node, False)

    def meet(self, node: Node) -> None:
        packed = self._members_of[self.names[node]] = []
        for detail in _DETAILS:
            signatures = self.signatures(node, detail)
            packed.append(array("q", signatures).tobytes())
            if len(set(signatures)) == len(signatures):
                break
        self._lengths.add(len(signatures))

    def run(self) -> Description:
        self.walk()
        held = {name: scope.parts[key] for name, (scope, key) in self.variables.items()}
        variables = {name: (self.names[n], self.contents(n)) for name, n in held.items() if self.names[n] != name}
        companions, indexes, offsets = {}, {}, {}
        for node, name in self.names.items():
            if _is_slice(node):
                offsets[name] = node.parts[LAYOUT]
            elif index := self.index(node):
                indexes[name] = {owner: node.parts[key] for owner, key in index.items()}
            elif node.parts and _is_companion(self, node, self._lengths):
                values = list(node.parts.values())
                are_numbers = all(type(value) in (bool, int, float) and value < _CLOCK for value in values)
                companions[name] = (_ranks(node), values if are_numbers else None)
        followers: Description = {"companions": companions, "indexes": indexes, "offsets": offsets}
        return {"members": self._members_of, "variables": variables, **followers}


class _Fitting(_Survey):
    """The survey of the process that restores. It edits the nodes to agree with the saved description."""

    def __init__(self, baseline: Baseline, saved: Description, version: int) -> None:
        super().__init__(baseline, version)
        self._saved = saved
        self.edited: list[Node] = []
        self._of_arrays: list[Node] = []
        """The edited lists of arrays that nothing else holds."""

    def wants(self, node: Node) -> bool:
        return self.names[node] in self._saved["members"]

    def digest(self, node: Node) -> str | None:
        digests = self.baseline.keep_entry_digests()
        if digests.get(node) is None and isinstance(node.handler, Memory) and (obj := node.get()) is not None:
            digests[node] = node.handler.digest(obj)
        return digests.get(node)

    def meet(self, node: Node) -> None:
        """Use the most detailed signatures by which the list has the same members as it had."""
        saved, slots = self._saved["members"].get(self.names[node], ()), self.lists[node]
        for detail in reversed(range(len(saved))):
            before = array("q", saved[detail]).tolist()
            if len(before) == len(slots) and Counter(before) == Counter(now := self.signatures(node, detail)):
                places = defaultdict[int, deque[tuple[Any, ...]]](deque)
                for slot, signature in zip(slots, now, strict=True):
                    places[signature].append(slot)
                moves = ((slot, places[signature].popleft()) for slot, signature in zip(slots, before, strict=True))
                if before != now:
                    moved = {key: node.parts[old] for move in moves for key, old in zip(*move, strict=True)}
                    self._edit(node, {**node.parts, **moved})
                    if all(member.handler.weak and member not in self.names for member in self._members(node)):
                        self._of_arrays.append(node)
                return

    def _edit(self, node: Node, parts: Parts) -> None:
        node.parts = parts
        self.edited.append(node)

    def run(self) -> None:
        self.walk()
        explained = {len(self.lists[node]) for node in self.edited if node not in self._of_arrays}
        for node in self._of_arrays:
            # Its arrays belong to the members of a set that no list stands for, and a set's order cannot be put back.
            if len(self.lists[node]) not in explained and (0, 0) not in node.parts:
                raise Inexact(f"`{node.path()}` was built in the order of a set, which is another in each process")
        lengths = {len(self.lists[node]) for node in self.edited}
        for node, name in self.names.items():
            if name in self._saved["indexes"]:
                self._fit_index(node, self._saved["indexes"][name])
            elif name in self._saved["companions"] and _is_companion(self, node, lengths):
                self._fit_companion(node, *self._saved["companions"][name])
            elif name in self._saved["offsets"] and _is_slice(node):
                before, now = self._saved["offsets"][name], node.parts[LAYOUT]
                if before != now and before[1:] == now[1:]:
                    self._edit(node, {**node.parts, LAYOUT: before})
        named = {name: node for node, name in self.names.items()}
        for variable, (name, contents) in self._saved["variables"].items():
            if variable in self.variables and name in named:
                scope, key = self.variables[variable]
                held, meant = scope.parts[key], named[name]
                # It may be the owner's attribute that varies, and then the contents show it.
                if held is not meant and (self.contents(meant) == contents or self.contents(held) != contents):
                    self._edit(scope, {**scope.parts, key: meant})

    def _fit_index(self, node: Node, numbers: dict[int, int]) -> None:
        """Where its objects came in another order, so did their numbers. Otherwise a change is the user's."""
        keys = self.index(node)
        if keys.keys() == numbers.keys() and (node in self.edited or list(keys) != list(numbers)):
            parts = {keys[owner]: number for owner, number in numbers.items()}
            self._edit(node, node.parts | parts if node in self.lists else parts | (node.parts | parts))

    def _fit_companion(self, node: Node, ranks: list[int], numbers: list[Any] | None) -> None:
        if len(ranks) != len(node.parts):
            return
        items = list(node.parts.items())
        moved = [items[source] for _, source in sorted(zip(ranks, _ranks(node), strict=True))]
        keys = node.parts if _slots(node) else [key for key, _ in moved]
        parts = dict(zip(keys, numbers or [value for _, value in moved], strict=True))
        if any(a[0] != b[0] or a[1] is not b[1] for a, b in zip(parts.items(), items, strict=True)):
            self._edit(node, parts)
