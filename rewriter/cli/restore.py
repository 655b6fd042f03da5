"""`detrain-rewrite restore`: take our calls out, keep every edit, and put back output files that are set aside."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rewriter.cli import set_aside
from rewriter.cli.console import show, tell
from rewriter.cli.diff import show_diff
from rewriter.cli.runs import is_finished, stored_runs, title
from rewriter.errors import DetrainError
from rewriter.script.remove import is_instrumented, strip
from rewriter.script.text import MAX_BYTES, read_bytes
from rewriter.workspace.backups import keep_copy, release
from rewriter.workspace.folders import walk
from rewriter.workspace.legacy import legacy_backup, listed_path
from rewriter.workspace.locate import entries_here, folders_above, folders_here, opened, root_for
from rewriter.workspace.manifest import BACKUP_SUFFIX, Entry, Manifest, digest
from rewriter.workspace.paths import real, shown
from rewriter.workspace.replace import Replacement, replace_all, sweep

EXAMPLES = """\
examples:
  detrain-rewrite restore                  every file that the manifest lists
  detrain-rewrite restore train.py --diff  show what would change in one"""


@dataclass
class _Job:
    path: Path
    manifest: Manifest | None = None
    entry: Entry | None = None
    lines: tuple[str, ...] = ()  # its lines in inst.file that have no hashes
    before: bytes | None = None  # None if the file is gone
    after: bytes | None = None
    from_backup: Path | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a file or folder (default: all listed)")
    parser.add_argument("--diff", action="store_true", help="show the changes, and write nothing")
    parser.add_argument("--hook", action="store_true", help="for pre-commit: leave backups and the manifest alone")
    parser.epilog = EXAMPLES


def main(args: argparse.Namespace) -> int:
    if args.hook and not args.paths:
        raise DetrainError("--hook does not read the manifest; name the files to restore")
    named = [real(path) for path in args.paths]
    # Each checkpoint folder, with a path inside the project that it serves.
    folders = [] if args.hook else [(folder, path) for path in named for folder in folders_above(path)]
    folders += [] if named else [(folder, Path.cwd()) for folder in folders_here()]
    with opened([folder for folder, _ in folders], lock=not args.diff) as manifests:
        sources = list(dict.fromkeys((manifests[folder], root_for(folder, near)) for folder, near in folders))
        jobs = _jobs(sources, named)
        for job in jobs:
            _prepare(job)
        jobs = [job for job in jobs if job.manifest or job.after != job.before]
        if args.diff:
            for job in jobs:
                show_diff(job.path, job.before or b"", job.after or b"")
        else:
            _carry_out(jobs, is_hook=args.hook)
        homes = () if args.diff else dict.fromkeys((manifest.folder, root) for manifest, root in sources)
        returned = [set_aside.put_back(folder, root) for folder, root in homes]
        if not jobs and not args.hook and not any(returned):
            remedy = "" if named else ": no file is listed; `detrain-rewrite restore FOLDER` searches without the list"
            tell(f"nothing to restore{remedy}")
        if jobs and not args.diff:
            _mention_what_remains(sources)
    return 0


def _jobs(sources: Sequence[tuple[Manifest, Path]], named: Sequence[Path]) -> list[_Job]:
    wanted = set(named)

    def is_wanted(path: Path) -> bool:
        return not wanted or path in wanted or not wanted.isdisjoint(path.parents)

    jobs: dict[Path, _Job] = {}
    for manifest, root in sources:
        own = entries_here(manifest, root)
        for entry in manifest.entries.values() if named else own:
            if is_wanted(entry.path):
                jobs.setdefault(entry.path, _Job(entry.path, manifest, entry))
        for line in manifest.unhashed:
            path = listed_path(line, root)
            if path is None and not named:
                tell(
                    f"warning: inst.file lists {line.strip()}, which is outside this project, so it was left alone",
                    "yellow",
                )
            elif path and is_wanted(path):
                job = jobs.setdefault(path, _Job(path, manifest))
                job.lines += (line,)
    for path in named:
        if os.path.isdir(path):
            files = [file for file in walk(path) if file.stat().st_size <= MAX_BYTES]
        elif BACKUP_SUFFIX.fullmatch(path.suffix):
            raise DetrainError(f"{shown(path)} is a backup; name {shown(path.with_suffix(''))} instead")
        else:
            files = [path]
        jobs |= {file: _Job(file) for file in files if file not in jobs}
    return list(jobs.values())


def _prepare(job: _Job) -> None:
    if not job.manifest or os.path.lexists(job.path):
        job.before = job.after = read_bytes(job.path, shown(job.path))
    if job.before is not None and is_instrumented(job.before):
        job.after = strip(job.before, shown(job.path))
    elif job.before is not None and job.lines and not job.entry and (backup := legacy_backup(job.path)):
        job.after, job.from_backup = strip(read_bytes(backup, shown(backup)), shown(backup)), backup


def _carry_out(jobs: Sequence[_Job], *, is_hook: bool) -> None:
    """Files first, then backups, then entries: after a kill at any point, running it again finishes the job."""
    sweep(job.path for job in jobs if job.manifest)
    reports = [_secure(job, is_hook) for job in jobs]
    # Scripts go first, as they came last.
    changed = {real(job.path): job for job in reversed(jobs) if job.after != job.before}
    replace_all([Replacement(path, job.before or b"", job.after or b"") for path, job in changed.items()])
    for job in jobs:
        if job.manifest:
            job.manifest.unhashed = [line for line in job.manifest.unhashed if line not in job.lines]
            if job.entry:
                release(job.manifest, job.entry, delete_backups=job.before is not None)
    for manifest in {job.manifest for job in jobs if job.manifest}:
        manifest.save()
    for report in reversed(reports):
        show(report)


def _secure(job: _Job, is_hook: bool) -> str:
    """Copy aside whatever would otherwise exist nowhere, and return what to tell the user afterwards."""
    name, backups = shown(job.path), job.entry.own_backups() if job.entry else {}
    if job.before is None:
        return f"{name} is gone" + (f"; left in place: {', '.join(map(shown, backups))}" if backups else "")
    if job.from_backup and job.manifest and job.after != job.before:
        kept = keep_copy(job.manifest, job.path, job.before)
        return f"restored {name} from DETrain's {shown(job.from_backup)}; what it held is in {shown(kept)}"
    if job.after != job.before:
        if not (job.entry or is_hook) and os.path.lexists(f"{job.path}.orig"):
            return f"restored {name}; {name}.orig is in no manifest, so it was left"
        is_edited = job.entry and digest(job.before) not in job.entry.written
        return f"restored {name}, keeping your edits" if is_edited else f"restored {name}"
    if job.manifest and backups and digest(job.before) not in backups.values():
        # Something other than an edit may have replaced the whole file.
        kept = [keep_copy(job.manifest, job.path, backup.read_bytes()) for backup in backups][-1]
        return f"{name} no longer held our calls; its backup is now {shown(kept)}"
    return f"{name} no longer held our calls"


def _mention_what_remains(sources: Sequence[tuple[Manifest, Path]]) -> None:
    for manifest, root in sources:
        if left := entries_here(manifest, root):
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            tell(f"still instrumented: {shown(left[0].path)}{more}; `detrain-rewrite restore` alone restores all")
    for folder in dict.fromkeys(manifest.folder for manifest, _ in sources):
        if runs := [run for run in stored_runs(folder) if not is_finished(run)]:
            more = f", as are {len(runs) - 1} more" if len(runs) > 1 else ""
            tell(
                f"warning: run {title(runs[0])} is unfinished{more}; a queued job would now go on without checkpoints, "
                "until the script is instrumented again",
                "yellow",
            )
