"""The lines that we add at the top of a file, and where they go."""

import ast

from rewriter.script.calls import ALIAS, ALLOW_LATE_IMPORTS, IMPORT, KEEP_PLACE, MARK
from rewriter.script.text import NEWLINE, Edit, Source


def start_call(seed: int | str | None = None, every: str | None = None, saves: bool = True) -> str:
    given = {"seed": seed, "every": every, "saves": None if saves else False}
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


def header_edit(source: Source, start: str | None) -> Edit:
    body, count = source.tree.body, prelude_length(source.tree)
    line = (body[count - 1].end_lineno or 0) if count else 0
    if 0 < count < len(body):
        between = source.text[source.span(body[count - 1])[1] : source.span(body[count])[0]]
        if not NEWLINE.search(between.replace("\\\r\n", "").replace("\\\n", "").replace("\\\r", "")) and (
            "#" not in between
        ):
            place = source.span(body[count])[0]
            return Edit(place, place, f"{IMPORT}; {start}; " if start else f"{IMPORT}; ")

    if start is None:
        lines = [f"{IMPORT}  {MARK}  {KEEP_PLACE}"]
    elif any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in body[count:]):
        lines = [f"{IMPORT}  {MARK}", "", ALLOW_LATE_IMPORTS, start]
    else:
        lines = [f"{IMPORT}  {MARK}", "", start]
    found = NEWLINE.search(source.text)
    newline = found[0] if found else "\n"
    place = _place_after(source, line)
    if place == len(source.text) and source.text[-1:] not in ("", "\r", "\n"):
        return Edit(place, place, newline + newline.join(lines))
    return Edit(place, place, newline.join(lines) + newline)


def _place_after(source: Source, prelude_lines: int) -> int:
    """Go past the shebang, cookie and licence, but keep a comment with the statement that it describes."""
    place = None
    for index in range(prelude_lines, len(source.line_starts)):
        line = source.line(index).strip()
        if line and not line.startswith("#"):
            return source.line_starts[index if place is None else place]
        if not line and index >= 1:
            place = index + 1
    return len(source.text)
