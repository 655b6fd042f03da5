"""The places in a syntax tree that can be wrapped, and wrapping them in memory, where line numbers do not move."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rewriter.script.calls import ALIAS, EXIT, WRAPPERS, has_calls, is_exit, is_start, is_wrapper, users_nodes
from rewriter.script.nodes import walk
from rewriter.script.text import Source

SiteKind = Literal["for", "while", "call"]
Wrappable = ast.For | ast.AsyncFor | ast.While | ast.Call

_FIELDS: dict[SiteKind, str] = {"for": "iter", "while": "test", "call": "func"}


@dataclass(frozen=True)
class Site:
    """A place to wrap.

    `index` counts the file's loops and calls, ours aside, so a site holds for the file both with and without
    our calls. `line` is for people, and is that of the file as it was read.
    """

    kind: SiteKind
    line: int
    index: int


def kind_of(node: Wrappable) -> SiteKind:
    return "call" if isinstance(node, ast.Call) else "while" if isinstance(node, ast.While) else "for"


def subject_of(node: Wrappable) -> ast.expr:
    """Return what gets wrapped: the iterable, the test or the callee."""
    subject: ast.expr = getattr(node, _FIELDS[kind_of(node)])
    return subject


def exits_of(node: Wrappable) -> list[tuple[list[ast.stmt], ast.stmt]]:
    """Return the statements that leave a loop unseen by its wrapper, each with the block that holds it.

    A `for` loop's wrapper hears of a `break`, but could not keep a resumed script out of the loop's `else`.
    """
    if not isinstance(node, ast.For | ast.While):
        return []
    wanted = (ast.Return, ast.Break) if isinstance(node, ast.While) or node.orelse else (ast.Return,)
    found: list[tuple[list[ast.stmt], ast.stmt]] = []
    blocks = [node.body]
    for block in blocks:
        for statement in block:
            if isinstance(statement, wanted):
                found.append((block, statement))
            elif isinstance(statement, ast.For | ast.AsyncFor | ast.While):
                blocks.append(statement.orelse)
            elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
                blocks += (getattr(part, field, []) for part in parts for field in ("body", "orelse", "finalbody"))
    return found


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


def wrap_node(node: Wrappable) -> None:
    subject, kind = subject_of(node), kind_of(node)
    if not is_wrapper(subject):
        name = ast.copy_location(ast.Name(ALIAS, ast.Load()), subject)
        callee = ast.copy_location(ast.Attribute(name, WRAPPERS[kind], ast.Load()), subject)
        setattr(node, _FIELDS[kind], ast.copy_location(ast.Call(callee, [subject], []), subject))
    for block, statement in exits_of(node):
        index = block.index(statement)
        if not (index and is_exit(block[index - 1])):
            block.insert(index, call := ast.parse(EXIT).body[0])
            for part in walk(call):
                ast.copy_location(part, statement)
