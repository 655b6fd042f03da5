"""Which of the project's functions a script can reach, and from where each is called."""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rewriter.source.scopes import Event, FunctionNode, Scope
from rewriter.source.signs import Context, Sign, read_sign
from rewriter.source.values import PARTIALS, Instance, Method, Value, Values
from rewriter.source.words import last_name, split, vocabulary, words_of

_PASSES = 4

# What these are given runs in another process or thread, or later: a loop around the call does not enclose it.
_LAUNCHERS = vocabulary(
    "Partial Process Thread apply_async cached_partial delayed imap imap_unordered map_async partial remote "
    "spawn start_processes starmap submit"
)
_COMPILERS = vocabulary("fori_loop function jit njit pjit pmap scan script while_loop")
_COMMANDS = vocabulary("automain callback command group main on")
# Names too common to say, alone, which class is meant.
_COMMON_METHODS = vocabulary(
    "__init__ add append apply backward close eval forward get load main reset run save start step train update"
)
_DOERS = vocabulary(
    "agent agents alg algo algorithm engine exp experiment learner policy runner solver task trainer worker"
)


@dataclass(frozen=True)
class Edge:
    event: Event
    callee: Scope
    encloses: bool = True
    # The constants that the call gives, or leaves to their defaults.
    constants: tuple[tuple[str, object], ...] = ()


@dataclass
class Body:
    signs: list[tuple[Event, Sign]] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)


class Graph:
    """The call graph of the project, from some starting scopes."""

    def __init__(self, values: Values, roots: list[Scope]) -> None:
        self.values, self.roots = values, roots
        self.bodies: dict[Scope, Body] = {}
        self.compiled: dict[Scope, str] = {}  # function: what traces it
        self._by_name: dict[str, list[Method]] = {}
        # What a parameter stands for is learnt from the calls, and may itself reveal more calls.
        for _ in range(_PASSES):
            self._learnt = False
            values.forget()
            self._walk()
            if not self._learnt:
                break

    def _walk(self) -> None:
        self.bodies = {}
        pending = list(self.roots)
        for scope in pending:
            if scope in self.bodies:
                continue
            body = self.bodies[scope] = Body()
            self._note_compiler(scope)
            is_script = scope is self.values.modules.entry
            for event in scope.events:
                if is_script or ("__name__", "__main__") not in event.guards:
                    self._read(event, scope, body)
            pending += [edge.callee for edge in body.edges]
            pending += [module for one in scope.imports for module in self.values.modules.run_by(one, scope.path)]
            if scope.module is self.values.modules.entry:
                pending += [
                    child for child in scope.children.values() if _COMMANDS & {*map(last_name, child.decorators)}
                ]

    def _read(self, event: Event, scope: Scope, body: Body) -> None:
        node = event.node
        callees = list(self._callees(node, scope)) if isinstance(node, ast.Call) else []
        sign = read_sign(Context(event, scope, self.values, is_own=any(sure for _, sure in callees)))
        if sign:
            body.signs.append((event, sign))
        if not isinstance(node, ast.Call) or (sign and sign.is_whole):
            return
        launches = last_name(node.func) in _LAUNCHERS
        is_search = sign is not None and sign.rule == "library-loop"  # Its objective may be a callable object.
        for callee, _ in callees:
            function = callee.function if isinstance(callee, Method) else callee
            body.edges.append(Edge(event, function, last_name(node.func) != "remote", self._bind(node, scope, callee)))
        for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
            is_made_here = isinstance(argument, ast.Call) and last_name(argument.func) not in (*PARTIALS, *_COMPILERS)
            if is_made_here and not is_search:
                continue
            for value in self.values.of(argument, scope):
                for passed in self._runs(value, "__call__") if launches or is_search else self._functions([value]):
                    function = passed.function if isinstance(passed, Method) else passed
                    if last_name(node.func) in PARTIALS and argument is node.args[0]:
                        self._bind(ast.Call(argument, node.args[1:], node.keywords), scope, passed)
                    elif compiler := self._compiler(node.func, scope):
                        self.compiled[function] = compiler
                    body.edges.append(Edge(event, function, encloses=not launches and not callees))

    def _callees(self, call: ast.Call, scope: Scope) -> Iterator[tuple[Scope | Method, bool]]:
        """Yield each function that the call may run, and whether that is known or only guessed from its name."""
        found = self.values.of(call.func, scope)
        for value in found:
            for callee in self._runs(value, "__call__", "forward", "call"):
                yield callee, True
        if isinstance(call.func, ast.Attribute):
            if call.func.attr == "start":
                for value in self.values.of(call.func.value, scope):
                    yield from ((run, True) for run in self._runs(value, "run") if isinstance(value, Instance))
            if not found:
                yield from ((method, False) for method in self._guess(call, call.func))

    def _runs(self, value: Value, *call_methods: str) -> list[Scope | Method]:
        if isinstance(value, Scope) and value.is_class:
            value, call_methods = Instance(value), ("__init__",)
        if isinstance(value, Instance):
            return self._functions(one for name in call_methods for one in self.values.attribute(value, name))
        return self._functions([value])

    @staticmethod
    def _functions(values: Iterable[Value]) -> list[Scope | Method]:
        return [one for one in values if isinstance(one, Method) or (isinstance(one, Scope) and not one.is_class)]

    def _guess(self, call: ast.Call, func: ast.Attribute) -> list[Method]:
        """With the receiver unknown, take the project's methods of that name which could accept the call."""
        name, said = func.attr, words_of(func.value) - {"self"}
        if name not in self._method_names:
            return []
        if name not in self._by_name:
            found = (one for cls in self._classes for one in self.values.attribute(Instance(cls), name))
            self._by_name[name] = [one for one in found if isinstance(one, Method)]
        methods = [method for method in self._by_name[name] if _accepts(method.function, call)]
        trains_on_data = name == "train" and any(
            not isinstance(argument, ast.Constant) and not split(last_name(argument)) & {"mode", "train", "training"}
            for argument in (*call.args, *(keyword.value for keyword in call.keywords))
        )
        if name not in _COMMON_METHODS or said & _DOERS or trains_on_data:
            return methods
        return [] if name == "train" else [method for method in methods if said & split(method.receiver.cls.name)]

    @functools.cached_property
    def _classes(self) -> list[Scope]:
        return [scope for module in self.values.modules.imported for scope in module.descendants() if scope.is_class]

    @functools.cached_property
    def _method_names(self) -> frozenset[str]:
        return frozenset(child.name for cls in self._classes for child in cls.children.values())

    def _bind(self, call: ast.Call, scope: Scope, callee: Scope | Method) -> tuple[tuple[str, object], ...]:
        """Record what the call passes, and return the parameters that it leaves constant."""
        function = callee.function if isinstance(callee, Method) else callee
        names = function.parameters
        if isinstance(callee, Method):
            is_super = isinstance(call.func, ast.Attribute) and last_name(call.func.value) == "super"
            callers = self.values.arguments.get((scope, scope.parameters[0])) if is_super and scope.owner else None
            for receiver in list(callers or [callee.receiver]):
                self._pass(function, names[0], receiver)
            names = names[1:]
        given = dict(zip(names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords if k.arg in names}
        for name, argument in given.items():
            if name and not isinstance(argument, ast.Constant):
                self._pass(function, name, (argument, scope))
        if _has_stars(call):
            return ()
        effective = (_defaults(function) | given).items()
        return tuple(
            (name, value.value)
            for name, value in effective
            if name and isinstance(value, ast.Constant) and name not in function.names
        )

    def _pass(self, function: Scope, name: str, argument: tuple[ast.expr, Scope] | Instance) -> None:
        known = self.values.arguments.setdefault((function, name), {})
        if argument not in known:
            known[argument] = None
            self._learnt = self._learnt or self.values.has_read(function, name)

    def _note_compiler(self, function: Scope) -> None:
        for decorator in function.decorators:
            if isinstance(decorator, ast.Call):
                is_partial = last_name(decorator.func) == "partial" and decorator.args
                decorator = decorator.args[0] if is_partial else decorator.func
            if function.parent and (compiler := self._compiler(decorator, function.parent)):
                self.compiled[function] = compiler

    def _compiler(self, node: ast.expr, scope: Scope) -> str | None:
        origins = self.values.origins(node, scope)
        found = (origin for origin in origins if origin.rpartition(".")[2] in _COMPILERS)
        return next((origin.replace("tensorflow.", "tf.") for origin in found), None)


def _has_stars(call: ast.Call) -> bool:
    return any(isinstance(argument, ast.Starred) for argument in call.args) or any(not k.arg for k in call.keywords)


def _defaults(function: Scope) -> dict[str | None, ast.expr]:
    assert isinstance(function.node, FunctionNode)
    spec = function.node.args
    positional = zip(reversed([*spec.posonlyargs, *spec.args]), reversed(spec.defaults), strict=False)
    pairs = [*positional, *zip(spec.kwonlyargs, spec.kw_defaults, strict=True)]
    return {arg.arg: default for arg, default in pairs if default}


def _accepts(method: Scope, call: ast.Call) -> bool:
    assert isinstance(method.node, FunctionNode)
    if _has_stars(call) or method.node.args.vararg or method.node.args.kwarg:
        return True
    names = method.parameters[1:]
    given = {*names[: len(call.args)], *(keyword.arg for keyword in call.keywords)}
    return len(call.args) <= len(names) and given <= {*names} <= given | {*_defaults(method)}
