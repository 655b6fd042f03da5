"""The Python code that `%time`, `%%capture` and `%prun` are given as text.

It is read as if it stood in the magic's place. The magic gets a call of `run` instead, so the code has a file name and
a source as any cell has, and can be given our calls.
"""

from __future__ import annotations

import ast
import itertools
import re
import sys
from typing import Any

from rewriter import debug
from rewriter.notebook.cells import Cell, compiled

_RUN_PYTHON = ("time", "capture", "prun")
_OPTIONS = re.compile(r"\s*((-[lsTD]\s+\S+|-[rq]|--no-raise-error)\s+)*")
_cells: list[Cell] = []
"""Functions that hold a magic refer to its code by an index here, and may outlive the extension."""


def magic_of(node: object) -> list[str]:
    """For the call that IPython makes of a magic, return its name, its line and, for a cell magic, its body."""
    match node:
        case ast.Expr(value):
            return magic_of(value)
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_line_magic" | "run_cell_magic"), args):
            texts = [each.value for each in args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            return texts if len(texts) == len(args) > 1 else []
    return []


def expand(cell: Cell, shell: Any) -> None:
    """Make a cell of each magic's code, and have the magic run that."""
    calls = [node for node in ast.walk(cell.tree) if isinstance(node, ast.Call)]
    found: dict[tuple[int, int], Cell] = {}
    for call in calls:
        magic = magic_of(call)
        if not magic or magic[0] not in _RUN_PYTHON:
            continue
        options = match[0] if len(magic) == 2 and (match := _OPTIONS.match(magic[1])) else ""
        with debug.suppress(SyntaxError, ValueError):  # The magic reports it.
            inner = found[call.lineno, call.col_offset] = _cell_of(magic[-1][len(options) :], shell)
            silencer = ";" if inner.source.rstrip().endswith(";") else ""
            text = f"{options}__import__('sys').modules['{__name__}'].run({len(_cells)}){silencer}"
            call.args[-1] = ast.copy_location(ast.Constant(text), call.args[-1])
            _cells.append(inner)
            cell.inner.append(inner)
            cell.origins |= inner.origins
            cell.named |= inner.named
    if found:
        cell.flat = [_Inlining(found).visit(ast.Module(group, [])).body for group in cell.flat]


def _cell_of(text: str, shell: Any) -> Cell:
    source = shell.transform_cell(text)
    filename = shell.compile.cache(source, shell.execution_count - 1, raw_code=text)
    inner = Cell(filename, source, shell.transform_ast(shell.compile.ast_parse(source, filename)))
    expand(inner, shell)
    inner.codes = codes_of(inner.tree, filename, shell.compile.flags)
    return inner


def codes_of(tree: ast.Module, filename: str, flags: int) -> list[Any]:
    """Compile a magic's code for `run`. Its last expression is the magic's value."""
    flags &= ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    match tree.body:
        case [*before, ast.Expr(value)]:
            return [compiled(each, filename, flags) for each in (ast.Module(before, []), ast.Expression(value))]
    return [compiled(tree, filename, flags)]


def run(index: int) -> Any:
    caller = sys._getframe(1)
    value = None
    for code in _cells[index].codes:
        value = eval(code, caller.f_globals, caller.f_locals)
    return value


class _Inlining(ast.NodeTransformer):
    def __init__(self, cells: dict[tuple[int, int], Cell]) -> None:
        self._cells = cells

    def visit(self, node: ast.AST) -> Any:
        call = node.value if isinstance(node, ast.Expr | ast.Assign) else None
        inner = self._cells.get((call.lineno, call.col_offset)) if call and magic_of(call) else None
        if inner is None:
            return self.generic_visit(node)
        statements = list(itertools.chain(*inner.flat))
        if isinstance(node, ast.Assign) and statements and isinstance(statements[-1], ast.Expr):
            node.value = statements[-1].value
            return [*statements[:-1], node]
        return statements or node
