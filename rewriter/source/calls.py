"""Our calls, as they stand in a syntax tree: recognising, adding and dropping them."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from rewriter.source.nodes import children, walk

ALIAS = "_detrain"
RUNTIME = "rewriter.runtime"

TypeHandler = Literal["for", "while", "call"]
Wrappable = ast.For | ast.AsyncFor | ast.While | ast.Call

WRAPPERS: dict[TypeHandler, str] = {"for": "loop", "while": "loop_while", "call": "fit"}
EXIT = f"{ALIAS}.loop_exit()"
_FIELDS: dict[TypeHandler, str] = {"for": "iter", "while": "test", "call": "func"}


@dataclass(frozen=True)
class Site:
    """A place to wrap.

    `index` counts the file's loops and calls, ours aside, so a site holds for the file both with and without
    our calls. `line` is for people, and is that of the file as it was read.
    """

    kind: TypeHandler
    line: int
    index: int


def kind_of(node: Wrappable) -> TypeHandler:
    return "call" if isinstance(node, ast.Call) else "while" if isinstance(node, ast.While) else "for"


def subject_of(node: Wrappable) -> ast.expr:
    """Return what gets wrapped: the iterable, the test or the callee."""
    subject: ast.expr = getattr(node, _FIELDS[kind_of(node)])
    return subject


def _called(node: ast.AST) -> str | None:
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and getattr(node.func.value, "id", "") == ALIAS
    ):
        return node.func.attr
    return None


def is_wrapper(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call)
        and _called(node) in WRAPPERS.values()
        and len(node.args) == 1
        and not node.keywords
        and not isinstance(node.args[0], ast.Starred)
    )


def is_start(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and _called(node.value) == "start"


def is_import(node: ast.AST) -> bool:
    match node:
        case ast.Import(names=[ast.alias(name="rewriter.runtime", asname="_detrain")]):
            return True
        # What a linter's fix makes of it.
        case ast.ImportFrom(module="rewriter", level=0, names=[ast.alias(name="runtime", asname="_detrain")]):
            return True
    return False


def is_exit(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and _called(node.value) == "loop_exit"


def is_header(node: ast.AST) -> bool:
    """Tell whether a whole statement is ours."""
    return is_start(node) or is_exit(node) or (isinstance(node, ast.Import | ast.ImportFrom) and is_import(node))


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


def users_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield every node but ours, parents first, in an order that our calls do not change."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call) and is_wrapper(node):
            pending.append(node.args[0])
        elif not (isinstance(node, ast.stmt) and is_header(node)):
            yield node
            pending += reversed(children(node))


def wrappables(tree: ast.AST) -> list[Wrappable]:
    """Return the nodes that `Site.index` counts."""
    return [node for node in users_nodes(tree) if isinstance(node, Wrappable)]


def wrapped_sites(tree: ast.Module) -> list[Site]:
    nodes = enumerate(wrappables(tree))
    return [Site(kind_of(node), node.lineno, index) for index, node in nodes if is_wrapper(subject_of(node))]


def users_own_alias(tree: ast.Module) -> int | None:
    """Return the first line on which the user's code binds or uses our name."""
    for node in users_nodes(tree):
        if isinstance(node, ast.alias):
            names = [node.asname or node.name.partition(".")[0]]
        elif isinstance(node, ast.keyword):
            continue
        else:
            names = [getattr(node, field, "") for field in ("id", "arg", "name", "rest")]
        if ALIAS in names:
            return int(getattr(node, "lineno", 1))
    return None


def has_calls(tree: ast.Module) -> bool:
    if any(map(is_import, tree.body)):
        return True
    nodes = [node for node in walk(tree) if is_header(node) or is_wrapper(node)]
    # Without our import, `_detrain.loop(...)` is ours only if the name is nobody else's.
    return any(map(is_import, nodes)) or (bool(nodes) and users_own_alias(tree) is None)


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


def unwrap_tree(tree: ast.Module) -> ast.Module:
    """Drop our calls in place, keeping every line number."""

    def bare(value: object) -> object:
        while isinstance(value, ast.Call) and is_wrapper(value):
            value = value.args[0]
        return value

    for node in users_nodes(tree):
        for field, value in ast.iter_fields(node):
            if isinstance(value, list) and value:
                kept = [bare(item) for item in value if not is_header(item)]
                setattr(node, field, kept if kept or node is tree else [ast.copy_location(ast.Pass(), value[0])])
            elif isinstance(value, ast.Call):
                setattr(node, field, bare(value))
    return tree
