"""Which places of which files a script needs wrapped."""

import ast
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewriter.errors import DetrainError
from rewriter.script.library_code import training_loops
from rewriter.script.wrapping import Wrappable
from rewriter.source.finder import Finder, Finding
from rewriter.source.graph import Graph
from rewriter.source.modules import Library, Modules
from rewriter.source.scopes import LoopNode, Scope
from rewriter.source.sites import Site, wrappables
from rewriter.source.values import Values
from rewriter.source.words import last_name
from rewriter.workspace.paths import import_boundary, in_environment, real, shown
from rewriter.workspace.programs import program_at

Place = tuple[Path, int]


@dataclass(frozen=True)
class Survey:
    """The training loops that one script can reach."""

    entry: Path
    findings: list[Finding]
    unread: list[str]  # why each imported module that could not be read was left out
    functions: Sequence[str] = ()  # the libraries' functions that the user has named, whose loops the runtime wraps

    @property
    def has_training(self) -> bool:
        return bool(self.findings or self.functions)

    def sites(self) -> dict[Path, list[Site]]:
        """Return what can be wrapped, by real path. The script is always there."""
        sites: dict[Path, list[Site]] = {self.entry: []}
        for finding in self.findings:
            if not finding.obstacle:
                sites.setdefault(finding.file, []).append(finding.site)
        return sites


def parse_place(text: str, script: Path | None = None) -> Place:
    """Read FILE:LINE. The file is looked for in the working folder, and then beside the script."""
    match = re.fullmatch(r"(.+):([0-9]{1,9})", text, re.DOTALL)
    if not match:
        raise DetrainError(
            f"--loop {text} is not FILE:LINE; give the line of a for or while, as in train.py:42, "
            "or a library's function, as in package.module:Class.method"
        )
    path = Path(match[1])
    if script and not os.path.exists(path) and os.path.exists(script.parent / path):
        path = script.parent / path
    return real(path), int(match[2])


def survey(
    entry: Path,
    *,
    root: Path,
    loops: Iterable[str | Place] = (),
    library: Library | None = None,
    is_known_script: bool = True,
    functions: Sequence[str] = (),
) -> Survey:
    """Find the training loops that `entry` can reach. `loops` and `functions` are those that the user has named.

    If its top level reaches none and the user says that it is a script, something that we cannot see must call its
    functions (a launcher, `fire.Fire`), so those are taken as starting points.
    """
    entry, library = real(entry), library or Library()
    modules = Modules(entry, import_boundary(entry, real(root)), library)
    places = [parse_place(place, entry) if isinstance(place, str) else (real(place[0]), place[1]) for place in loops]
    named = [_node_at(place, library) for place in places]
    own = {name: own_loops(name, modules) for name in functions}
    named += [each for loops in own.values() for each in loops]
    installed = [name for name in functions if not own[name]]
    if (program := program_at(entry)) and not program.home:
        named += [(modules.entry, _main_call(modules.entry))]
    values = Values(modules)
    roots = [modules.entry, *(scope for scope, _ in named)]
    findings = Finder(Graph(values, roots), named, installed).findings()
    if is_known_script and not findings:
        roots = [one for one in modules.entry.descendants() if not one.is_class]
        findings = Finder(Graph(values, roots), (), installed).findings()
    return Survey(entry, findings, list(modules.unread.values()), installed)


def own_loops(name: str, modules: Modules) -> list[tuple[Scope, Wrappable]]:
    """Return the loops of `package.module:Class.method`, if that is the project's code and not a library's."""
    module, _, function = name.partition(":")
    path = modules.locate(module, 0, modules.entry.path)
    if path is None:
        return []
    scope = modules.load(path)
    for part in function.split("."):
        scope = scope and next((child for child in scope.children.values() if child.name == part), None)
    if not (scope and isinstance(scope.node, ast.FunctionDef) and (loops := training_loops(scope.node))):
        raise DetrainError(f"{shown(path)} has no function {function} with a loop in it; check --loop {name}")
    return [(scope, loop) for loop in loops]


def _main_call(program: Scope) -> ast.Call:
    """A console program ends with `sys.exit(main())`."""
    exit_call = [node for node in ast.walk(program.node) if isinstance(node, ast.Expr)][-1].value
    assert isinstance(exit_call, ast.Call) and isinstance(exit_call.args[0], ast.Call)
    return exit_call.args[0]


def plan_rewrite(
    entry: Path, *, root: Path, loops: Iterable[str | Place] = (), seed_only: bool = False
) -> dict[Path, list[Site]]:
    """Return the sites to wrap, by real path. The script is always among the keys, if only with no site."""
    return {real(entry): []} if seed_only else survey(entry, root=root, loops=loops).sites()


def _node_at(place: Place, library: Library) -> tuple[Scope, Wrappable]:
    path, line = place
    if in_environment(path):
        raise DetrainError(
            f"{shown(path)} belongs to an installed library; name its function, as in package.module:Class.method"
        )
    module = library.read(path)
    candidates: list[tuple[Scope, Wrappable]] = []
    for scope in module.descendants():
        candidates += [(scope, loop.node) for loop in scope.loops]
    for scope in module.descendants():
        nodes = [event.node for event in scope.events if isinstance(event.node, ast.Call)]
        candidates += [(scope, node) for node in nodes if _may_be_trainer(node)]

    def at(line: int) -> list[tuple[Scope, Wrappable]]:
        return [(scope, node) for scope, node in candidates if node.lineno <= line <= _last_line_of_head(node)]

    # Our lines have moved the others since the same command was last given, and it must still mean the same loop.
    shifted = line
    for added in library.added_lines.get(path, ()):
        shifted += added <= shifted
    moved = at(shifted) if path in library.added_lines else []
    nodes_in_order = wrappables(module.node) if moved else []
    wrapped = {nodes_in_order[site.index] for site in library.wrapped[path]} if moved else set()
    found = [pair for pair in moved if pair[1] in wrapped] or at(line) or moved
    if found:
        return found[0]
    lines = sorted({node.lineno for _, node in candidates if isinstance(node, LoopNode)}, key=lambda n: abs(n - line))
    remedy = f"the nearest loop is on line {lines[0]}" if lines else "that file has no loop at all"
    raise DetrainError(f"{shown(path)}:{line} is not the line of a for, a while or a fit call; {remedy}")


def _may_be_trainer(call: ast.Call) -> bool:
    return last_name(call.func) in ("fit", "learn", "optimize", "run", "train")


def _last_line_of_head(node: Wrappable) -> int:
    head = node if isinstance(node, ast.Call) else node.test if isinstance(node, ast.While) else node.iter
    return head.end_lineno or node.lineno
