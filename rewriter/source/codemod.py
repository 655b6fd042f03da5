"""What we change in a file, as two LibCST transformers: one wraps the loops, and a later one adds the header.

They decide what is added and where. `outline.py` sees to it that no other byte of the file changes.
`libcst.matchers` and `libcst.codemod` are not used, as importing them takes longer than all the rest.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

import libcst as cst
from libcst.metadata import PositionProvider

from rewriter.script.calls import ALIAS, EXIT, WRAPPERS

Place = tuple[int, int]

_EXIT = cst.Expr(cst.parse_expression(EXIT))


class WrapLoops(cst.CSTTransformer):
    """Wrap the chosen loops and trainer calls, and announce the chosen ways out of a loop.

        for batch in loader:     ->    for batch in _detrain.loop(loader):
        while step < total:      ->    while _detrain.loop_while(step < total):
            break                ->        _detrain.loop_exit()
                                           break
        model.fit(x, y)          ->    _detrain.fit(model.fit)(x, y)

    `chosen` has a line and column for each: of a statement's first character, or of a call's last.
    """

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, chosen: Iterable[Place]) -> None:
        super().__init__()
        self._places = sorted(chosen)

    def on_visit(self, node: cst.CSTNode) -> bool:
        return not isinstance(node, cst.BaseExpression) or self._holds(*self._span(node))

    def leave_For(self, original_node: cst.For, updated_node: cst.For) -> cst.For:
        if not self._is_chosen(original_node):
            return updated_node
        return updated_node.with_changes(iter=_wrapped(updated_node.iter, WRAPPERS["for"]))

    def leave_While(self, original_node: cst.While, updated_node: cst.While) -> cst.While:
        if not self._is_chosen(original_node):
            return updated_node
        return updated_node.with_changes(test=_wrapped(updated_node.test, WRAPPERS["while"]))

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        if not self._is_chosen(original_node):
            return updated_node
        return updated_node.with_changes(func=_wrapped(updated_node.func, WRAPPERS["call"]))

    def leave_Break(
        self, original_node: cst.Break | cst.Return, updated_node: cst.BaseSmallStatement
    ) -> cst.BaseSmallStatement | cst.FlattenSentinel[cst.BaseSmallStatement]:
        return cst.FlattenSentinel([_EXIT, updated_node]) if self._is_chosen(original_node) else updated_node

    leave_Return = leave_Break

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement | cst.FlattenSentinel[cst.BaseStatement]:
        """Give the announcement a line of its own, where the `break` or `return` had one."""
        first, *rest = updated_node.body
        if first is not _EXIT:
            return updated_node
        announcement = cst.SimpleStatementLine([first], leading_lines=updated_node.leading_lines)
        return cst.FlattenSentinel([announcement, updated_node.with_changes(body=rest, leading_lines=())])

    def _is_chosen(self, node: cst.CSTNode) -> bool:
        first, last = self._span(node)
        return self._holds(last, last) if isinstance(node, cst.Call) else self._holds(first, first)

    def _holds(self, first: Place, last: Place) -> bool:
        return bisect_left(self._places, first) < bisect_right(self._places, last)

    def _span(self, node: cst.CSTNode) -> tuple[Place, Place]:
        position = self.get_metadata(PositionProvider, node)
        return (position.start.line, position.start.column), (position.end.line, position.end.column - 1)


def _wrapped(subject: cst.BaseExpression, function: str) -> cst.Call:
    """Return `_detrain.function(subject)`, inside the user's parentheses but for a pair that the subject needs."""
    left, right = list(subject.lpar), list(subject.rpar)
    if left and isinstance(subject, cst.Tuple | cst.GeneratorExp):
        subject = subject.with_changes(lpar=[left.pop()], rpar=[right.pop(0)])
    else:
        # An argument cannot be a bare tuple or `yield`. The pair is doubled so that `restore` knows it for ours.
        pairs = 2 if isinstance(subject, cst.Tuple | cst.Yield) else 0
        subject = subject.with_changes(lpar=[cst.LeftParen()] * pairs, rpar=[cst.RightParen()] * pairs)
    return cst.Call(cst.Attribute(cst.Name(ALIAS), cst.Name(function)), [cst.Arg(subject)], lpar=left, rpar=right)


class AddHeader(cst.CSTTransformer):
    """Put our import, and `start` if any, after the first `prelude` statements: the docstring and `__future__`."""

    def __init__(self, header: str, prelude: int) -> None:
        super().__init__()
        self._header = [cst.ensure_type(line, cst.SimpleStatementLine) for line in cst.parse_module(header).body]
        self._prelude = prelude

    def visit_Module(self, node: cst.Module) -> bool:
        return False  # Only the top level matters.

    def leave_Module(self, original_node: cst.Module, updated_node: cst.Module) -> cst.Module:
        module, body, index, prelude = updated_node, list(updated_node.body), 0, self._prelude
        while prelude:
            line = cst.ensure_type(body[index], cst.SimpleStatementLine)
            if prelude < len(line.body):  # As in `"Docstring"; main()`, where the header has to share the line.
                ours = [each.body[0] for each in self._header]
                body[index] = line.with_changes(body=[*line.body[:prelude], *ours, *line.body[prelude:]])
                return module.with_changes(body=body)
            index, prelude = index + 1, prelude - len(line.body)

        # LibCST keeps the comments at the top of a file apart from its first statement.
        top = () if index else module.header
        if index < len(body):
            above, below = _split_comments([*top, *body[index].leading_lines], is_top=not index)
            body[index], footer = body[index].with_changes(leading_lines=below), module.footer
        else:
            above, footer = [*top, *module.footer], ()
        body[index:index] = [self._header[0].with_changes(leading_lines=above), *self._header[1:]]
        return module.with_changes(header=module.header if index else (), body=body, footer=footer)


def _split_comments(lines: Sequence[cst.EmptyLine], is_top: bool) -> tuple[Sequence[cst.EmptyLine], ...]:
    """Split at the last blank line: a licence stays above the header, and a statement keeps its own comment.

    Line 1 does not count, since a `coding` comment may follow it, and has to stay on line 2.
    """
    blanks = [index for index, line in enumerate(lines) if not line.comment and (index or not is_top)]
    place = blanks[-1] + 1 if blanks else len(lines)
    return lines[:place], lines[place:]
