"""One experiment keeps one folder: what a resumed set-up made under a new name is joined to what the first one made."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from rewriter.runtime.outputs import vault
from rewriter.runtime.outputs.journal import Journal
from rewriter.runtime.outputs.ledger import FOLDER, Version, is_file
from rewriter.runtime.outputs.rewind import Manifest

_NOTE = "aliases"
_VARYING = re.compile(r"(?:[0-9a-f]{4,}(?<![a-f]{8})|\d+)(?:[-_:.T]?(?:[0-9a-f]{4,}|\d+))*")


def shape(name: str) -> str:
    """Blank out the counters, dates and hexadecimal ids in a name."""
    return _VARYING.sub("#", name)


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def is_asked_for(name: str) -> bool:
    """A name that stands on the command line is the user's choice, and not the clock's."""
    return any(name in re.split(r"[=/\\]", word) for word in sys.argv[1:])


def match(journal: Journal, before: Manifest, target: Manifest, *, edited: bool) -> dict[str, str]:
    """Pair each path that the script has just made with one that it first made from the same place, in order."""
    made = [path for path in journal.touched if path in journal.entries and journal.entries[path].now]
    new = [path for path in made if not target.get(path) and not before.get(path) and not journal.entries[path].origin]
    old = [path for path, cut in target.items() if cut and not before.get(path) and path not in journal.touched]
    sites = {path: journal.entries[path].site for path in old}
    candidates = _leaves(old, sites)
    pairs: dict[str, str] = {}
    for path in _leaves(new, journal.touched):
        now = translate(path, pairs)
        if now in target and now != path:
            continue
        for first in candidates:
            cut = target[first]
            same_kind = cut is not None and is_file(cut.version) == is_file(journal.entries[path].now)
            if same_kind and _same_place(sites[first], journal.touched[path], first, now, edited=edited):
                pair = _outermost(path, first, new, old)
                if not (edited and is_asked_for(os.path.basename(pair[0]))):
                    pairs[pair[0]] = pair[1]
                    candidates.remove(first)
                break
    return pairs


def translate(path: str, pairs: dict[str, str]) -> str:
    for new in sorted(pairs, key=len, reverse=True):
        if is_under(path, new):
            return pairs[new] + path[len(new) :]
    return path


def move_own(journal: Journal, folders: dict[str, str]) -> None:
    """Move this rank's files out of new folders that the ranks share, before the rank that made them removes them."""
    for path in sorted(journal.entries, reverse=True):
        if path not in folders and (first := translate(path, folders)) != path:
            if os.path.isfile(path) and not journal.entries[path].shared:
                _merge(journal, path, first)
                continue
            journal.did_move(path, first)
            journal.ledger.set_entry(path, None)


def follow(pairs: dict[str, str], here: str) -> None:
    """Hydra has made the new folder the working one."""
    if (there := translate(here, pairs)) != here:
        os.chdir(there)


def join(journal: Journal, pairs: dict[str, str]) -> None:
    """Move what lies under each new name to the first one, and leave a symbolic link for code that holds the new."""
    known, links = dict(journal.ledger.notes.get(_NOTE, {})), {}
    for new, first in pairs.items():
        # TensorBoard would read the events twice, and writes them only through the file that it has open.
        if "tfevents" not in os.path.basename(new):
            links[translate(os.path.dirname(new), pairs) + os.sep + os.path.basename(new)] = first
    journal.ledger.note(_NOTE, known | {journal.ledger.shorten(a): journal.ledger.shorten(b) for a, b in links.items()})
    for new in sorted(pairs, key=len, reverse=True):
        _merge(journal, new, pairs[new])
    link(journal)


def link(journal: Journal) -> None:
    """Saved state may hold the names from any earlier resume, so all of them are needed."""
    for new, first in _known(journal):
        with contextlib.suppress(OSError):
            if not os.path.lexists(new):
                os.makedirs(os.path.dirname(new), exist_ok=True)
                os.symlink(os.path.relpath(first, os.path.realpath(os.path.dirname(new))), new, os.path.isdir(first))


def unlink(journal: Journal) -> None:
    for new, first in _known(journal):
        with contextlib.suppress(OSError):
            if os.path.islink(new) and os.path.realpath(new) == first:
                os.unlink(new)
                # Such as Hydra's folder for the day of the resume.
                while (entry := journal.entries.get(new := os.path.dirname(new))) and not entry.origin:
                    if is_under(first, new):
                        break
                    os.rmdir(new)


def first_of(journal: Journal, link: str) -> str | None:
    return dict(_known(journal)).get(link)


def _known(journal: Journal) -> Iterator[tuple[str, str]]:
    for new, first in journal.ledger.notes.get(_NOTE, {}).items():
        yield journal.ledger.expand(new), journal.ledger.expand(first)


def _leaves(paths: list[str], sites: dict[str, str]) -> list[str]:
    """Leave out the folders that one call made on its way to another: how many depends on what was there."""
    on_the_way = {(os.path.dirname(path), sites[path]) for path in paths if not sites[path].endswith("open")}
    return [path for path in paths if (path, sites[path]) not in on_the_way]


def _same_place(first_site: str, site: str, first: str, now: str, *, edited: bool) -> bool:
    alike = shape(os.path.basename(first)) == shape(os.path.basename(now))
    if first_site == site and (alike or not edited):
        return True
    # Lines move when comments are edited, which does not make it another run.
    return alike and re.sub(r":\d+", "", first_site) == re.sub(r":\d+", "", site)


def _outermost(new: str, first: str, made_now: list[str], made_first: list[str]) -> tuple[str, str]:
    """Of `runs/0815/models` and `runs/0930/models`, it is the folders above that differ."""
    while os.path.basename(new) == os.path.basename(first):
        above = os.path.dirname(new), os.path.dirname(first)
        if above[0] not in made_now or above[1] not in made_first:
            break
        new, first = above
    return new, first


def _merge(journal: Journal, new: str, first: str) -> None:
    entry = journal.entries.get(new)
    if os.path.isdir(new) and not os.path.islink(new):
        if first in journal.entries and not os.path.isdir(first):
            journal.will_become(first, FOLDER)
            journal.done(first)
        os.makedirs(first, exist_ok=True)
        for name in os.listdir(new):
            _merge(journal, os.path.join(new, name), os.path.join(first, name))
        os.rmdir(new)
    elif not os.path.lexists(first):
        if entry and first not in journal.entries:
            journal.enter(first, entry.site)
        if entry:
            journal.will_move(new, first)
        os.makedirs(os.path.dirname(first), exist_ok=True)
        os.rename(new, first)
        if entry:
            journal.did_move(new, first)
            journal.done(first)
            journal.done(new, moved=True)
    else:  # The first folder has such a file, which a C library wrote or somebody has changed. It is the one to stay.
        name = vault.new_name(new)
        journal.ledger.set_version(name, Version(kept=True))
        journal.vault.take(name, new)
        if entry:
            journal.did_move(new, first)
            for handle in journal.handles_of(first):
                handle.point(first)
    if new in journal.entries:
        journal.ledger.set_entry(new, None)
