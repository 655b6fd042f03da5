"""The project's code as modules and functions, and the names by which each may reach the others."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from rewriter.identity.edits.prints import strip_prints
from rewriter.identity.edits.syntax import dotted, last_name

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
# Decorators that call the function's own code, when it is called, and keep it nowhere else.
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "no_grad", "inference_mode", "autocast", "lru_cache", "cache"}
_REFLECTION = {"globals", "locals", "eval", "exec", "getmembers", "getsource", "methodcaller", "attrgetter"}


@dataclass(eq=False)
class Unit:
    """A module, a class or a function. A definition inside a loop is no unit, but a part of the one around it."""

    file: str
    name: str
    """As `Trainer.fit`. Empty for a module."""
    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    parent: Unit | None = None
    children: list[Unit] = field(default_factory=list)

    @property
    def key(self) -> str:
        return f"{self.file}:{self.name}"

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, FUNCTIONS)

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def is_method(self) -> bool:
        return self.is_function and self.parent is not None and self.parent.is_class

    @property
    def is_special(self) -> bool:
        return self.short_name.startswith("__") and self.short_name.endswith("__")

    @cached_property
    def is_wrapped(self) -> bool:
        """A decorator may compile it, register it, or call it any number of times."""
        decorators = getattr(self.node, "decorator_list", ())
        return any(last_name(getattr(each, "func", each)) not in _PLAIN_DECORATORS for each in decorators)

    @cached_property
    def is_generator(self) -> bool:
        """Calling it runs nothing, but a checkpoint may then hold its code."""
        yields = (isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(self.node))
        return isinstance(self.node, ast.AsyncFunctionDef) or (self.is_function and any(yields))


@dataclass
class Mentions:
    """The names in some code, each as `name` or `.attribute`."""

    calls: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    """What is handed on or kept, and so may be called by anyone."""
    reflects: bool = False
    """It looks things up by names that it computes."""


class Program:
    """The project's modules, split into units that can be looked up by name or by place."""

    def __init__(self, trees: Mapping[str, ast.Module]) -> None:
        """Take over the trees, which are by their files' names, and strip them of prints."""
        strip_prints(trees)
        self.modules = {file: Unit(file, "", tree) for file, tree in trees.items()}
        self.module_names = {part for file in trees for part in file.removesuffix(".py").split("/")}
        self.units: dict[ast.AST, Unit] = {}
        self._named: dict[str, list[Unit]] = defaultdict(list)
        self._by_line: dict[tuple[str, int, str], Unit] = {}
        self._foreign: set[str] = set()
        """Names under which libraries are imported."""
        self.called: set[str] = set()
        """The names that are called anywhere, whether or not that code has run."""
        for module in self.modules.values():
            self._index(module)

    def _index(self, module: Unit) -> None:
        waiting: list[tuple[ast.AST, Unit | None]] = [(module.node, module)]
        while waiting:
            node, unit = waiting.pop()
            if unit and isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                parent, unit = unit, Unit(unit.file, f"{unit.name}.{node.name}".lstrip("."), node, unit)
                parent.children.append(unit)
                self.units[node] = unit
                self._named[node.name].append(unit)
                self._by_line[unit.file, min(each.lineno for each in (node, *node.decorator_list)), node.name] = unit
            elif isinstance(node, ast.Call):
                self.called.add(last_name(node.func))
            elif isinstance(node, ast.Import):
                tops = [(alias.asname, alias.name.partition(".")[0]) for alias in node.names]
                self._foreign.update(alias or top for alias, top in tops if top not in self.module_names)
            waiting += ((child, None if isinstance(node, LOOPS) else unit) for child in ast.iter_child_nodes(node))

    def at(self, file: str, line: int, name: str) -> Unit | None:
        """Return the unit of a code object, given its file, first line and name."""
        return self.modules.get(file) if name == "<module>" else self._by_line.get((file, line, name))

    def named(self, name: str) -> list[Unit]:
        return self._named.get(name, [])

    def meant_by(self, mention: str, file: str) -> list[Unit]:
        """Return the units that a mention in this file may stand for. `model.eval` is not the file's own `eval`."""
        found = self.named(mention.lstrip("."))
        if mention.startswith("."):
            return [unit for unit in found if unit.file != file or (unit.parent and unit.parent.is_class)]
        return [unit for unit in found if not unit.is_method]

    def foreign_bases(self, cls: Unit) -> set[str]:
        """Name the libraries' classes that a class derives from."""
        found, seen, waiting = set(), {cls}, [cls]
        while waiting:
            for base in getattr(waiting.pop().node, "bases", ()):
                own = {unit for unit in self.named(last_name(base)) if unit.is_class}
                if not own - {cls} or dotted(base).partition(".")[0] in self._foreign:
                    found.add(last_name(base))
                waiting += own - seen
                seen |= own
        return found - {"object", "ABC"}

    def mentions(self, block: list[ast.stmt], is_apart: set[Unit]) -> Mentions:
        """Collect the names in some statements, leaving out the bodies of the functions that are judged apart."""
        found, callees, deferred = Mentions(), set[ast.AST](), set[ast.AST]()
        for node in self.walk(block, is_apart):
            if isinstance(node, (ast.Lambda, *FUNCTIONS)) and self.units.get(node) not in is_apart:
                deferred.update(() if node in deferred else ast.walk(node))  # Whoever gets it makes these calls.
            if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
                name = node.id if isinstance(node, ast.Name) else f".{node.attr}"
                (found.calls if node in callees else found.values)[name] += 1
                found.reflects |= name in _REFLECTION or name in (".getmembers", ".getsource", ".__subclasses__")
            elif isinstance(node, ast.Call):
                callees.update(() if node in deferred else [node.func])
                if last_name(node.func) == "getattr" and len(node.args) > 1:
                    if isinstance(attribute := node.args[1], ast.Constant):
                        found.values[f".{attribute.value!s}"] += 1
                    else:
                        found.reflects |= dotted(node.args[0]).partition(".")[0] not in self._foreign
            elif isinstance(node, ast.Subscript):
                found.reflects |= last_name(getattr(node.value, "func", node.value)) in ("vars", "__dict__")
            elif isinstance(node, ast.ImportFrom):
                found.values.update(alias.name for alias in node.names if alias.asname)
            elif isinstance(node, ast.ClassDef):  # In a class's body, `__call__ = forward` names a method.
                parts = (part for each in node.body if not isinstance(each, FUNCTIONS) for part in ast.walk(each))
                found.values.update(f".{n.id}" for n in parts if isinstance(n, ast.Name) and type(n.ctx) is ast.Load)
        return found

    def walk(self, block: list[ast.stmt], is_apart: set[Unit]) -> Iterator[ast.AST]:
        """Walk some statements, parents first, but not into the bodies of these functions."""
        waiting: list[ast.AST] = list(block)
        while waiting:
            node = waiting.pop()
            yield node
            if isinstance(node, FUNCTIONS) and self.units.get(node) in is_apart:
                waiting += (node.args, *node.decorator_list, *filter(None, [node.returns]))
            else:
                waiting += ast.iter_child_nodes(node)
