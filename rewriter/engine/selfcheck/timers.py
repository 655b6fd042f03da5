"""Which of the script's values may rightly differ between two runs: timers, gauges, and what is made from them.

The answer comes from following data through the project's source, without regard to the order of statements. It errs
towards calling a value a timer, which costs one comparison, where the other error would be a false alarm.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from rewriter.script import calls

Name = tuple[str, str]
"""A function's name, or "" for a module, and a variable. Attributes, keys and functions' results go under "."."""

_CLOCK: Name = ("", "<clock>")
_IN_LOOP: Name = ("", "<loop>")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# What libraries call their clocks and gauges. "t" is the key under which Gymnasium reports an episode's duration.
_GAUGE = re.compile(
    r"(.*_)?(time|timer|times|clock|monotonic|perf_counter|now|utcnow|today|elapsed|duration|runtime|memory|mem|rss"
    r"|percent|utilization|throughput|speed|usage|per_second)(_.*)?"
    r"|t|Timer|format_dict|getrusage|getloadavg|getpid|getsize|qsize|psutil|pynvml|tracemalloc|timeit|gc"
)
_SETTINGS = re.compile(r"(?i)_?(args?|opts?|options|cfg|conf(ig)?|flags|h?params|hp|settings)")
_STARTS_THREAD = re.compile(r"Thread|Timer|submit|apply_async|map_async|add_done_callback|start_new_thread")
_UNITS = (24, 60, 3600, 86400)
_UNWRITTEN = re.compile(r"(new_)?empty(_like|_strided)?|ndarray|share_memory_|frombuffer")
_NOT_A_NUMBER = re.compile(
    r"(?i:.*seed.*)|default_rng|Random|RandomState|strftime|isoformat|str|format|print|sleep|hash"
)
_CONTAINER_METHODS = frozenset({*dir(list), *dir(dict), *dir(set), "appendleft", "put", "fill"})


class Timers:
    """A graph of which names flow into which. A timer is whatever the clock flows into."""

    def __init__(self, trees: Iterable[ast.Module], steady: Collection[str] = ()) -> None:
        """`steady` names the functions whose threads are at rest whenever values are sampled."""
        trees, self._steady = list(trees), steady
        self._flows: defaultdict[Name, set[Name]] = defaultdict(set)
        self._functions: defaultdict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = defaultdict(list)
        self._locals: defaultdict[str, set[str]] = defaultdict(set)
        self._imported: dict[str, str] = {}
        self._assigned: set[str] = set()
        self._unwritten: set[Name] = set()
        self._sums: set[Name] = set()
        self._updated: set[Name] = set()
        self._exits: dict[ast.AST, set[Name]] = {}
        """What decides whether each `break` and `return` runs."""
        self._discarded: set[ast.AST] = set()
        self._draws = False
        for tree in trees:
            self._declare(tree)
        for tree in trees:
            self._block(tree, [], set())
        self._unwritten -= self._updated
        self._timers, waiting = {_CLOCK}, [_CLOCK]
        while waiting:
            new = self._flows[waiting.pop()] - self._timers
            self._timers |= new
            waiting += new

    def is_timer(self, scope: str, path: str) -> bool:
        """Tell whether a value may follow the clock, or hold memory that was never written."""
        names = self._names_in(scope, path)
        unknown = [name for holder, name in names[1:] if name not in self._assigned]
        return any(name in self._timers or name in self._unwritten for name in names) or any(
            map(_GAUGE.fullmatch, unknown)
        )

    def is_timer_attribute(self, path: str) -> bool:
        """For a model's weight or buffer, only its own name counts."""
        return (".", path.rpartition(".")[2]) in self._timers

    def is_running_value(self, scope: str, path: str) -> bool:
        """Tell whether a number is made from its own earlier value, as a sum or a weight is."""
        return not self._sums.isdisjoint(self._names_in(scope, path))

    def is_timed(self, statement: ast.Break | ast.Return) -> bool:
        """Tell whether the clock has a say in whether this statement runs."""
        return not self._timers.isdisjoint(self._exits.get(statement, ()))

    def draws_from_random(self) -> bool:
        """Libraries use Python's global RNG for names and retries, which matters only if the script draws too."""
        return self._draws

    def _names_in(self, scope: str, path: str) -> list[Name]:
        variable, *rest = re.findall(r"\w+", path) or [""]
        candidates = [(scope, variable)] if variable in self._locals[scope] else [("", variable)]
        return [*candidates, *((".", word) for word in rest)]

    def _declare(self, tree: ast.Module) -> None:
        for node in ast.walk(tree):
            if isinstance(node, _FUNCTIONS):
                self._functions[node.name].append(node)
                inner = list(ast.walk(node))
                own = {each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
                own |= {each.arg for each in inner if isinstance(each, ast.arg)}
                shared = {name for each in inner if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names}
                self._locals[node.name] |= own - shared
            elif isinstance(node, ast.ClassDef):
                self._functions[node.name] += (
                    each for each in node.body if isinstance(each, _FUNCTIONS) and each.name == "__init__"
                )
            elif calls.is_import(node):  # Our module's name would pass for a gauge's, and with it each loop's item.
                self._imported[calls.ALIAS] = calls.ALIAS
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    self._imported[alias.asname or alias.name.partition(".")[0]] = home + alias.name
            elif isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
                self._assigned.add(_last_name(node))
            elif isinstance(node, ast.Expr):
                self._discarded.add(node.value)
            elif isinstance(node, ast.Dict):
                self._assigned.update(str(key.value) for key in node.keys if isinstance(key, ast.Constant))

    def _flow(self, sources: Iterable[Name], targets: Iterable[Name]) -> None:
        targets = list(targets)
        for source in sources:
            self._flows[source].update(targets)

    def _variable(self, name: str, scopes: list[str]) -> Name:
        return next((scope for scope in reversed(scopes) if name in self._locals[scope]), ""), name

    def _block(self, node: ast.AST, scopes: list[str], when: set[Name]) -> None:
        """Follow a node and all below it. `when` is what decides whether it runs at all."""
        waiting = [(node, scopes, when)]
        while waiting:
            node, scopes, when = waiting.pop()
            if isinstance(node, (ast.Break, ast.Return)):
                self._exits[node] = when
            if isinstance(node, _FUNCTIONS):
                for parameter, default in _defaults(node.args):
                    self._flow(self._reads(default, scopes), [(node.name, parameter.arg)])
                scopes, when = [*scopes, node.name], {(node.name, "<called>")}
                waiting += self._statements(node.body, scopes, when, ast.Return)
                continue
            if isinstance(node, ast.If):
                decided = when | self._reads(node.test, scopes)
                # What follows a limit on the whole training is done in every run that comes so far.
                is_limit = isinstance(node.body[-1], (ast.Break, ast.Raise))
                waiting += [(node.test, scopes, when), *self._statements(node.body, scopes, decided)]
                waiting += self._statements(node.orelse, scopes, when if is_limit else decided)
                continue
            if isinstance(node, (ast.For, ast.While)):
                if isinstance(node, ast.For):
                    self._bind(node.target, node.iter, scopes, when, False)
                head = node.iter if isinstance(node, ast.For) else node.test
                # An outermost `while` that watches the clock is a limit on the training; one inside a loop is a wait.
                waits = self._reads(head, scopes) if isinstance(node, ast.While) and _IN_LOOP in when else set()
                inside = when | waits | {_IN_LOOP}
                waiting += [(head, scopes, when), *self._statements([*node.body, *node.orelse], scopes, inside)]
                continue
            if isinstance(node, ast.ClassDef) and any("Thread" in ast.unparse(base) for base in node.bases):
                self._start_thread("run")
            elif isinstance(node, ast.Call):
                self._call(node, scopes, when)
            elif isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom)) and node.value and scopes:
                parts = dict(enumerate(node.value.elts)) if isinstance(node.value, ast.Tuple) else {"*": node.value}
                for index, part in parts.items():
                    self._flow(self._reads(part, scopes), [(".", scopes[-1]), (".", f"{scopes[-1]} {index}")])
            for target, value in _bindings(node):
                self._bind(target, value, scopes, when, isinstance(node, ast.AugAssign))
            waiting += ((child, scopes, when) for child in ast.iter_child_nodes(node))

    def _statements(
        self, block: list[ast.stmt], scopes: list[str], when: set[Name], skip: type[ast.stmt] = ast.Continue
    ) -> Iterator[tuple[ast.AST, list[str], set[Name]]]:
        """A guard, as in `if too_soon: continue`, decides for the rest of its block."""
        for statement in block:
            yield statement, scopes, when
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], skip):
                when = when | self._reads(statement.test, scopes)

    def _bind(self, target: ast.expr, value: ast.expr, scopes: list[str], when: set[Name], in_place: bool) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            called = _last_name(value.func) if isinstance(value, ast.Call) else ""
            for index, part in enumerate(target.elts):
                if isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(target.elts):
                    self._bind(part, value.elts[index], scopes, when, False)
                elif called in self._functions and isinstance(part, ast.Name):
                    results = {(".", f"{called} {index}"), (".", f"{called} *")}
                    self._flow(results | when, [self._variable(part.id, scopes)])
                else:
                    self._bind(part, value, scopes, when, False)
            return
        reads = self._reads(value, scopes)
        is_rebound = isinstance(target, ast.Name) and not in_place
        names = [self._variable(target.id, scopes)] if isinstance(target, ast.Name) and is_rebound else []
        self._flow(reads | when, names or self._changed(target, scopes))
        holder = self._holder(target, scopes)
        if holder and (in_place or holder in reads):
            self._sums.add(holder)
            if not isinstance(target, ast.Subscript):  # Nobody computes with the whole of what was never written.
                self._updated.add(holder)
        if holder and any(
            isinstance(n, ast.Call) and _UNWRITTEN.fullmatch(_last_name(n.func)) for n in ast.walk(value)
        ):
            self._unwritten.add(holder)
        if holder and (aliased := self._holder(value, scopes)):
            self._flow([_contents(holder)], [aliased, _contents(aliased)])

    def _holder(self, node: ast.expr, scopes: list[str]) -> Name | None:
        """Return the variable or attribute that holds what `node` refers to."""
        while isinstance(node, (ast.Subscript, ast.Starred)):
            node = node.value
        if isinstance(node, ast.Attribute):
            return ".", node.attr
        return self._variable(node.id, scopes) if isinstance(node, ast.Name) and node.id not in self._imported else None

    def _changed(self, node: ast.expr, scopes: list[str]) -> list[Name]:
        """Return what is changed by a write into `node`: its holder, and through `_contents` that one's aliases."""
        holder = self._holder(node, scopes)
        return [holder, _contents(holder)] if holder else []

    def _start_thread(self, function: str) -> None:
        if function not in self._steady:
            self._flow([_CLOCK], [(function, "<called>")])  # How far it has come is a matter of time.

    def _call(self, call: ast.Call, scopes: list[str], when: set[Name]) -> None:
        name, given = _last_name(call.func), [*call.args, *(word.value for word in call.keywords)]
        origin = self._origin(call.func)
        self._draws |= origin.startswith("random.") and name not in ("seed", "Random", "getstate", "setstate")
        threads = [word.value for word in call.keywords if word.arg == "target"]
        for target in given if _STARTS_THREAD.fullmatch(name) else threads:
            self._start_thread(_last_name(target))
        for function in self._functions.get(name, ()):
            self._pass(call, function, scopes)
            self._flow(when, [(function.name, "<called>")])
        if _NOT_A_NUMBER.fullmatch(name) or (name in self._functions and name not in _CONTAINER_METHODS):
            return
        reads = {each for value in given for each in self._reads(value, scopes)}
        if origin:  # As in `all_gather(into, value)` and `np.add(a, b, out=into)`.
            is_for_effect = call in self._discarded or any(word.arg == "async_op" for word in call.keywords)
            for into in [
                *call.args[: int(is_for_effect)],
                *(word.value for word in call.keywords if word.arg == "out"),
            ]:
                self._flow(reads, self._changed(into, scopes))
        elif name in self._assigned or isinstance(call.func, ast.Name):  # An object that is called, such as a metric.
            self._flow(reads, self._changed(call.func, scopes))
        if not origin and isinstance(call.func, ast.Attribute) and _last_name(call.func.value) != "self":
            is_write = name in _CONTAINER_METHODS or name.endswith("_")
            self._flow(reads | when if is_write else reads, self._changed(call.func.value, scopes))

    def _pass(self, call: ast.Call, function: ast.FunctionDef | ast.AsyncFunctionDef, scopes: list[str]) -> None:
        """Let arguments flow into a project function's parameters, and its writes into them flow back."""
        every = [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
        places = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        places = places[places[:1] in (["self"], ["cls"]) :]
        pairs = [(places[index : index + 1], value) for index, value in enumerate(call.args)]
        pairs += [([word.arg] if word.arg and word.arg in every else [], word.value) for word in call.keywords]
        for names, value in pairs:
            names = names if names and not isinstance(value, ast.Starred) else [n for n in every if n != "self"]
            parameters = [(function.name, name) for name in names]
            self._flow(self._reads(value, scopes), parameters)
            self._flow(map(_contents, parameters), self._changed(value, scopes))

    def _origin(self, node: ast.expr) -> str:
        """Return the dotted name of something that is reached from an import, or else nothing."""
        words = []
        while isinstance(node, ast.Attribute):
            words.append(node.attr)
            node = node.value
        is_imported = isinstance(node, ast.Name) and node.id in self._imported
        return ".".join([self._imported[_last_name(node)], *reversed(words)]) if is_imported else ""

    def _reads(self, node: ast.AST, scopes: list[str]) -> set[Name]:
        """Return all that an expression's value is made from."""
        found, waiting = set(), [node]
        while waiting:
            node = waiting.pop()
            if _is_scrambled(node):
                continue  # The low digits of a clock measure nothing: they are noise, and noise must repeat.
            if isinstance(node, ast.Call):
                name = _last_name(node.func)
                if _NOT_A_NUMBER.fullmatch(name):
                    continue
                if self._functions.get(name) and name not in _CONTAINER_METHODS:
                    found.add((".", name))
                    waiting += [node.func.value] if isinstance(node.func, ast.Attribute) else []
                    continue
            if isinstance(node, ast.Name):
                found.add(self._variable(node.id, scopes))
                words = self._imported.get(node.id, "").split(".") if not self._functions.get(node.id) else []
            elif isinstance(node, (ast.Attribute, ast.Subscript)) and (name := _last_name(node)):
                found.add((".", name))
                words = [name] if name not in self._assigned and not self._functions.get(name) else []
                is_transpose = name == "t" and isinstance(node, ast.Attribute)
                words = [] if is_transpose or _is_setting(node) else words
            else:
                words = []
            if any(map(_GAUGE.fullmatch, words)):
                found.add(_CLOCK)
            if not isinstance(node, ast.JoinedStr):
                waiting += ast.iter_child_nodes(node)
        return found


def _is_scrambled(node: ast.AST) -> bool:
    if not isinstance(node, ast.BinOp) or getattr(node.right, "value", None) in _UNITS:
        return False
    return isinstance(node.op, (ast.Mod, ast.BitAnd, ast.BitXor))


def _is_setting(node: ast.AST) -> bool:
    """`args.time_steps` is no clock, nor is `cfg["env"]["speed"]`."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
        if _SETTINGS.fullmatch(_last_name(node)):
            return True
    return False


def _defaults(signature: ast.arguments) -> Iterator[tuple[ast.arg, ast.expr]]:
    yield from zip([*signature.posonlyargs, *signature.args][::-1], signature.defaults[::-1], strict=False)
    yield from ((each, value) for each, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if value)


def _contents(name: Name) -> Name:
    return name[0], f"{name[1]}[]"


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return node.slice.value if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str) else ""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _bindings(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each target that a node assigns to, with the expression that it is given."""
    if isinstance(node, ast.Assign):
        yield from ((target, node.value) for target in node.targets)
    elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.comprehension):
        yield node.target, node.iter
    elif isinstance(node, ast.withitem) and node.optional_vars:
        yield node.optional_vars, node.context_expr
