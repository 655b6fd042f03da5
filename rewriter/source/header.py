"""The lines that we add at the top of a file."""

import ast
from collections.abc import Iterable

from rewriter.script.calls import ALIAS, ALLOW_LATE_IMPORTS, IMPORT, KEEP_PLACE, MARK


def start_call(
    seed: int | str | None = None, every: str | None = None, saves: bool = True, functions: Iterable[str] = ()
) -> str:
    loop = " ".join(dict.fromkeys(functions)) or None
    given = {"seed": seed, "every": every, "saves": None if saves else False, "loop": loop}
    options = [f", {name}={value!r}".replace("'", '"') for name, value in given.items() if value is not None]
    return f"{ALIAS}.start(__name__{''.join(options)})"


def prelude_length(tree: ast.Module) -> int:
    """Count the statements that must stay first: the docstring and `__future__` imports."""
    count = int(ast.get_docstring(tree, clean=False) is not None)
    for statement in tree.body[count:]:
        if not (isinstance(statement, ast.ImportFrom) and statement.module == "__future__" and not statement.level):
            break
        count += 1
    return count


def header_text(tree: ast.Module, start: str | None) -> str:
    """Return our import and the call of `start`, with the comments that keep linters from moving either."""
    if start is None:
        return f"{IMPORT}  {MARK}  {KEEP_PLACE}\n"
    has_imports = any(isinstance(each, ast.Import | ast.ImportFrom) for each in tree.body[prelude_length(tree) :])
    return "\n".join([f"{IMPORT}  {MARK}", "", *[ALLOW_LATE_IMPORTS] * has_imports, start, ""])
