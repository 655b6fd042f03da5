"""The part of a program that may have run by a checkpoint, and its digest.

A function counts if it was seen to run, or if it may have run where we cannot see: in a compiler such as
`torch.compile`, in a worker, or on another rank. A function on the stack counts up to the statement that is running.
"""

from __future__ import annotations

import ast
import copy
import enum
import re
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from rewriter.identity.edits.position import Path, up_to
from rewriter.identity.edits.program import FUNCTIONS, Mentions, Program, Unit
from rewriter.identity.edits.syntax import constant_name, dotted, last_name, tree_digest

_LIBRARY_CALLS = ("forward", "call", "build")
"""A library calls these methods, and those that end in `_step`, even where the project calls them too."""
_ONLY_CALLED_FORWARD = {"Module", "Model", "Layer"}
_RUNS_ITSELF_AGAIN = (".fork", ".executable")
_QUIET_LIBRARIES = re.compile(
    r"(matplotlib|numpy|pandas|PIL|scipy|seaborn|sklearn(?!\.experimental)|tqdm|yaml|torch\.nn)\b"
)
"""Like the standard library, these change no other when they are imported. A resume checks that none drew a number."""


class Unseen(enum.IntEnum):
    """Where, besides in compilers, the project's code may have run without our seeing it."""

    NOWHERE = 0
    IN_WORKERS = 1
    ANYWHERE = 2


@dataclass
class Progress:
    """How far a run had got through its code. Units go by their keys."""

    ran: set[str]
    stack: dict[str, Path]
    """The units that are running for the first time, and how far each has got."""
    unseen: Unseen


class Reach:
    """Finds the units that may have run by some `Progress`, and hashes them."""

    def __init__(self, program: Program, progress: Progress) -> None:
        self._program, self._progress = program, progress
        # A closure may lie in a checkpoint as compiled code, unless its maker is still on its way to the loop.
        self._apart = {unit for unit in program.units.values() if self._is_apart(unit)}
        self._mentions: dict[Unit, Mentions] = {}
        self._live: dict[Unit, bool] = {}
        """The units that count, and whether each may have run unseen."""
        self._spread()

    def _is_apart(self, unit: Unit) -> bool:
        outer = unit.parent
        while outer and (not outer.is_function or outer.key in self._progress.stack):
            outer = outer.parent
        return outer is None

    def body(self, unit: Unit, *, other_branches: bool = True) -> list[ast.stmt]:
        path = self._progress.stack.get(unit.key, [])
        body = up_to(unit.node.body, path, other_branches=other_branches)
        if path and not unit.name and self._progress.unseen and isinstance(body[-1] if body else None, ast.If):
            return body + unit.node.body[len(body) :]  # A spawned worker runs what follows the main guard.
        return body

    def _spread(self) -> None:
        program, unseen = self._program, self._progress.unseen
        anywhere = unseen is Unseen.ANYWHERE
        waiting = [(module, anywhere) for module in program.modules.values()]
        for unit in self._apart:
            if unit.is_function and unit.key in self._progress.ran:
                waiting += [(unit, anywhere), *([(unit.parent, True)] if unit.parent and unit.is_method else [])]
            elif (unit.is_wrapped or unit.is_generator or unit.is_special) and not unit.is_method:
                waiting += [(unit, True)] if unit.is_class or unit.short_name not in program.called else []
        while waiting:
            unit, hidden = waiting.pop()
            if (unit.parent and unit not in self._apart) or self._live.get(unit) in (True, hidden):
                continue
            self._live[unit] = hidden
            if unit.is_class:
                waiting += ((method, True) for method in unit.children if self._may_be_called_by_library(method))
                continue
            mentions = self._mentions[unit] = program.mentions(self.body(unit), self._apart)
            waiting += ((other, True) for name in mentions.values for other in program.meant_by(name, unit.file))
            for other in (other for name in mentions.calls for other in program.meant_by(name, unit.file)):
                if hidden or other.is_class or other.is_wrapped or other.is_generator or (unseen and other.is_method):
                    waiting.append((other, True))
            if mentions.reflects:
                waiting += ((other, True) for other in self._apart if unseen or other.is_class)

    def _may_be_called_by_library(self, method: Unit) -> bool:
        assert method.parent
        name, bases = method.short_name, self._program.foreign_bases(method.parent)
        if method.is_special or (bases and (name in _LIBRARY_CALLS or name.endswith("_step"))):
            return True
        if name not in self._program.called:
            return bool(bases or self._progress.unseen or method.is_wrapped or method.is_generator)
        return bool(self._progress.unseen and bases - _ONLY_CALLED_FORWARD)

    @cached_property
    def _names(self) -> set[str]:
        return {name.lstrip(".") for each in self._mentions.values() for name in (*each.calls, *each.values)}

    @cached_property
    def _reflects(self) -> bool:
        return any(each.reflects for each in self._mentions.values())

    def calls_and_values(self, function: Unit) -> tuple[int, int]:
        """Count the places that this process may have passed which call the function, and those which hand it on."""
        calls = values = 0
        for unit, mentions in self._mentions.items():
            if unit.key in self._progress.stack:
                mentions = self._program.mentions(self.body(unit, other_branches=False), self._apart)
            for name in (function.short_name, f".{function.short_name}"):
                if function in self._program.meant_by(name, unit.file):
                    calls, values = calls + mentions.calls[name], values + mentions.values[name]
                    calls -= self._mode_switches(unit) if name == ".train" and mentions.calls[name] else 0
        return calls, values

    def _mode_switches(self, unit: Unit) -> int:
        """Count the calls like `self.model.train()`, which are PyTorch's and not a trainer's own `train`."""
        return sum(
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr == "train"
            and last_name(node.func.value).lower().endswith(("model", "net", "network", "module"))
            and not (node.args or node.keywords)
            for node in self._program.walk(self.body(unit, other_branches=False), self._apart)
        )

    def digests(self) -> dict[str, str]:
        """Return, for each file, a digest of the code that counts."""
        mentioned = {name for each in self._mentions.values() for name in (*each.calls, *each.values)}
        if not mentioned.isdisjoint(_RUNS_ITSELF_AGAIN):
            return {file: tree_digest(module.node) for file, module in self._program.modules.items()}
        return {file: tree_digest(self.body(module), self._view) for file, module in self._program.modules.items()}

    def _view(self, statement: ast.stmt) -> ast.stmt | None:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            return self._without_idle_names(statement)
        if statement in self._idle_constants:
            return None
        unit = self._program.units.get(statement)
        if not isinstance(statement, FUNCTIONS) or unit is None or unit not in self._apart:
            return statement
        if not (unit in self._live or unit.is_method or unit.is_wrapped or self._is_used(statement.name)):
            header = (node for node in ast.walk(statement.args) if isinstance(node, (ast.Call, ast.NamedExpr)))
            if not any(header):
                return None  # Defining it did nothing.
        shown = copy.copy(statement)
        shown.body = self.body(unit) if unit in self._live else []
        return shown

    @cached_property
    def _idle_constants(self) -> set[ast.stmt]:
        """The script's constants that nothing has used. Another module may have been handed on whole, as settings."""
        running = [unit for unit in self._program.modules.values() if unit.key in self._progress.stack]
        if len(running) != 1 or self._lists_variables():
            return set()
        script = running[0].node
        unused = {each: name for each in script.body if (name := constant_name(each)) and not self._is_used(name)}
        named: Counter[str] = Counter()
        for node in ast.walk(script) if unused else ():
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                named[node.id] += 1
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                named.update(re.findall(r"\w+", node.value))  # As in `table.query("size > @LIMIT")`.
        return {each for each, name in unused.items() if named[name] == 1 and not name.startswith("__")}

    def _lists_variables(self) -> bool:
        """Tell whether the script's variables may be read without their names. `vars(args)` reads another's."""
        if not self._names.isdisjoint(("__main__", "f_globals", "getmodule", "import_module", "__import__")):
            return True
        nodes = (node for unit in self._mentions for node in self._program.walk(self.body(unit), self._apart))
        return not self._names.isdisjoint(("dir", "modules", "vars")) and any(
            dotted(node) in ("modules", "sys.modules")
            or (isinstance(node, ast.Call) and dotted(node.func) in ("dir", "vars") and not node.args)
            for node in nodes
        )

    def _is_used(self, name: str) -> bool:
        return self._reflects or name in self._names

    def _without_idle_names(self, statement: ast.Import | ast.ImportFrom) -> ast.stmt | None:
        """An unused name from a quiet library, or of a function of the project's, changes nothing."""

        def is_quiet(module: str) -> bool:
            top = module.partition(".")[0]
            is_known = top in sys.stdlib_module_names or bool(_QUIET_LIBRARIES.match(module))
            return is_known and top not in self._program.module_names and top != "__future__"

        def is_idle(alias: ast.alias) -> bool:
            if alias.name == "*" or self._is_used(alias.asname or alias.name.partition(".")[0]):
                return False
            if isinstance(statement, ast.Import):
                return is_quiet(alias.name)
            is_function = any(unit.is_function and unit.name == alias.name for unit in self._program.named(alias.name))
            return from_quiet or is_function

        from_quiet = isinstance(statement, ast.ImportFrom) and not statement.level
        from_quiet = from_quiet and is_quiet(getattr(statement, "module", ""))
        shown = copy.copy(statement)
        shown.names = [alias for alias in statement.names if not is_idle(alias)]
        return shown if shown.names or not (from_quiet or isinstance(statement, ast.Import)) else None
