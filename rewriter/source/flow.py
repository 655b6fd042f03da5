"""How a value depends on one variable, and whether a variable outlives a step. Neither goes by names."""

import ast
import builtins
import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from rewriter.script.nodes import children, walk
from rewriter.source.scopes import Assigned, Loop, Scope
from rewriter.source.values import Method, Values
from rewriter.source.words import chain, last_name, vocabulary

Place = tuple[str, ...]
"""A variable and the attributes that lead from it to an array, with no indexes: `self.table` for `self.table[s][a]`."""

_VIEWS = vocabulary("T at data iat iloc loc value")
_SHAPE = vocabulary("device dtype empty_like full_like len ndim ones_like shape size zeros_like")
_PRODUCTS = vocabulary("bmm dot einsum inner kron matmul mm mul multiply mv outer polyval tensordot vdot")
_DERIVATIVES = vocabulary("filter_grad filter_value_and_grad grad gradient value_and_grad")
_AUTODIFF = ("autograd", "equinox", "flax", "jax", "mlx", "tensorflow", "torch")
MODEL_METHODS = vocabulary("__call__ call forward")
_MOST_DEPTH = 60
_MOST_BINDINGS = 12
_MOST_CALLERS = 3


class Use(enum.Flag):
    """What has happened to the variable on the way to a value. A gradient step shows the first four, in this order."""

    NONE = 0
    READ = enum.auto()
    WEIGHED = enum.auto()
    """It was multiplied with data, as in a prediction."""
    COMPARED = enum.auto()
    """That product went into a sum, a test or a function, as in an error."""
    SCALED = enum.auto()
    """That result was multiplied again."""
    DERIVATIVE = enum.auto()
    """The value comes from automatic differentiation, of whatever variable."""


def place_of(node: ast.expr) -> Place:
    if isinstance(node, ast.Call):
        return ()
    names = chain(node)
    return (*names[:1], *(name for name in names[1:] if name not in _VIEWS))


def indexes_of(node: ast.expr) -> list[ast.expr]:
    """`s` and `a`, for `table[s][a]` and for `table[s, a]`."""
    found: list[ast.expr] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Subscript):
            found[:0] = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        node = node.value
    return found


def variables_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {part.id for node in nodes for part in walk(node) if isinstance(part, ast.Name)}


def lines_of(loop: Loop | None) -> range | None:
    return range(loop.node.lineno, (loop.node.end_lineno or 0) + 1) if loop else None


def bindings(name: str, scope: Scope, lines: range | None) -> list[Assigned]:
    """Return what these lines give a name: only the first few, so that a very long script is still read quickly."""
    given = (one for one in scope.names.get(name, ()) if isinstance(one, Assigned))
    within = (one for one in given if lines is None or getattr(one.value, "lineno", 0) in lines)
    return list(itertools.islice(within, _MOST_BINDINGS))


def fresh_values(name: str, scope: Scope, lines: range | None) -> list[Assigned]:
    """Return the assignments that owe nothing to what the name held before."""
    given = bindings(name, scope, lines)
    return [one for one in given if not one.is_item and name not in variables_in([one.value])]


def unalias(node: ast.expr, scope: Scope, lines: range | None) -> ast.expr:
    """Return `table[s, a]` for `old`, if `old = table[s, a]` is all that these lines give it."""
    for _ in range(_MOST_CALLERS):
        given = bindings(node.id, scope, lines) if isinstance(node, ast.Name) else []
        if len(given) != 1 or given[0].is_item or given[0].iterated or given[0].position is not None:
            break
        node = given[0].value
    return node


def outlives_a_step(node: ast.expr, scope: Scope, values: Values, callers: int = _MOST_CALLERS) -> bool:
    """Tell whether the nearest loop, here or in a caller, finds in this variable what its last turn left there."""
    if not (place := place_of(node)):
        return False
    around = [loop for loop in scope.loops if node.lineno in (lines_of(loop) or ())]
    for given in fresh_values(place[0], scope, lines_of(around[-1]) if around else None):
        source = place_of(given.value)
        # A part of something else lives as long as that does. A loop's own item is new in each turn.
        if given.iterated and len(around) > 1 and not source:
            return isinstance(given.value, ast.List | ast.Tuple | ast.BinOp)
        if given.iterated and len(around) == 1 and not scope.parent:
            return False
        return callers > 0 and outlives_a_step(given.value, scope, values, callers - 1)
    if around or place[0] not in scope.parameters or (scope.owner and place[0] == scope.parameters[0]):
        return True
    passed = [one for one in values.arguments.get((scope, place[0]), ()) if isinstance(one, tuple)]
    return callers > 0 and any(outlives_a_step(*one, values, callers - 1) for one in passed)


@dataclass
class Flow:
    """Follows values back through the assignments on some lines, and into the project's functions. Order is ignored.

    A model, or any call that cannot be followed, ends the trail: what is fed to one is an input, and not a weight.
    """

    place: Place
    scope: Scope
    values: Values
    lines: range | None = None
    depth: int = 0
    known: dict[str, Use] = field(default_factory=dict)
    reads: list[ast.expr] = field(default_factory=list)
    """Where the variable was read."""
    entered: set[Scope] = field(default_factory=set)

    def of(self, *nodes: ast.AST) -> Use:
        use = Use.NONE
        self.depth += 1
        for node in nodes if self.depth < _MOST_DEPTH else ():
            use |= self._of(node)
        self.depth -= 1
        return use

    def _of(self, node: ast.AST) -> Use:
        match node:
            case ast.Attribute() | ast.Call() if last_name(node) in _SHAPE:
                return Use.NONE
            case ast.Attribute(_, "grad"):
                return Use.DERIVATIVE
            case ast.Name() | ast.Attribute() | ast.Subscript() if self._is_place(node):
                self.reads.append(node)
                return Use.READ
            case ast.Call(ast.Attribute(table, "get"), [key, *_]) if self._is_place(table):
                self.reads.append(ast.Subscript(table, key))
                return Use.READ
            case ast.Name(name):
                return self._of_name(name)
            case ast.Attribute(ast.Name(holder), name) if self.scope.owner and holder == self.scope.parameters[0]:
                return self._of_attribute(name)
            case ast.BinOp(left, ast.Mult() | ast.MatMult(), right):
                return self._product([left, right])
            case ast.BinOp(base, ast.Pow(), _):
                return self._product([base, base])
            case ast.BinOp(left, ast.Div(), right):
                return self._product([left, ast.Constant(1)]) | self.of(right)
            case ast.BinOp() | ast.Compare():
                return _compared(self.of(*children(node)))
            case ast.Call():
                return self._of_call(node)
        return self.of(*children(node))

    def _is_place(self, node: ast.expr) -> bool:
        return bool(self.place) and place_of(node)[: len(self.place)] == self.place

    def _of_name(self, name: str) -> Use:
        if name not in self.known:
            self.known[name] = Use.NONE  # Ends cycles.
            given = [one.value for one in bindings(name, self.scope, self.lines)]
            added = (one for one in self.scope.additions.get(name, ()) if not self.lines or one.lineno in self.lines)
            self.known[name] = self.of(*given, *itertools.islice(added, _MOST_BINDINGS))
        return self.known[name]

    def _of_attribute(self, name: str) -> Use:
        """One method often leaves a prediction or a gradient on `self` for another."""
        assert self.scope.owner
        if (key := f".{name}") not in self.known:
            self.known[key] = Use.NONE
            for given in self.scope.owner.attributes.get(name, ()):
                if given.scope is self.scope:
                    self.known[key] |= self.of(given.value)
                elif given.scope.name != "__init__":
                    self.known[key] |= self._inside(given.scope, self.place, {}, [given.value])
        return self.known[key]

    def _product(self, factors: list[ast.expr]) -> Use:
        uses = [self.of(factor) for factor in factors]
        use = Use.NONE
        for index, one in enumerate(uses):
            others = factors[:index] + factors[index + 1 :]
            if Use.READ in one and not all(map(self._is_constant, others)):
                one |= Use.WEIGHED
            use |= one | Use.SCALED if Use.COMPARED in one else one
        return use

    def _is_constant(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name):
            given = bindings(node.id, self.scope, None) or bindings(node.id, self.scope.module, None)
            return bool(given) and all(isinstance(one.value, ast.Constant) and not one.iterated for one in given)
        return not variables_in([node])

    def _of_call(self, call: ast.Call) -> Use:
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if self._differentiates(call.func):
            return Use.DERIVATIVE
        callees = self.values.of(call.func, self.scope)
        own = [one for one in callees if isinstance(one, Method) or (isinstance(one, Scope) and not one.is_class)]
        if own:
            return self._of_own_call(call, own[0])
        name, held = last_name(call.func), self.of(*receiver)
        is_function = any(isinstance(one, str) and "(" not in one for one in callees)
        if name in _PRODUCTS:
            return self._product(arguments if is_function else [*receiver, *arguments])
        if is_function or Use.READ in held or (not receiver and not callees and hasattr(builtins, name)):
            return _compared(held | self.of(*arguments))
        return held & Use.DERIVATIVE

    def _differentiates(self, function: ast.expr) -> bool:
        """It may be `tape.gradient`, `jax.grad(f)`, or a name for `jax.jit(jax.grad(f))`."""
        spelled = [function]
        if isinstance(function, ast.Name):
            scopes = {self.scope, self.scope.module}
            spelled += [one.value for scope in scopes for one in bindings(function.id, scope, None)]
        parts = (part for one in spelled for part in walk(one) if isinstance(part, ast.Name | ast.Attribute))
        return any(
            origin.startswith(_AUTODIFF)
            for part in parts
            if last_name(part) in _DERIVATIVES
            for origin in self.values.origins(part, self.scope)
        )

    def _of_own_call(self, call: ast.Call, callee: object) -> Use:
        function = callee.function if isinstance(callee, Method) else callee
        assert isinstance(function, Scope)
        given = [*call.args]
        if isinstance(callee, Method):
            given.insert(0, call.func.value if isinstance(call.func, ast.Attribute) else call.func)
        passed = dict(zip(function.parameters, given, strict=False)) | {k.arg: k.value for k in call.keywords if k.arg}
        # The callee knows the variable by a parameter that leads to it, or else as a global.
        place = () if self.place[:1] and self.place[0] in (*function.names, *function.parameters) else self.place
        for name, argument in passed.items():
            if (start := place_of(argument)) and not indexes_of(argument) and self.place[: len(start)] == start:
                place = (name, *self.place[len(start) :])
        if function.owner and function.name in MODEL_METHODS and place[:1] != (function.parameters[0],):
            return Use.NONE
        return self._inside(function, place, {name: self.of(one) for name, one in passed.items()}, function.returns)

    def _inside(self, function: Scope, place: Place, known: dict[str, Use], nodes: list[ast.expr]) -> Use:
        if function in self.entered or len(self.entered) > _MOST_CALLERS:
            return Use.NONE
        entered = {*self.entered, function}
        return Flow(place, function, self.values, None, self.depth, known, self.reads, entered).of(*nodes)


def _compared(use: Use) -> Use:
    return use | Use.COMPARED if Use.WEIGHED in use else use
