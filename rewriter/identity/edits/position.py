"""How far a function on the stack has got, as a path through its statements that outlasts harmless edits."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection

from rewriter.identity.edits.program import FUNCTIONS, LOOPS
from rewriter.identity.edits.syntax import constant_name

Path = list[tuple[str, int]]
"""For each nested block, its field in the statement around it, and the index of the statement that is running."""

_REPEATING = (*LOOPS, ast.comprehension)


def path_to(body: list[ast.stmt], line: int, first_turns: Collection[int]) -> tuple[Path, int | None]:
    """Return the path to the statement at `line`, after which nothing in this body has run.

    It leads into a loop only if the loop's header is on one of `first_turns`. Also return how many loops it led into,
    or None if the last statement may have made its calls more than once. The path is empty if there is none.
    """
    path: Path = []
    name, block, loops = "body", body, 0
    while True:
        counted = [statement for statement in block if _is_counted(statement)]
        here = [index for index, statement in enumerate(counted) if _spans(statement, line)]
        if not here:
            return path, None
        path.append((name, here[-1]))
        statement = counted[here[-1]]
        if isinstance(statement, (ast.For, ast.While)):
            head = statement.iter if isinstance(statement, ast.For) else statement.test
            fields = ["body"] if any(statement.lineno <= n <= (head.end_lineno or 0) for n in first_turns) else []
        else:
            fields = {ast.If: ["body", "orelse"], ast.With: ["body"], ast.Try: ["body"]}.get(type(statement), [])
        name = next((each for each in fields if any(_spans(s, line) for s in getattr(statement, each))), "")
        if not name:
            return path, None if any(isinstance(node, _REPEATING) for node in ast.walk(statement)) else loops
        block = getattr(statement, name)
        loops += isinstance(statement, LOOPS)


def _is_counted(statement: ast.stmt) -> bool:
    """The others may come and go without harm, if nothing uses what they define."""
    return not (isinstance(statement, (*FUNCTIONS, ast.Import, ast.ImportFrom)) or constant_name(statement))


def _spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def up_to(block: list[ast.stmt], path: Path, *, other_branches: bool) -> list[ast.stmt]:
    """Return the statements up to the end of the path, with or without the branches that this process did not take."""
    places = [index for index, statement in enumerate(block) if _is_counted(statement)]
    if not path or path[0][1] >= len(places):
        return block
    end = places[path[0][1]]
    last = block[end]
    if len(path) > 1 and isinstance(getattr(last, path[1][0], None), list):
        last, taken = copy.copy(last), path[1][0]
        for name in ("body", "orelse", "handlers", "finalbody"):
            if name == taken:
                setattr(last, name, up_to(getattr(last, name), path[1:], other_branches=other_branches))
            elif hasattr(last, name) and not (other_branches and isinstance(last, ast.If)):
                setattr(last, name, [])
    return [*block[:end], last]
