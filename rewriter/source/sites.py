"""The places in a syntax tree that can be wrapped, and wrapping them in memory, where line numbers do not move."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from rewriter.script.calls import ALIAS, has_calls, is_start, is_wrapper, users_nodes
from rewriter.script.text import Source
from rewriter.script.wrapping import SiteKind, Wrappable, kind_of, subject_of, wrap_node


@dataclass(frozen=True)
class Site:
    """A place to wrap.

    `index` counts the file's loops and calls, ours aside, so a site holds for the file both with and without
    our calls. `line` is for people, and is that of the file as it was read.
    """

    kind: SiteKind
    line: int
    index: int


def wrappables(tree: ast.AST) -> list[Wrappable]:
    """Return the nodes that `Site.index` counts."""
    return [node for node in users_nodes(tree) if isinstance(node, Wrappable)]


def wrapped_sites(tree: ast.Module) -> list[Site]:
    nodes = enumerate(wrappables(tree))
    return [Site(kind_of(node), node.lineno, index) for index, node in nodes if is_wrapper(subject_of(node))]


def existing_calls(data: bytes, name: str) -> tuple[set[Site], str | None]:
    """Return the sites that a file has wrapped, and its call of `start`."""
    if ALIAS.encode() not in data or not has_calls(tree := Source(data, name).tree):
        return set(), None
    starts = [ast.unparse(node).replace("'", '"') for node in tree.body if is_start(node)]
    return set(wrapped_sites(tree)), starts[0] if starts else None


def rewrite_tree(tree: ast.Module, sites: Iterable[Site]) -> ast.Module:
    """Wrap the sites in place, keeping every line number. Adds no header, and leaves calls that are there."""
    nodes = wrappables(tree)
    for site in sites:
        if site.index >= len(nodes) or kind_of(nodes[site.index]) != site.kind:
            raise ValueError(f"the {site.kind} on line {site.line} is not in this tree")
        wrap_node(nodes[site.index])
    return tree
