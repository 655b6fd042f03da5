"""Letting LibCST decide an edit without letting it rewrite the file.

LibCST does not print every file back as it was: it drops some white space, and encodes some characters anew. It is
also many times slower than `ast`. So it is shown only an outline, in which `pass` stands for the statements that will
not change, and only what it adds is taken from its output, to be spliced into the original bytes.

A place is carried between the file, the outline and the output as the number of visible characters before it, which
no change of white space can affect.
"""

import ast
import itertools
import keyword
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from rewriter.script.calls import ALIAS, EXIT
from rewriter.script.remove import cuts
from rewriter.script.text import NEWLINE, Edit, Source

_VISIBLE = re.compile(r"\S")
_TIGHT_KEYWORD = re.compile(rf"\b({'|'.join(keyword.kwlist)}|match)(?=[-+~*.([{{'\"])")  # As in `for x in[1, 2]:`


class Outline:
    """A file cut down to its `prelude` and the statements that hold one of the `chosen` nodes."""

    def __init__(self, source: Source, prelude: Sequence[ast.stmt], chosen: Sequence[ast.stmt | ast.Call]) -> None:
        self._source, self._kept = source, sorted((node.lineno, node.col_offset) for node in (*prelude, *chosen))
        self._chosen = {source.span(one)[1] - 1 if isinstance(one, ast.Call) else source.span(one)[0] for one in chosen}
        self._origins: list[int] = []  # For each visible character of the outline, its offset in the file.
        pieces, done = [], 0
        for start, end in sorted(self._folds()):
            pieces += [source.text[done:start], "pass"]
            self._origins += _visible(source.text, done, start) + [start] * len("pass")
            done = end
        self._origins += _visible(source.text, done)
        self.text = _TIGHT_KEYWORD.sub(r"\1 ", NEWLINE.sub("\n", "".join([*pieces, source.text[done:]])))

    def places(self, printed: str) -> list[tuple[int, int]]:
        """Return where the chosen nodes stand in the outline as LibCST prints it, for `WrapLoops`."""
        places = ((number, column) for number, line in enumerate(printed.split("\n"), 1) for column in _visible(line))
        return [place for place, origin in zip(places, self._origins, strict=False) if origin in self._chosen]

    def splice(self, output: str) -> bytes:
        """Return the file's bytes with what has been added to the outline in `output`."""
        edits, count, done = [], 0, 0
        for start, end, _ in sorted(cuts(Source(output.encode(self._source.encoding)))):
            count += len(_visible(output, done, start))
            edits.append(self._insertion(output[max(start, done) : end], count))
            done = max(done, end)
        return self._source.apply(edits)

    def _insertion(self, added: str, count: int) -> Edit:
        """Place text that follows `count` visible characters, on the right side of any white space."""
        text, starts = self._source.text, self._source.line_starts
        place = self._origins[count] if count < len(self._origins) else len(text)
        if added.startswith(")"):
            place = self._origins[count - 1] + 1
        elif "\n" in added or place == len(text):  # Whole lines, which end as their neighbours do.
            line = bisect_left(starts, place + 1) - 1
            place = place if place == len(text) else starts[line]
            ending = NEWLINE.search(text, starts[line - 1] if EXIT in added else 0)
            added = added.replace("\n", ending[0] if ending else "\n")
        elif added.startswith(ALIAS) and text[place - 1 : place].isalpha():
            added = " " + added.replace("(", "( ", 1)  # The inner space tells `restore` that the outer one is ours.
        return Edit(place, place, added)

    def _folds(self) -> Iterator[tuple[int, int]]:
        """Yield the span of each run of statements that holds nothing to keep."""
        holders: list[ast.AST] = [self._source.tree]
        for holder in holders:
            holders += [*getattr(holder, "handlers", ()), *getattr(holder, "cases", ())]
            for field in ("body", "orelse", "finalbody"):
                for is_kept, group in itertools.groupby(getattr(holder, field, ()), self._holds_kept):
                    run = list(group)
                    if is_kept:
                        holders += run
                    else:
                        yield self._start(run[0]), self._source.span(run[-1])[1]

    def _holds_kept(self, statement: ast.stmt) -> bool:
        first = (getattr(statement, "decorator_list", None) or [statement])[0]
        end = (statement.end_lineno or 0, statement.end_col_offset or 0)
        return bisect_left(self._kept, (first.lineno, first.col_offset)) < bisect_left(self._kept, end)

    def _start(self, statement: ast.stmt) -> int:
        if decorators := getattr(statement, "decorator_list", None):
            return self._source.text.rindex("@", 0, self._source.span(decorators[0])[0])
        return self._source.span(statement)[0]


def _visible(text: str, start: int = 0, end: int | None = None) -> list[int]:
    return [found.start() for found in _VISIBLE.finditer(text, start, len(text) if end is None else end)]
