"""One pass over a module, to list each scope's names, calls and loops."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from rewriter.script.nodes import children
from rewriter.source.words import chain, last_name

LoopNode = ast.For | ast.AsyncFor | ast.While
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# A name that must be true (value `...`), or equal to a constant, for a statement to run.
Guard = tuple[str, object]


class Imported(NamedTuple):
    module: str
    level: int = 0
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Assigned:
    """An expression that gives a name its value. With `position`, one item of the tuple that it yields."""

    value: ast.expr
    scope: Scope
    position: int | None = None
    iterated: bool = False
    is_item: bool = False  # it is stored into the name's container, which stays the same object


@dataclass(eq=False)
class Loop:
    node: LoopNode
    scope: Scope
    parent: Loop | None


class Event(NamedTuple):
    """A call, or arithmetic that could be an update, with where it stands."""

    node: ast.Call | ast.AugAssign | ast.BinOp
    loop: Loop | None
    guards: tuple[Guard, ...]
    statement: ast.stmt | None
    in_f_string: bool


@dataclass(eq=False)
class Scope:
    """A module, a class body, or a function."""

    node: ast.Module | ast.ClassDef | FunctionNode
    path: Path
    parent: Scope | None = None
    names: dict[str, list[Assigned | Imported | Scope]] = field(default_factory=dict)
    attributes: dict[str, list[Assigned]] = field(default_factory=dict)  # of a class: what `self.x` is given
    additions: dict[str, list[ast.expr]] = field(default_factory=dict)  # what `x += ...` and `x[i] *= ...` bring in
    imports: list[Imported] = field(default_factory=list)
    children: dict[ast.AST, Scope] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    branches: list[ast.If] = field(default_factory=list)
    returns: list[ast.expr] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    shared: set[str] = field(default_factory=set)  # declared global or nonlocal
    is_generator: bool = False

    @property
    def name(self) -> str:
        return str(getattr(self.node, "name", "<lambda>" if self.parent else self.path.name))

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def module(self) -> Scope:
        return self.parent.module if self.parent else self

    @property
    def owner(self) -> Scope | None:
        """The class of which this is a method that takes `self` or `cls`."""
        static = any(last_name(decorator) == "staticmethod" for decorator in self.decorators)
        return self.parent if self.parent and self.parent.is_class and self.parameters and not static else None

    @property
    def decorators(self) -> list[ast.expr]:
        return list(getattr(self.node, "decorator_list", ()))

    def descendants(self) -> list[Scope]:
        found = [self]
        for scope in found:
            found += scope.children.values()
        return found


class _Place(NamedTuple):
    scope: Scope
    loop: Loop | None = None
    guards: tuple[Guard, ...] = ()
    statement: ast.stmt | None = None
    in_f_string: bool = False


def index_module(tree: ast.Module, path: Path) -> Scope:
    module = Scope(tree, path)
    pending: list[tuple[ast.AST, _Place]] = [(tree, _Place(module))]
    while pending:
        node, place = pending.pop()
        if isinstance(node, ast.Attribute):  # most nodes are of these three kinds, and hold nothing to record
            pending.append((node.value, place))
            continue
        if node.__class__ in (ast.Name, ast.Constant):
            continue
        if isinstance(node, ast.stmt):
            place = _Place(place.scope, place.loop, place.guards, node)
        _record(node, place)
        pending += reversed(_parts(node, place))
    return module


def _parts(node: ast.AST, place: _Place) -> list[tuple[ast.AST, _Place]]:
    scope = place.scope
    if isinstance(node, FunctionNode | ast.ClassDef):
        inner = scope.children[node] = Scope(node, scope.path, scope)
        if not isinstance(node, ast.Lambda):
            scope.names.setdefault(node.name, []).append(inner)
        if not isinstance(node, ast.ClassDef):
            inner.parameters = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
        if isinstance(node, ast.Lambda):
            inner.returns.append(node.body)
            return [(node.body, _Place(inner))]
        return [(statement, _Place(inner)) for statement in node.body]
    if isinstance(node, LoopNode):
        scope.loops.append(Loop(node, scope, place.loop))
        inside = place._replace(loop=scope.loops[-1])
        head = (node.test, inside) if isinstance(node, ast.While) else (node.iter, place)
        return [head, *((part, inside) for part in node.body), *((part, place) for part in node.orelse)]
    if isinstance(node, ast.If):
        inside = place._replace(guards=place.guards + _guards(node.test))
        return [(node.test, place), *((part, inside) for part in node.body), *((part, place) for part in node.orelse)]
    if isinstance(node, ast.JoinedStr):
        place = place._replace(in_f_string=True)
    return [(child, place) for child in children(node)]


def _guards(test: ast.expr) -> tuple[Guard, ...]:
    match test:
        case ast.Name(id=name) | ast.Compare(ast.Name(id=name), [ast.IsNot()], [ast.Constant(value=None)]):
            return ((name, ...),)
        case ast.Compare(ast.Name(id=name), [ast.Eq()], [ast.Constant(value=value)]):
            return ((name, value),)
        case ast.BoolOp(ast.And(), parts):
            return tuple(guard for part in parts for guard in _guards(part))
    return ()


def _record(node: ast.AST, place: _Place) -> None:
    scope = place.scope
    if isinstance(node, ast.Call) or (
        isinstance(node, ast.AugAssign | ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)
    ):
        scope.events.append(Event(node, place.loop, place.guards, place.statement, place.in_f_string))
    match node:
        case ast.Call(ast.Attribute(holder, "append" | "extend" | "add" | "insert"), [*_, value]):
            _bind(holder, Assigned(value, scope), rebinds=False)
        case ast.Assign(targets, value):
            for target in targets:
                _bind(target, Assigned(value, scope))
        case ast.AugAssign(target, _, value):
            scope.additions.setdefault(".".join(chain(target)), []).append(value)
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
            _bind(target, Assigned(value, scope))
        case ast.withitem(value, ast.expr() as target):
            _bind(target, Assigned(value, scope))
        case ast.For(target, value) | ast.comprehension(target, value):
            _bind(target, Assigned(value, scope, iterated=True))
        case ast.If():
            scope.branches.append(node)
        case ast.Return(ast.expr() as value):
            scope.returns.append(value)
        case ast.Yield() | ast.YieldFrom():
            scope.is_generator = True
        case ast.Global(names) | ast.Nonlocal(names):
            scope.shared.update(names)
        case ast.Import(aliases):
            for alias in aliases:
                top = alias.name.partition(".")[0]
                scope.imports.append(Imported(alias.name))
                scope.names.setdefault(alias.asname or top, []).append(Imported(alias.name if alias.asname else top))
        case ast.ImportFrom(module, aliases, level):
            for alias in aliases:
                scope.imports.append(Imported(module or "", level, alias.name))
                scope.names.setdefault(alias.asname or alias.name, []).append(scope.imports[-1])


def _bind(target: ast.expr, given: Assigned, rebinds: bool = True) -> None:
    """A container stands for its items, so storing into `x[k]` gives `x` one more value."""
    scope, given = given.scope, given if rebinds else replace(given, is_item=True)
    match target:
        case ast.Name(id=name):
            while scope.parent and (name in scope.shared or not (rebinds or name in (*scope.names, *scope.parameters))):
                scope = scope.parent
            scope.names.setdefault(name, []).append(given)
        case ast.Attribute(ast.Name(id=holder), name) if scope.owner and holder == scope.parameters[0]:
            scope.owner.attributes.setdefault(name, []).append(given)
        case ast.Subscript(value=holder):
            _bind(holder, given, rebinds=False)
        case ast.Tuple(items) | ast.List(items):
            for position, item in enumerate(items):
                _bind(item, _item_of(given, position, len(items)), rebinds)


def _item_of(given: Assigned, position: int, count: int) -> Assigned:
    match given.value:
        case ast.Tuple(parts) | ast.List(parts) if len(parts) == count and not given.iterated:
            return Assigned(parts[position], given.scope)
        case ast.Call(func, parts) if len(parts) == count and last_name(func) in ("zip", "prepare", "setup"):
            return Assigned(parts[position], given.scope, iterated=given.iterated)
        case ast.Call(ast.Name(id="enumerate"), [items, *_]):
            return Assigned(items if position else ast.Constant(0), given.scope, iterated=True)
    return Assigned(given.value, given.scope, position, given.iterated)
