"""Adding our calls to a file's bytes, with proof that nothing else changed."""

import ast
from collections.abc import Sequence

import libcst as cst

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.script import calls
from rewriter.script.calls import ALIAS, IMPORT
from rewriter.script.nodes import same_tree
from rewriter.script.remove import cut_calls, strip
from rewriter.script.text import NEWLINE, Edit, Source
from rewriter.source.header import header_edit, prelude_length
from rewriter.source.sites import Site, Wrappable, exits_of, kind_of, subject_of, wrap_node, wrappables

_HOLE = "SUBJECT"


def instrument(data: bytes, sites: Sequence[Site], *, start: str | None, name: str = "<source>") -> bytes:
    """Return the file with exactly these sites wrapped, and with the `start` call if one is given.

    A file that already says the same, however it is laid out, comes back as it is.
    """
    current = Source(data, name)
    current.check_depth()
    bare = strip(data, name)
    if ALIAS in current.text and (line := calls.users_own_alias(current.tree)):
        raise DetrainError(f"{name}:{line} has a name of its own, {ALIAS}, that would shadow ours; rename it")
    source = current if bare == data else Source(bare, name)
    everything = wrappables(source.tree) if sites else []
    nodes = [everything[index] for index in sorted({site.index for site in sites})]
    edits = [header_edit(source, start), *(edit for node in nodes for edit in _wrap(source, node))]
    edits += [_before_exit(source, statement) for node in nodes for _, statement in exits_of(node)]

    # The same change, made to the tree, is what the new text must parse to.
    wanted = source.tree
    for node in nodes:
        wrap_node(node)
    place = prelude_length(wanted)
    wanted.body[place:place] = ast.parse(f"{IMPORT}\n{start or ''}").body
    if bare != data and _says_the_same(current, wanted):
        return data

    result = source.apply(edits)
    try:
        written = Source(result, name)
        written.check_compiles()
        proven = same_tree(written.tree, wanted) and cut_calls(written) == bare
    except DetrainError:
        debug.swallowed()
        current.check_compiles()  # the fault may be the file's own
        proven = False
    if not proven:
        raise DetrainError(
            f"cannot prove that rewriting {name} is reversible, so nothing was changed; "
            "use `detrain-rewrite run`, which touches no file"
        )
    return result


def _says_the_same(current: Source, wanted: ast.Module) -> bool:
    """Compare with our import left out: an import sorter is free to move and respell it."""
    found, expected = ([node for node in tree.body if not calls.is_import(node)] for tree in (current.tree, wanted))
    has_import = len(found) == len(current.tree.body) - 1
    return has_import and same_tree(ast.Module(found, []), ast.Module(expected, []))


def _wrap(source: Source, node: Wrappable) -> list[Edit]:
    """Let libcst shape the call, and take only its two ends: libcst does not give every byte back.

    Whatever we add besides the call is spelled so that `strip` can tell: doubled parentheses for a pair that
    was not there, and a space inside the call for a space put before it.
    """
    subject = subject_of(node)
    start, end = source.span(subject)
    argument = cst.Name(_HOLE)
    if isinstance(subject, ast.Tuple | ast.Yield | ast.YieldFrom) and not _stands_as_argument(source.text[start:end]):
        argument = argument.with_changes(lpar=[cst.LeftParen()] * 2, rpar=[cst.RightParen()] * 2)
    space = " " if source.text[start - 1 : start].isalpha() else ""  # as in `for x in[1, 2]:`
    call = cst.Call(
        func=cst.Attribute(cst.Name(ALIAS), cst.Name(calls.WRAPPERS[kind_of(node)])),
        args=[cst.Arg(argument)],
        whitespace_before_args=cst.SimpleWhitespace(space),
    )
    opening, closing = cst.Module([]).code_for_node(call).split(_HOLE)
    return [Edit(start, start, space + opening), Edit(end, end, closing)]


def _before_exit(source: Source, statement: ast.stmt) -> Edit:
    """Give the call a line of its own, if the statement has one."""
    start, line_start = source.span(statement)[0], source.line_starts[statement.lineno - 1]
    indent, above = source.text[line_start:start], source.line(statement.lineno - 2)
    if indent.strip() or above.rstrip("\r\n").endswith("\\"):
        return Edit(start, start, f"{calls.EXIT}; ")
    return Edit(line_start, line_start, indent + calls.EXIT + above[len(above.rstrip("\r\n")) :])


def _stands_as_argument(text: str) -> bool:
    """False for a bare tuple or `yield`. `ast` cannot tell, as it forgets parentheses."""
    try:
        call = cst.parse_expression("f(" + NEWLINE.sub("\n", text) + ")")
    except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
        debug.swallowed()
        return False
    return isinstance(call, cst.Call) and len(call.args) == 1 and not isinstance(call.args[0].comma, cst.Comma)
