"""Making the traced copy of a project's module: the same lines, with marks at its loops and its updates by hand."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Literal

from rewriter.source.header import prelude_length
from rewriter.source.modules import Library, Modules
from rewriter.source.signs import RULES, Context
from rewriter.source.values import Values
from rewriter.source.words import last_name, quote

ALIAS = "_detrain_marks"
TRAINER_METHODS = ("fit", "train")
# These updates call nothing that could be watched, so the rules that read the source have to point them out.
_BY_HAND = ("update-by-hand", "update-in-place", "session-run")


@dataclass(frozen=True)
class MarkedSite:
    """A loop, or a call that may hold one."""

    file: str
    line: int
    last_line: int
    kind: Literal["for", "while", "call"]
    code: str


@dataclass
class Marked:
    code: CodeType
    sites: list[MarkedSite] = field(default_factory=list)


def mark(file: str) -> Marked:
    """Calls that `instrument` put into the file are left out."""
    modules = Modules(Path(file), Path(file).parent, Library())
    tree, values = modules.entry.node, Values(modules)
    assert isinstance(tree, ast.Module)
    updates: dict[ast.AST, ast.expr | None] = {}
    for scope in modules.entry.descendants():
        for event in scope.events:
            context = Context(event, scope, values, is_own=False)
            if event.statement and (sign := next(filter(None, (RULES[name](context) for name in _BY_HAND)), None)):
                updates[event.statement] = sign.changed
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    marker = _Marker(file, updates, any(word in ast.unparse(node) for node in imports for word in ("numba", "triton")))
    marker.visit(tree)
    place, body = prelude_length(tree), list[ast.stmt]()
    for statement in tree.body[place:]:
        body += [statement, _statement("defined", statement)]
    header = ast.parse(f"import rewriter.diagnose.tracing.marks as {ALIAS}").body
    tree.body[place:] = header + body
    return Marked(compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True), marker.sites)


def _call(name: str, where: ast.AST, *arguments: Any) -> ast.Call:
    nodes = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in arguments]
    return ast.copy_location(ast.Call(ast.Attribute(ast.Name(ALIAS, ast.Load()), name, ast.Load()), nodes, []), where)


def _statement(name: str, where: ast.AST, *arguments: Any) -> ast.stmt:
    statement = ast.copy_location(ast.Expr(_call(name, where, *arguments)), where)
    for node in ast.walk(statement):
        ast.copy_location(node, where)
    return statement


class _Marker(ast.NodeTransformer):
    def __init__(self, file: str, updates: dict[ast.AST, ast.expr | None], has_compiler: bool) -> None:
        self.sites: list[MarkedSite] = []
        self._file, self._updates, self._has_compiler = file, updates, has_compiler

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            calls = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
            for call in (call for call in calls if last_name(call.func) in TRAINER_METHODS):
                self.sites.append(MarkedSite(self._file, call.lineno, call.end_lineno or 0, "call", quote(call)))
            return node
        if isinstance(node, ast.FunctionDef) and node.decorator_list and self._has_compiler:
            return node  # Numba and Triton refuse code that calls us.
        before = []
        if node in self._updates:
            before.append(_statement("update", node, quote(node), *_identity(self._updates[node], node)))
        self.generic_visit(node)
        if isinstance(node, ast.For):
            self._note(node, "for", f"for {quote(node.target).strip('()')} in {quote(node.iter)}")
            node.iter = _call("loop", node.iter, node.iter, self._file, node.lineno)
        elif isinstance(node, ast.While):
            self._note(node, "while", f"while {quote(node.test)}")
            before.append(_statement("enter_while", node, self._file, node.lineno))
            turn = _call("turn_while", node.test, self._file, node.lineno)
            node.test = ast.copy_location(ast.BoolOp(ast.And(), [turn, node.test]), node.test)
        return [*before, node] if before else node

    def _note(self, node: ast.For | ast.While, kind: Literal["for", "while"], code: str) -> None:
        self.sites.append(MarkedSite(self._file, node.lineno, node.body[-1].end_lineno or 0, kind, code))


def _identity(weights: ast.expr | None, statement: ast.AST) -> list[Any]:
    """Return expressions that tell these weights from others that the same line updates, and that do nothing else."""
    is_in_place = isinstance(statement, ast.AugAssign | ast.Expr)
    while isinstance(weights, ast.Attribute) and weights.attr == "data":
        weights, is_in_place = weights.value, True
    harmless = ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.expr_context
    if weights is None or not all(isinstance(node, harmless) for node in ast.walk(weights)):
        return []
    match ast.parse(ast.unparse(weights), mode="eval").body:
        case ast.Attribute(holder, name):
            return [holder, name]
        case ast.Subscript(holder, index):
            return [holder, index]
        case plain:
            return [plain] if is_in_place else []
