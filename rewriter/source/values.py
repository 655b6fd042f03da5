"""What an expression may stand for: a rough reading that ignores order, and lets a container stand for its items."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rewriter.source.modules import Modules
from rewriter.source.scopes import Assigned, FunctionNode, Imported, Scope
from rewriter.source.words import last_name, vocabulary


@dataclass(frozen=True)
class Instance:
    cls: Scope


@dataclass(frozen=True)
class Method:
    function: Scope
    receiver: Instance


# A Scope is a function or a class, and a Path is one of the project's modules. A str is something of a library's,
# spelled as it was reached: "torch.optim.Adam().step".
Value = Scope | Instance | Method | Path | str
Found = tuple[Value, ...]

_MAX_VALUES = 64
_MAX_DEPTH = 40
_MAX_DOTS = 10

# Calls that give back what they were given, as far as its methods go.
_RETURN_ARGUMENT = vocabulary(
    "DataParallel DistributedDataParallel FullyShardedDataParallel ModuleDict ModuleList compile copy deepcopy dict "
    "enumerate iter list next prepare prepare_model reversed setup setup_module sorted tuple unwrap_model"
)
_RETURN_RECEIVER = vocabulary("copy cpu cuda double eval float get half items pop requires_grad_ to values")
PARTIALS = vocabulary("Partial cached_partial partial")
_RUN_ARGUMENT = vocabulary("experimental_run experimental_run_v2 run step submit")
_RETURN_ANYTHING = vocabulary("import_module instantiate load loads locate")


def _merge(groups: Iterable[Iterable[Value]]) -> Found:
    values = [value for group in groups for value in group]
    return tuple(values if len(values) < 2 else dict.fromkeys(values))[:_MAX_VALUES]


class Values:
    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.arguments: dict[tuple[Scope, str], dict[tuple[ast.expr, Scope] | Instance, None]] = {}
        self._known: dict[object, Found] = {}
        self._lineages: dict[Scope, list[Scope | str]] = {}
        self._depth = 0

    def forget(self) -> None:
        """Start afresh, now that more is known of the arguments that functions get."""
        self._known.clear()

    def has_read(self, scope: Scope, name: str) -> bool:
        return (scope, name) in self._known

    def of(self, node: ast.expr, scope: Scope, position: int | None = None) -> Found:
        key = (node, position)
        if key not in self._known:
            if self._depth > _MAX_DEPTH:
                return ()
            self._known[key] = ()  # ends cycles
            self._depth += 1
            self._known[key] = self._evaluate(node, scope, position)
            self._depth -= 1
        return self._known[key]

    def origins(self, node: ast.expr, scope: Scope) -> list[str]:
        """The libraries' things that an expression is, or derives from."""
        found = []
        for value in self.of(node, scope):
            if isinstance(value, str):
                found.append(value)
            elif isinstance(value, Instance):
                found += [f"{base}()" for base in self.lineage(value.cls) if isinstance(base, str)]
        return found

    def lineage(self, cls: Scope) -> list[Scope | str]:
        if cls not in self._lineages:
            line = self._lineages[cls] = [cls]
            assert isinstance(cls.node, ast.ClassDef) and cls.parent
            for base in _merge(self.of(base, cls.parent) for base in cls.node.bases):
                if isinstance(base, str):
                    line.append(base)
                elif isinstance(base, Scope) and base.is_class:
                    line += [ancestor for ancestor in self.lineage(base) if ancestor not in line]
        return self._lineages[cls]

    def attribute(self, holder: Value, name: str, *, after: Scope | None = None) -> Found:
        if isinstance(holder, str):
            return (f"{holder}.{name}",) if holder.count(".") < _MAX_DOTS else ()
        if isinstance(holder, Path):
            module = self.modules.load(holder)
            child = self.modules.inside(holder, name) if holder.suffix != ".py" else None
            return _merge([self._name(name, module) if module else (), [child] if child else []])
        cls = holder.cls if isinstance(holder, Instance) else holder
        if not isinstance(cls, Scope) or not cls.is_class:
            return (holder,) if name in ("remote", "apply") else ()
        lineage = [base for base in self.lineage(cls) if base is not after]
        own = [base for base in lineage if isinstance(base, Scope)]
        found = [self._given(given) for base in own for given in base.attributes.get(name, ())]
        for member in next((self._name(name, base) for base in own if name in base.names), ()):
            if not isinstance(member, Scope) or not member.owner:
                found.append((member,))
            elif any(last_name(decorator).endswith("property") for decorator in member.decorators):
                found.append(self._result(member, None))
            else:
                is_bound = isinstance(holder, Instance) or "classmethod" in map(last_name, member.decorators)
                found.append((Method(member, Instance(cls)) if is_bound else member,))
        if found:
            return _merge(found)
        return (holder,) if name == "module" else tuple(f"{base}().{name}" for base in lineage if isinstance(base, str))

    def _evaluate(self, node: ast.expr, scope: Scope, position: int | None) -> Found:
        match node:
            case ast.Name(id=name):
                return self._name(name, scope)
            case ast.Attribute(ast.Call(ast.Name(id="super")), name) if scope.owner:
                return self.attribute(Instance(scope.owner), name, after=scope.owner)
            case ast.Attribute(holder, name) | ast.Call(ast.Name(id="getattr"), [holder, ast.Constant(str(name)), *_]):
                return _merge(self.attribute(value, name) for value in self.of(holder, scope))
            case ast.Call():
                return self._call(node, scope, position)
            case ast.Lambda():
                return (scope.children[node],) if node in scope.children else ()
            case ast.Tuple(items) if position is not None and position < len(items):
                return self.of(items[position], scope)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.BoolOp(_, items) | ast.Dict(_, items):
                return _merge(self.of(item, scope, position) for item in items)
            case ast.IfExp(_, first, second):
                return _merge([self.of(first, scope, position), self.of(second, scope, position)])
            case ast.Subscript(inner) | ast.Starred(inner) | ast.Await(inner) | ast.NamedExpr(_, inner):
                return self.of(inner, scope)
            case ast.ListComp(inner) | ast.GeneratorExp(inner) | ast.DictComp(_, inner):
                return self.of(inner, scope)
        return ()

    def _call(self, node: ast.Call, scope: Scope, position: int | None) -> Found:
        callees = self.of(node.func, scope)
        found: list[Iterable[Value]] = []
        for callee in callees:
            if isinstance(callee, Scope) and callee.is_class:
                found.append([Instance(callee)])
            elif isinstance(callee, Scope | Method):
                found.append(self._result(callee.function if isinstance(callee, Method) else callee, position))
        if found:
            return _merge(found)
        names = {last_name(node.func), *(callee.rpartition(".")[2] for callee in callees if isinstance(callee, str))}
        is_copier = "copy" in names and node.args
        if isinstance(node.func, ast.Attribute) and node.func.attr in _RETURN_RECEIVER and not is_copier:
            return self.of(node.func.value, scope)
        given = _merge(self.of(argument, scope) for argument in node.args)
        if names & _RETURN_ARGUMENT:
            return _merge([given, *(self.of(keyword.value, scope) for keyword in node.keywords if "dict" in names)])
        if names & PARTIALS:
            return self.of(node.args[0], scope) if node.args else ()
        # `jax.jit(step)` and the like stand for the function that they were given.
        is_wrapper = not names & _RUN_ARGUMENT and all(isinstance(other, ast.Constant) for other in node.args[1:])
        functions = [
            value
            for value in (given if is_wrapper else ())
            if isinstance(value, Method) or (isinstance(value, Scope) and not value.is_class)
        ]
        made = [f"{callee}()" for callee in callees if isinstance(callee, str) and callee.count("(") < _MAX_DOTS]
        return _merge([functions, [] if names & _RETURN_ANYTHING else made])

    def _result(self, function: Scope, position: int | None) -> Found:
        return _merge(self.of(value, function, position) for value in function.returns)

    def _name(self, name: str, scope: Scope) -> Found:
        while scope.parent and name not in scope.names and name not in scope.parameters:
            scope = scope.parent
            while scope.is_class and scope.parent:
                scope = scope.parent
        key = (scope, name)
        if key not in self._known:
            self._known[key] = ()
            found = [self._parameter(name, scope)] if name in scope.parameters else []
            for given in scope.names.get(name, ()):
                # `model = model.to(device)` sees what the name has been given so far.
                self._known[key] = _merge([self._known[key], *found[-1:]])
                found.append(self._given(given, scope))
            if not found:
                found = [self._starred(name, star, scope) for star in scope.names.get("*", ())]
            self._known[key] = _merge(found)
        return self._known[key]

    def _starred(self, name: str, star: Assigned | Imported | Scope, scope: Scope) -> Found:
        assert isinstance(star, Imported)
        if path := self.modules.locate(star.module, star.level, scope.path):
            return self.attribute(path, name)
        return (f"{star.module}.{name}",) if name[:1].isupper() else ()

    def _parameter(self, name: str, function: Scope) -> Found:
        given = self.arguments.get((function, name), {})
        found = _merge([one] if isinstance(one, Instance) else self.of(*one) for one in list(given)[:_MAX_VALUES])
        if function.owner and name == function.parameters[0]:
            found = found or (Instance(function.owner),)
            if "classmethod" in map(last_name, function.decorators):
                return tuple(value.cls for value in found if isinstance(value, Instance))
        if found:
            return found
        assert isinstance(function.node, FunctionNode) and function.parent
        declared = [
            arg.annotation for arg in ast.walk(function.node.args) if isinstance(arg, ast.arg) and arg.arg == name
        ]
        kinds = self.of(declared[0], function.parent) if declared and declared[0] else ()
        own = [Instance(kind) for kind in kinds if isinstance(kind, Scope) and kind.is_class]
        # `nn.Module` or `Any` says nothing of which class it is, so only the telling annotations count.
        named = [f"{kind}()" for kind in kinds if isinstance(kind, str) and kind.endswith(("Optimizer", "Trainer"))]
        return _merge([own, named])

    def _given(self, given: Assigned | Imported | Scope, scope: Scope | None = None) -> Found:
        if isinstance(given, Scope):
            return (given,)
        if isinstance(given, Assigned):
            return self.of(given.value, given.scope, given.position)
        assert scope
        module: Value | None = self.modules.locate(given.module, given.level, scope.path)
        if module is None and given.level:
            return ()
        module = module or given.module
        return self.attribute(module, given.name) if given.name else (module,)
