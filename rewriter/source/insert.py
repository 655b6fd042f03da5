"""Adding our calls to a file's bytes, with proof that nothing else changed."""

import ast
import sys
from collections.abc import Sequence

import libcst as cst
from libcst.metadata import MetadataWrapper

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.script import calls
from rewriter.script.nodes import same_tree
from rewriter.script.remove import cuts, strip
from rewriter.script.text import MAX_DEPTH, Source
from rewriter.script.wrapping import exits_of, wrap_node
from rewriter.source.codemod import AddHeader, WrapLoops
from rewriter.source.header import header_text, prelude_length
from rewriter.source.outline import Outline
from rewriter.source.sites import Site, wrappables


def instrument(data: bytes, sites: Sequence[Site], *, start: str | None, name: str = "<source>") -> bytes:
    """Return the file with exactly these sites wrapped, and with the `start` call if one is given.

    A file that already says the same, however it is laid out, comes back as it is.
    """
    current = Source(data, name)
    current.check_depth()
    bare = strip(data, name)
    if calls.ALIAS in current.text and (line := calls.users_own_alias(current.tree)):
        raise DetrainError(f"{name}:{line} has a name of its own, {calls.ALIAS}, that would shadow ours; rename it")
    source = current if bare == data else Source(bare, name)
    everything = wrappables(source.tree) if sites else []
    nodes = [everything[index] for index in sorted({site.index for site in sites})]
    chosen = [*nodes, *(statement for node in nodes for _, statement in exits_of(node))]
    prelude = source.tree.body[: prelude_length(source.tree)]
    outline, header = Outline(source, prelude, chosen), header_text(source.tree, start)

    # The same change, made to the syntax tree, is what the new text must parse to.
    wanted = source.tree
    for node in nodes:
        wrap_node(node)
    wanted.body[len(prelude) : len(prelude)] = ast.parse(header).body
    if bare != data and _says_the_same(current, wanted):
        return data

    try:
        written = Source(_transform(outline, header, len(prelude)), name)
        written.check_compiles()
        if same_tree(written.tree, wanted) and written.apply(cuts(written)) == bare:
            return written.data
    except (DetrainError, cst.ParserSyntaxError, cst.CSTValidationError):
        debug.swallowed()
        current.check_compiles()  # The fault may be the file's own.
    raise DetrainError(
        f"cannot prove that rewriting {name} is reversible, so nothing was changed; "
        "use `detrain-rewrite run`, which touches no file"
    )


def _transform(outline: Outline, header: str, prelude: int) -> bytes:
    """Run the two transformers over a file's outline, and return the file with what they added."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 8 * MAX_DEPTH)  # LibCST takes several frames for each level of a tree.
    try:
        module = cst.parse_module(outline.text).with_changes(has_trailing_newline=outline.text[-1:] in ("", "\n"))
        module = MetadataWrapper(module, unsafe_skip_copy=True).visit(WrapLoops(outline.places(module.code)))
        module = module.visit(AddHeader(header, prelude))
        return outline.splice(module.code)
    finally:
        sys.setrecursionlimit(limit)


def _says_the_same(current: Source, wanted: ast.Module) -> bool:
    """Compare with our import left out: an import sorter is free to move and respell it."""
    found, expected = ([node for node in tree.body if not calls.is_import(node)] for tree in (current.tree, wanted))
    has_import = len(found) == len(current.tree.body) - 1
    return has_import and same_tree(ast.Module(found, []), ast.Module(expected, []))
