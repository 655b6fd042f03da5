"""Taking our calls out of a file's bytes. It goes by structure, so edits and reformatting do not hinder it."""

import ast
import re
import warnings
from collections.abc import Iterator

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.script import calls
from rewriter.script.calls import ALIAS, ALLOW_LATE_IMPORTS, KEEP_PLACE, MARK
from rewriter.script.nodes import same_tree, walk
from rewriter.script.text import NEWLINE, Edit, Source

_OUR_COMMENT = re.compile(rf"{re.escape(MARK)}(\s*{re.escape(KEEP_PLACE)})?[ \t]*")


def is_instrumented(data: bytes) -> bool:
    if ALIAS.encode() not in data:
        return False
    try:
        return calls.has_calls(Source(data).tree)
    except DetrainError:
        debug.swallowed()
        return calls.seem_present(data)


def strip(data: bytes, name: str = "<source>") -> bytes:
    """Return the file without our calls. For a file as we wrote it, that is the original, byte for byte."""
    if ALIAS.encode() not in data:
        return data
    source = Source(data, name)
    if not calls.has_calls(source.tree):
        return data
    if line := calls.users_own_alias(source.tree):
        raise DetrainError(f"{name}:{line} uses {ALIAS} in a way that we did not write; rename or remove that use")
    wanted = calls.unwrap_tree(source.parse())
    # Dropping the parentheses is wrong only where the user has built a larger expression around our call.
    for keep_parentheses in (False, True):
        result = source.apply(cuts(source, keep_parentheses=keep_parentheses))
        with debug.suppress(DetrainError):
            if same_tree(Source(result, name).tree, wanted):
                return result
    raise DetrainError(f"cannot take our calls out of {name} without changing its meaning; remove `{ALIAS}` by hand")


def cuts(source: Source, *, keep_parentheses: bool = False) -> list[Edit]:
    """Return the edits that take our calls out, unchecked."""
    edits = []
    for node in walk(source.tree):
        if isinstance(node, ast.Call) and calls.is_wrapper(node):
            edits += _unwrap(source, node, keep_parentheses)
        elif isinstance(getattr(node, "body", None), list):
            edits += _statement_edits(source, node)
    return edits


def _unwrap(source: Source, call: ast.Call, keep_parentheses: bool) -> list[Edit]:
    text = source.text
    (start, end), (first, last) = source.span(call), source.span(call.args[0])
    opening = text.index("(", source.span(call.func)[1])
    if last == end:  # a generator expression that shares the call's parentheses
        return [Edit(start, opening)]
    before, after = text[opening + 1 : first], text[last : end - 1]
    if keep_parentheses or "#" in before + after or not _stands_alone(text, start, text[first:last]):
        comma = re.match(r"(?:[\s)]|#[^\r\n]*(?=[\r\n]))*,", after)
        return [Edit(start, opening), *([Edit(last + comma.end() - 1, last + comma.end())] if comma else [])]

    # The two spellings below are explained where they are made, in source/outline.py and source/codemod.py.
    if (
        re.fullmatch(r" \(*", before)
        and after in ("", ")")
        and re.fullmatch(r"\w \W", text[start - 2 : start] + text[first])
    ):
        start -= 1
    if isinstance(call.args[0], ast.Tuple) and before.lstrip(" ") == "(" and after == ")":
        first, last = first + 1, last - 1
    return [Edit(start, first), Edit(last, end)]


def _stands_alone(text: str, start: int, argument: str) -> bool:
    """Whether an argument of several lines still holds together without our parentheses."""
    if not NEWLINE.search(argument) or _parses(f"if {argument}: pass"):
        return True
    # It also does inside the user's own brackets, which is where stray white space does no harm.
    lead = text[max(text.rfind("\n", 0, start), text.rfind("\r", 0, start)) + 1 : start]
    return _parses(f"{text[:start]}\n{text[start:]}") if lead.strip() else _parses(f"{text[:start]} {text[start:]}")


def _parses(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(NEWLINE.sub("\n", text))
    except SyntaxError:
        debug.swallowed()
        return False
    return True


def _statement_edits(source: Source, parent: ast.AST) -> Iterator[Edit]:
    for field in ("body", "orelse", "finalbody"):
        block = getattr(parent, field, None)
        if not isinstance(block, list):
            continue
        emptied = parent is not source.tree and all(map(calls.is_inserted, block))
        for index, statement in enumerate(block):
            if not calls.is_inserted(statement):
                continue
            if emptied and index == 0:
                start, end = source.span(statement)
                mark = re.compile(rf"[ \t]*{_OUR_COMMENT.pattern}").match(source.text, end)
                yield Edit(start, mark.end() if mark else end, "pass")
                continue
            yield from _drop_statement(source, statement)
            if calls.is_start(statement):
                yield from _drop_lines_above(source, statement, block[index - 1] if index else parent)
            elif index == 0 and parent is source.tree and statement.lineno == 1 and len(block) > 1:
                yield from _drop_blank_lines(source, statement.end_lineno or 1, block[1])


def _drop_statement(source: Source, statement: ast.stmt) -> Iterator[Edit]:
    text, (start, end) = source.text, source.span(statement)
    line_start = source.line_starts[statement.lineno - 1]
    last_line = (statement.end_lineno or 1) - 1
    line_end = source.line_starts[last_line] + len(source.line(last_line))
    before, after = text[line_start:start], text[end:line_end].rstrip("\r\n")
    if follower := re.match(r"\s*;\s*(?=[^\s#])", after):
        yield Edit(start, end + follower.end())
    elif before.strip():
        mark = re.match(rf"\s*{_OUR_COMMENT.pattern}$", after)
        yield Edit(line_start + len(before.rstrip().removesuffix(";")), end + (mark.end() if mark else 0))
    elif comment := _OUR_COMMENT.sub("", after.lstrip(" \t;")).rstrip():
        yield Edit(start, end + len(after), comment if comment.startswith("#") else f"# {comment}")
    else:
        yield Edit(line_start, line_end)
        if line_end == len(text) and text[-1] not in "\r\n":
            yield from _drop_final_newline(source, statement.lineno - 1)


def _drop_final_newline(source: Source, index: int) -> Iterator[Edit]:
    """A header that ends a file with no final newline was given one to stand on."""
    body = source.tree.body
    if len(body) > 1 and calls.is_import(body[-2]):
        index = body[-2].lineno - 1
    if index:
        line = source.line(index - 1)
        yield Edit(source.line_starts[index - 1] + len(line.rstrip("\r\n")), source.line_starts[index])


def _drop_lines_above(source: Source, start: ast.stmt, previous: ast.AST) -> Iterator[Edit]:
    """Drop our note to linters, and the blank lines between our import and `start`."""
    floor = getattr(previous, "end_lineno", None) or 0
    for index in range(floor if floor <= start.lineno else getattr(previous, "lineno", 0), start.lineno - 1):
        if source.line(index).strip() == ALLOW_LATE_IMPORTS:
            yield Edit(source.line_starts[index], source.line_starts[index + 1])
    if calls.is_import(previous):
        yield from _drop_blank_lines(source, floor, start)


def _drop_blank_lines(source: Source, first: int, before: ast.stmt) -> Iterator[Edit]:
    for index in range(first, before.lineno - 1):
        if source.line(index).strip():
            break
        yield Edit(source.line_starts[index], source.line_starts[index + 1])
