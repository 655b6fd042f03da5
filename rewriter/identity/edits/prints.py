"""Take print and log statements out of the project's syntax trees, leaving only what they may change.

`print("accuracy", evaluate(model))` becomes `evaluate(model)`, and `print("loss", loss.item())` goes altogether. So two
programs that differ only in what they say come out equal.
"""

from __future__ import annotations

import ast
import copy
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from rewriter.identity.edits.reads import Reads
from rewriter.identity.edits.syntax import dotted, last_name, says_nothing

_PRINTERS = {"print", "pprint.pprint", "rich.print", "tqdm.tqdm.write", "tqdm.auto.tqdm.write", "wandb.log"}
_LEVELS = {"debug", "info", "warning", "warn", "error", "exception", "critical"}
_DISPLAYS = {"set_description", "set_description_str", "set_postfix", "set_postfix_str", "add_scalar", "add_scalars"}
"""Methods of progress bars and of TensorBoard's writer."""
_LOGGERS = re.compile(r"(absl\.)?logging|loguru\.logger")
_LOG_FILE = re.compile(r".*\.log|(.*[/_])?logs?\.txt")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def strip_prints(trees: Mapping[str, ast.Module]) -> None:
    """Change the trees in place. Docstrings, `pass` and our header go too."""
    stripper = _Stripper(trees)
    for tree in trees.values():
        tree.body = stripper.block(tree.body, in_loop=False, caught=False, outer=())


class _Stripper:
    def __init__(self, trees: Mapping[str, ast.Module]) -> None:
        self._reads = Reads(trees)
        self._is_heard = False
        """The project captures what is printed or logged, so its words may be data."""
        self._dropped: set[str] = set()
        self._texts: Counter[str] = Counter()
        functions, catching = defaultdict(list), list[ast.AST]()
        for node in (node for tree in trees.values() for node in ast.walk(tree)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._texts[node.value] += 1
            elif isinstance(node, _FUNCTIONS):
                functions[node.name].append(node)
            elif isinstance(node, ast.ClassDef):
                self._is_heard |= any(re.search("(Handler|Filter|Logger)$", self._reads.origin(b)) for b in node.bases)
            elif isinstance(node, ast.Call):
                self._is_heard |= last_name(node.func) in ("redirect_stdout", "redirect_stderr", "addFilter")
            elif isinstance(node, ast.Assign) and last_name(node.targets[0]) in ("stdout", "stderr"):
                self._is_heard |= isinstance(node.value, ast.Call) and last_name(node.value.func) == "StringIO"
            elif isinstance(node, ast.stmt) and _swallows(node):
                catching += node.body  # type: ignore[attr-defined]
        self._caught: set[str] = set()
        """The functions whose errors may be swallowed. There a print that raises changes what runs next."""
        while catching:
            for node in ast.walk(catching.pop()):
                if isinstance(node, ast.Call) and (name := last_name(node.func)) not in self._caught:
                    self._caught.add(name)
                    catching += functions.get(name, ())
        self._printers: set[str] = set()
        """The project's own functions that do nothing but print, such as a `log` that adds the time."""
        for node in (node for tree in trees.values() for node in tree.body if isinstance(node, ast.FunctionDef)):
            if self._reads.is_one_function(node.name) and self._only_prints(node):
                self._printers.add(node.name)

    def _only_prints(self, function: ast.FunctionDef) -> bool:
        passed_on = {each.arg for each in (function.args.vararg, function.args.kwarg) if each}

        def is_passed_on(part: ast.AST) -> bool:
            is_unpacked = isinstance(part, ast.Starred) or (isinstance(part, ast.keyword) and not part.arg)
            return is_unpacked and dotted(part.value) in passed_on  # type: ignore[attr-defined]

        def prints(statement: ast.stmt) -> bool:
            match statement:
                case ast.Expr(ast.Call() as call):
                    call = copy.copy(call)
                    call.args = [each for each in call.args if not is_passed_on(each)]
                    call.keywords = [each for each in call.keywords if not is_passed_on(each)]
                    return self._says(call) and not self._effects(call, in_loop=True, caught=False)
                case ast.If(test, body, orelse):
                    return not self._reads.effects(test) and all(map(prints, body + orelse))
                case ast.With([ast.withitem(_, ast.Name() as file)], body):
                    return self._is_log_stream(file) and all(map(prints, body))
                case ast.Assign([ast.Name(name)], value):
                    return name not in passed_on and not self._reads.effects(value, in_loop=True)
            return says_nothing(statement)

        is_plain = not (function.decorator_list or self._reads.has_acting_hooks) and all(map(prints, function.body))
        return is_plain and any(isinstance(node, ast.Call) for node in ast.walk(function))

    def block(self, block: list[ast.stmt], in_loop: bool, caught: bool, outer: Collection[str]) -> list[ast.stmt]:
        """Return what is left of some statements. `outer` are the variables of the functions around them."""
        kept: list[ast.stmt] = []
        for statement in block:
            if says_nothing(statement) or isinstance(statement, ast.Pass):
                continue
            if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call) and self._says(call):
                self._dropped.update(node.id for node in ast.walk(call) if isinstance(node, ast.Name))
                effects = self._effects(call, in_loop, caught)
                kept += (ast.copy_location(ast.Expr(effect), statement) for effect in effects)
                continue
            if isinstance(statement, _FUNCTIONS):
                self._function(statement, caught, outer)
            else:
                looping = in_loop or isinstance(statement, (ast.For, ast.While))
                for holder in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
                    for field in ("body", "orelse", "finalbody"):
                        if inner := getattr(holder, field, None):
                            setattr(holder, field, self.block(inner, looping, caught or _swallows(statement), outer))
            if isinstance(statement, ast.If) and not (statement.body or statement.orelse or caught):
                self._dropped.update(node.id for node in ast.walk(statement.test) if isinstance(node, ast.Name))
                if not self._reads.has_acting_hooks and not self._reads.effects(statement.test, in_loop):
                    continue
            kept.append(statement)
        return kept

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, caught: bool, outer: Collection[str]) -> None:
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} | _bound(node)
        dropped, self._dropped = self._dropped, set()
        node.body = self.block(node.body, False, caught or node.name in self._caught, {*outer, *own})
        # A checkpoint numbers a closure's cells, so a print must not add one or take one away.
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        if cells := sorted(self._dropped.intersection(outer) - used - own):
            node.body.append(ast.copy_location(ast.Nonlocal(cells), node))
        self._dropped |= dropped

    def _says(self, call: ast.Call) -> bool:
        """Tell whether a call does nothing with its arguments but show them."""
        reads, function = self._reads, call.func
        streams = [keyword.value for keyword in call.keywords if keyword.arg in ("file", "stream", None)]
        if self._is_heard or not all(map(self._is_log_stream, streams)):
            return False
        if isinstance(function, ast.Name) and function.id in self._printers:
            return True
        if (origin := reads.origin(function)) in _PRINTERS:
            return origin.endswith(".print") or origin == "print" or len(call.args) < 2
        if not isinstance(function, ast.Attribute) or reads.is_defined(function.attr):
            return False
        if function.attr in ("write", "flush"):
            return self._is_log_stream(function.value)
        return function.attr in _DISPLAYS or (function.attr in _LEVELS and self._is_logger(function.value))

    def _is_log_stream(self, node: ast.expr) -> bool:
        """Tell a standard stream, or a log file that nothing else names. Any other file is a result, or an input."""

        def opens_log(value: object) -> bool:
            match value:
                case ast.Call(opener, [path, ast.Constant("w" | "a"), *_]) if self._reads.origin(opener) == "open":
                    names = [part.value for part in ast.walk(path) if isinstance(part, ast.Constant)]
                    return any(_LOG_FILE.fullmatch(str(name)) and self._texts[str(name)] == 1 for name in names)
            return False

        if self._reads.origin(node) in ("sys.stdout", "sys.stderr"):
            return True
        return isinstance(node, (ast.Name, ast.Attribute)) and all(map(opens_log, self._reads.values(node)))

    def _is_logger(self, node: ast.expr | str | None, depth: int = 3) -> bool:
        if isinstance(node, ast.Call):
            return bool(re.fullmatch(r"(?i).*(get|setup|create|make|init)_?logger", last_name(node.func)))
        if not isinstance(node, (ast.Name, ast.Attribute)) or not depth:
            return False
        if _LOGGERS.fullmatch(self._reads.origin(node)):
            return True
        known = [value for value in self._reads.values(node) if isinstance(value, ast.expr)]
        return bool(known) and all(self._is_logger(value, depth - 1) for value in known)

    def _effects(self, call: ast.Call, in_loop: bool, caught: bool) -> list[ast.expr]:
        arguments = [*call.args, *(word.value for word in call.keywords if word.arg not in ("file", "stream"))]
        if not (caught or self._reads.has_acting_hooks):
            return [effect for argument in arguments for effect in self._reads.effects(argument, in_loop)]
        # Merely showing a value may now be an effect, and whether a logger shows it depends on the level.
        parts = [part for each in arguments for part in (each.values if isinstance(each, ast.JoinedStr) else [each])]
        shown = [part for part in parts if not isinstance(part, ast.Constant)]
        return [ast.Tuple([call.func, *shown], ast.Load())] if shown else []


def _bound(function: ast.AST) -> set[str]:
    """Return the names that a function binds, passing over those of the functions inside it."""
    names, waiting = set(), list(ast.iter_child_nodes(function))
    while waiting:
        node = waiting.pop()
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            waiting += ast.iter_child_nodes(node)
    return names


def _swallows(statement: ast.stmt) -> bool:
    """Tell whether the script goes on after an error in this statement's body."""
    if isinstance(statement, ast.With):
        return any(last_name(getattr(item.context_expr, "func", item)) == "suppress" for item in statement.items)
    return any(
        not (handler.body and isinstance(handler.body[-1], ast.Raise))
        and last_name(handler.type or handler) != "KeyboardInterrupt"
        for handler in getattr(statement, "handlers", ())
    )
