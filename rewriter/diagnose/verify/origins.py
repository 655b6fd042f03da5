"""Where a value comes from, as far as the names in the source tell. It is a guess, and is worded as one."""

from __future__ import annotations

import ast
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.source.modules import Library
from rewriter.source.words import chain, last_name, quote

CLOCK, ENTROPY, THREAD, PROCESS, METER, BLANK = "clock", "entropy", "thread", "process", "meter", "blank"
SEEDS = "@seeds"
"""The name that every seeding call is taken to assign."""

_SOURCES = {
    CLOCK: r"(.*\.)?(time|perf_counter|monotonic|process_time|thread_time|clock_gettime)(_ns)?|time\.\w+time"
    r"|.*\.(now|utcnow|today|timestamp|default_timer|elapsed_time|format_dict)",
    ENTROPY: r"(.*\.)?(urandom|getrandom|uuid1|uuid4|SystemRandom|mkdtemp|mkstemp)|secrets\..*|torch\.seed",
    THREAD: r".*\.(as_completed|imap_unordered)",
    PROCESS: r"id|os\.getp?pid",
    METER: r"(psutil|tracemalloc|pynvml)\..*|.*\.(getrusage|(max_)?memory_(allocated|reserved)|get_memory_info)",
    BLANK: r".*\.(empty|empty_like|new_empty|ndarray)",
}


@dataclass(frozen=True, eq=False)
class Statement:
    file: str
    line: int
    last_line: int
    reads: frozenset[str]
    source: tuple[str, str] | None
    """Which kind of source it draws on, and the code that does."""


@dataclass(frozen=True)
class Origin:
    kind: str
    code: str
    file: str
    line: int
    name: str | None
    """The variable that takes the value there."""


class Provenance:
    """Names are matched across scopes and files, and an attribute by its last name alone."""

    def __init__(self, files: Iterable[str], ran: Iterable[tuple[str, int, bool]] = ()) -> None:
        """Where it is known which lines `ran`, and whether in another thread, the others are left out."""
        self._ran = set(ran)
        self._statements: list[Statement] = []
        self._writers: dict[str, list[Statement]] = {}
        trees = {}
        for file in files:
            with debug.suppress(DetrainError):
                trees[file] = Library().read(Path(file)).node
        nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        self._parameters: dict[str, set[str]] = {}
        for node in nodes:
            functions = node.body if isinstance(node, ast.ClassDef) else [node]
            for function in (one for one in functions if isinstance(one, ast.FunctionDef)):
                names = {one.arg for one in ast.walk(function.args) if isinstance(one, ast.arg)}
                if function is node or function.name in ("__init__", "__call__"):
                    self._parameters.setdefault(getattr(node, "name", ""), set()).update(names)
        for file, tree in trees.items():
            aliases = dict(_aliases(tree))
            for statement, holder in _simple_statements(tree, None):
                self._add(file, statement, holder, aliases)

    def _add(self, file: str, node: ast.stmt, function: ast.FunctionDef | None, aliases: dict[str, str]) -> None:
        heads = _heads(node)
        parts = [part for head in heads for part in ast.walk(head)]
        named = [part for part in parts if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)]
        calls = [part for part in parts if isinstance(part, ast.Call)]
        source = next(filter(None, (_source_of(call, aliases) for call in calls)), None)
        reads = {last_name(part) for part in named if isinstance(part.ctx, ast.Load) or isinstance(node, ast.AugAssign)}
        last_line = max([node.lineno, *(getattr(part, "end_lineno", 0) for part in parts)])
        lines = range(node.lineno, last_line + 1)
        if any((file, line, True) in self._ran for line in lines):
            source = source or (THREAD, quote(heads[0] if heads and hasattr(node, "body") else node))
        elif self._ran and not any((file, line, False) in self._ran for line in lines):
            return
        statement = Statement(file, node.lineno, last_line, frozenset(reads - {"self", ""}), source)
        self._statements.append(statement)
        stored = [part for part in named if isinstance(part.ctx, ast.Store)]
        writes = {name for part in stored for name in (last_name(part), last_name(getattr(part, "value", part)))}
        for call in calls:
            writes |= self._parameters.get(last_name(call.func), set())
            writes |= {SEEDS} if "seed" in last_name(call.func).lower() else set()
            if isinstance(call.func, ast.Attribute) and call.args and isinstance(node, ast.Expr) and call is node.value:
                writes.add(last_name(call.func.value))  # as in `times.append(...)`
        if function and (isinstance(node, ast.Return) or any(isinstance(part, ast.Yield) for part in parts)):
            writes.add(function.name)
        for name in writes - {"self", *aliases}:
            self._writers.setdefault(name, []).append(statement)

    def of_line(self, file: str, line: int, *, unaffected: Collection[str] = ()) -> Origin | None:
        """Return the nearest source behind a line. The `unaffected` names are known to be the same in both runs."""
        return self._search([(statement, None) for statement in self._at(file, line)], unaffected)

    def of_names(self, names: Iterable[str]) -> Origin | None:
        return self._search([(one, name) for name in names for one in self._writers.get(name, ())], ())

    def read_at(self, file: str, line: int) -> set[str]:
        return {name for statement in self._at(file, line) for name in statement.reads}

    def _at(self, file: str, line: int) -> list[Statement]:
        return [one for one in self._statements if one.file == file and one.line <= line <= one.last_line]

    def is_left_blank(self, name: str) -> bool:
        return any(one.source and one.source[0] == BLANK for one in self._writers.get(name, ()))

    def _search(self, starts: list[tuple[Statement, str | None]], unaffected: Collection[str]) -> Origin | None:
        waiting, seen, blank = deque(starts), set(unaffected), None
        while waiting:
            statement, name = waiting.popleft()
            if statement.source:
                origin = Origin(*statement.source, statement.file, statement.line, None if name == SEEDS else name)
                if origin.kind != BLANK:
                    return origin
                blank = (
                    blank or origin
                )  # Most such memory is filled before it is read, so any other source is likelier.
            for read in sorted(statement.reads - seen):
                seen.add(read)
                waiting += ((writer, read) for writer in self._writers.get(read, ()))
        return blank


def _simple_statements(
    node: ast.AST, function: ast.FunctionDef | None
) -> Iterator[tuple[ast.stmt, ast.FunctionDef | None]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child, function
        if not isinstance(child, ast.expr):
            yield from _simple_statements(child, child if isinstance(child, ast.FunctionDef) else function)


def _heads(node: ast.stmt) -> list[ast.AST]:
    """Return a statement's own expressions, without those of the statements inside it."""
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.withitem)]


def _aliases(tree: ast.AST) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((one.asname or one.name, one.name) for one in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and node.module.partition(".")[0] in _LIBRARIES:
            yield from ((one.asname or one.name, f"{node.module}.{one.name}") for one in node.names)


_LIBRARIES = (
    "concurrent", "datetime", "numpy", "os", "psutil", "random", "resource", "secrets", "tempfile", "time", "timeit",
    "torch", "uuid",
)  # fmt: skip


def _source_of(call: ast.Call, aliases: dict[str, str]) -> tuple[str, str] | None:
    first, *rest = chain(call.func) or [""]
    dotted = ".".join([aliases.get(first, first), *rest])
    kind = next((kind for kind, pattern in _SOURCES.items() if re.fullmatch(pattern, dotted)), None)
    return (kind, quote(call)) if kind else None
