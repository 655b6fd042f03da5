"""`detrain-rewrite instrument`: put our calls into scripts, and into the modules that hold their loops."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import rewriter
from rewriter.cli.console import show, tell
from rewriter.cli.diff import show_diff
from rewriter.cli.scripts import (
    Named,
    Script,
    add_script_arguments,
    collector_paused,
    find_scripts,
    given_paths,
    named_loops,
    warn_of_obstacles,
)
from rewriter.errors import DetrainError
from rewriter.script.remove import is_instrumented, strip
from rewriter.script.text import read_bytes
from rewriter.source.header import start_call
from rewriter.source.modules import Library
from rewriter.source.plan import Survey
from rewriter.source.sites import Site, existing_calls
from rewriter.workspace.backups import Change, apply_changes
from rewriter.workspace.legacy import legacy_backup, listed_path
from rewriter.workspace.locate import folders_above, opened
from rewriter.workspace.manifest import Entry, Manifest
from rewriter.workspace.paths import real, shown
from rewriter.workspace.project import checkpoint_folder
from rewriter.workspace.replace import Replacement, replace_all
from rewriter.workspace.settings import load_settings, parse_seed

EXAMPLES = """\
examples:
  detrain-rewrite instrument train.py
  detrain-rewrite instrument train.py --seed 7 --every 200steps
  detrain-rewrite instrument train.py --loop engine.py:42 --diff
  detrain-rewrite instrument train.py --loop library.engine:Trainer.fit"""


@dataclass
class _FilePlan:
    """What the command wants of one file."""

    root: Path
    sites: set[Site] = field(default_factory=set)
    scripts: list[Path] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_arguments(parser)
    parser.add_argument("--seed", metavar="N", help="the seed, or `random` (default 42)")
    parser.add_argument("--every", metavar="INTERVAL", help="how often to save: 90s, 5m or 200steps (default 5m)")
    parser.add_argument("--seed-only", action="store_true", help="make it repeatable, and wrap no loop")
    parser.add_argument("--diff", action="store_true", help="show the changes, and write nothing")
    parser.add_argument("--no-backup", action="store_true", help="write no FILE.orig; `restore` works without it")
    parser.add_argument(
        "--hook", action="store_true", help="for pre-commit: no backup or manifest, and other files are passed over"
    )
    parser.epilog = EXAMPLES


@collector_paused()
def main(args: argparse.Namespace) -> int:
    if args.seed_only and (args.loop or args.from_trace is not None):
        raise DetrainError("--seed-only wraps no loop, so it cannot go with --loop or --from-trace; drop one")
    scripts = find_scripts(given_paths(args), are_named=not args.hook)
    roots = list(dict.fromkeys(script.root for script in scripts))
    for root in roots:
        load_settings(root, seed=args.seed, every=args.every)
    seed = None if args.seed is None else parse_seed(args.seed)
    named, every = named_loops(args, scripts), args.every and "".join(args.every.split()).lower()
    start = start_call(seed, every, not args.seed_only, named.functions)

    folders = [] if args.hook else [one for root in roots for one in (checkpoint_folder(root), *folders_above(root))]
    with opened(folders, lock=not args.diff) as manifests:
        plans, surveys = _plans(args, scripts, named)
        if args.hook:
            keep_start = seed is None and not (every or named.functions)
            changes, replacements = [], _hook_replacements(plans, start, keep_start=keep_start)
        else:
            changes = _changes(plans, start, manifests)
            replacements = [Replacement(change.entry.path, change.before, change.after) for change in changes]
        backups = {}
        if args.hook and not args.diff:
            replace_all([one for one in replacements if one.after != one.before])
        elif not args.diff:
            backups = apply_changes(changes, backup=not args.no_backup)

    for one in reversed(replacements):
        if args.diff:
            show_diff(one.path, one.before, one.after)
        elif one.after != one.before or not args.hook:
            _report(one, plans.get(one.path), backups.get(one.path))
    warn_of_obstacles(surveys, dict.fromkeys(finding for one in surveys for finding in one.findings))
    return 0


def _plans(
    args: argparse.Namespace, scripts: Sequence[Script], named: Named
) -> tuple[dict[Path, _FilePlan], list[Survey]]:
    library = Library()
    plans: dict[Path, _FilePlan] = {}
    surveys = []
    for script in scripts:
        found = Survey(script.path, [], []) if args.seed_only else script.survey(named, library)
        if not ((found.findings if args.hook else found.has_training) or args.seed_only):
            if script.is_named:
                raise _nothing_found(shown(script.path), found.unread)
            continue
        _check_not_shadowed(script.path.parent)
        surveys.append(found)
        for path, sites in found.sites().items():
            plan = plans.setdefault(path, _FilePlan(script.root))
            plan.sites.update(sites)
            plan.scripts.append(script.path)
    if not plans and not args.hook:
        where = ", ".join(map(str, args.paths))
        raise _nothing_found(where, []) if scripts else DetrainError(f"{where} holds no Python file; give a script")
    # Scripts go last: a module's calls do nothing until its script has them too.
    return dict(sorted(plans.items(), key=lambda item: item[0] in item[1].scripts)), surveys


def _nothing_found(where: str, unread: Sequence[str]) -> DetrainError:
    aside = f" (an imported module could not be read: {unread[0]})" if unread else ""
    return DetrainError(
        f"no training loop found in {where}{aside}; name it with --loop FILE:LINE, or only seed it with --seed-only"
    )


def _check_not_shadowed(folder: Path) -> None:
    for path in (folder / "rewriter.py", folder / "rewriter" / "__init__.py"):
        if os.path.isfile(path) and real(path) != real(Path(rewriter.__file__)):
            raise DetrainError(f"{shown(path)} would shadow our package `rewriter`; rename it")


def _rewritten(path: Path, before: bytes, sites: set[Site], start: str | None) -> bytes:
    from rewriter.source.insert import instrument  # libcst is slow to load, and --help needs none of it

    return instrument(before, list(sites), start=start, name=shown(path))


def _hook_replacements(plans: dict[Path, _FilePlan], start: str, *, keep_start: bool) -> list[Replacement]:
    """A hook only adds: it cannot know the --loop and --seed with which a committed file was instrumented."""
    replacements = []
    for path, plan in plans.items():
        before = read_bytes(path, shown(path))
        sites, old_start = existing_calls(before, shown(path))
        if old_start and any(each.sites for each in plans.values()):
            old_start = old_start.replace(", saves=False", "")
        new_start = start if path in plan.scripts and not (old_start and keep_start) else old_start
        replacements.append(Replacement(path, before, _rewritten(path, before, plan.sites | sites, new_start)))
    return replacements


def _changes(plans: dict[Path, _FilePlan], start: str, manifests: dict[Path, Manifest]) -> list[Change]:
    scripts = {script for plan in plans.values() for script in plan.scripts}
    for root in {plan.root for plan in plans.values()}:
        manifests[checkpoint_folder(root)].adopt(root)
    listed = {path: manifest for manifest in manifests.values() for path in manifest.entries}
    changes = []
    for path, manifest in listed.items():  # modules that these scripts needed before, and no longer do
        entry = manifest.entries[path]
        if path not in plans and entry.scripts and scripts.issuperset(entry.scripts) and os.path.isfile(path):
            before = read_bytes(path, shown(path))
            if is_instrumented(before):
                changes.append(Change(manifest, entry, before, strip(before, shown(path)), []))
    for path, plan in plans.items():
        manifest = listed.get(path) or manifests[checkpoint_folder(plan.root)]
        entry = manifest.entries.get(path) or Entry(path, plan.root)
        before = read_bytes(path, shown(path))
        old_sites, old_start = existing_calls(before, shown(path))
        _settle_unhashed(manifest, entry, is_ours=is_instrumented(before))
        others = [script for script in entry.scripts if script not in scripts and os.path.exists(script)]
        is_script = path in plan.scripts
        # What another script needs of a shared module stays.
        is_shared = bool(others) or not (is_script or entry.scripts)
        sites = plan.sites | old_sites if is_shared else plan.sites
        after = _rewritten(path, before, sites, start if is_script else old_start)
        changes.append(Change(manifest, entry, before, after, [*others, *plan.scripts]))
    return changes


def _settle_unhashed(manifest: Manifest, entry: Entry, *, is_ours: bool) -> None:
    for line in [line for line in manifest.unhashed if listed_path(line, entry.root) == entry.path]:
        if not is_ours and legacy_backup(entry.path):
            raise DetrainError(
                f"{shown(entry.path)} is still rewritten by DETrain; run `detrain-rewrite restore` first"
            )
        manifest.unhashed.remove(line)


def _report(replacement: Replacement, plan: _FilePlan | None, backup: Path | None) -> None:
    name = shown(replacement.path)
    if plan is None:
        show(f"restored {name}, which no longer needs our calls")
    elif replacement.after == replacement.before:
        show(f"{name} is already instrumented")
    else:
        lines = [str(line) for line in sorted({site.line for site in plan.sites})]
        parts = ["seeded"] if replacement.path in plan.scripts else []
        parts += [f"wrapped line{'s' * (len(lines) > 1)} {', '.join(lines)}"] if lines else []
        parts += [f"backup in {shown(backup)}"] if backup else []
        show(f"instrumented {name}: {'; '.join(parts)}", "green")
        if backup and backup.suffix != ".orig":
            tell(f"{name}.orig is not ours, so it was left as it is")
