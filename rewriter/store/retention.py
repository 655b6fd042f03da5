"""Which checkpoints to keep, and removing the others so that a kill at any point harms none that stay."""

import os
from pathlib import Path

from rewriter import debug
from rewriter.store import disk, names
from rewriter.store.manifests import Group, Survey, lost_manifests

_WIDENING = 4
USUAL_KEEP = 3
# How many parts a rank keeps while it waits for the others to complete one of them.
MOST_WAITING = 8
_MOST_FALLBACKS = 3


def thin(numbers: list[int], keep: int) -> list[int]:
    """Choose the last two of `numbers` (newest first), and up to `keep` older ones at widening gaps.

    The n-th older one is the first of its block of 4**n numbers, so it stays put while newer ones come and go.
    If more than usual are wanted, those that the widening gaps leave over are spread evenly, for parallel replays.
    """
    chosen, older = numbers[:2], numbers[2:]
    for level in range(1, keep + 1):
        if not older:
            break
        width = _WIDENING**level
        chosen.append(min(number for number in older if number // width == older[0] // width))
        older = [number for number in older if number < chosen[-1]]
    if keep <= USUAL_KEEP:
        return chosen
    kept = [*numbers, 0]
    while len(kept) - 1 > keep + 2:  # Drop the one that leaves the smallest gap.
        spare = (index for index in range(len(kept) - 1) if kept[index] not in chosen)
        del kept[min(spare, key=lambda index: kept[index - 1] - kept[index + 1])]
    return kept[:-1]


def worth_keeping(found: Survey, keep: int, max_size: int | None) -> list[Group]:
    """Return the complete checkpoints that stay. The newest always does, whatever the cap."""
    complete = {group.number: group for group in found.complete}
    chosen = dict.fromkeys((*list(complete)[:2], *_fallbacks(found.complete), *thin(list(complete), keep)))
    kept = [complete[number] for number in chosen]
    while max_size is not None and len(kept) > 1 and _size(found.folder, kept) > max_size:
        kept.pop()
    return kept


def _fallbacks(groups: list[Group]) -> list[int]:
    """For each file of chunks in the newest checkpoint, choose the newest checkpoint that does without it."""
    chosen: list[int] = []
    exposed = {name for group in groups[:1] for part in group.parts.values() for name in part.chunk_files}
    for group in groups[1:]:
        if not exposed <= group.files:
            chosen.append(group.number)
            exposed &= group.files
    return chosen[:_MOST_FALLBACKS]


def waiting(found: Survey) -> list[Group]:
    """Return the checkpoints that slower ranks may yet complete."""
    newest = max((group.number for group in found.complete), default=-1)
    return [group for group in found.groups if group.number > newest and not group.problem]


def surplus(found: Survey, kept: list[Group], *, idle: bool = False, ended: bool = False) -> list[names.Entry]:
    """Return the files that `kept` does not need.

    Unless the run is `idle`, spare as well what other ranks may be writing or building on, and whatever is damaged
    or was set aside whole, since a person may want to look at it. With `ended`, a rank that has reached the newest
    checkpoint will save no other.
    """
    kept = list(kept)
    newest = {entry.rank: entry.number for group in reversed(found.groups) for entry in group.entries}
    newest_complete = max((group.number for group in found.complete), default=-1)
    if not idle:
        kept += waiting(found)[:MOST_WAITING]
        kept += [group for group in found.groups if group.problem]
        kept += [group for group in found.groups if any(newest[each.rank] == group.number for each in group.entries)]
        kept += [group for group in found.aside if group.complete or group.problem or group.number > newest_complete]
    needed = {name for group in kept for name in (*group.files, *(entry.name for entry in group.entries))}
    for group in () if idle else found.groups[1 if ended else 0 :]:
        needed.update(*(part.reserved for rank, part in group.parts.items() if newest[rank] == group.number))
    unreadable = {group.number for group in kept if group.problem}

    def is_spared(entry: names.Entry) -> bool:
        in_flight = not idle and entry.number > newest.get(entry.rank, -1)
        return entry.name in needed or entry.number in unreadable or in_flight

    return [entry for entry in found.entries if not is_spared(entry)]


def remove(found: Survey, doomed: list[names.Entry]) -> None:
    """Withdraw the manifests, then delete the data, so that no checkpoint is ever listed without its files."""
    newest = {entry.rank: entry.number for entry in found.entries}
    if doomed:
        debug.log(f"removing {', '.join(entry.name for entry in doomed)}, which no kept checkpoint needs")
    pending = [entry.name for entry in doomed if entry.kind == "pending"]
    for entry in doomed:
        if entry.kind not in ("json", "aside"):
            continue
        if entry.number == newest[entry.rank]:
            # Data with no later manifest would look like a checkpoint that has lost its own.
            pending.append(names.manifest(entry.number, entry.rank, "pending"))
            _rename(found.folder / entry.name, found.folder / pending[-1])
        else:
            disk.remove(found.folder / entry.name)
    for name in (*(entry.name for entry in doomed if entry.kind == "safetensors"), *pending):
        disk.remove(found.folder / name)


def remains(found: Survey, rank: int, before: int) -> list[names.Entry]:
    """Return what killed writers of this rank left of the checkpoints numbered below `before`."""
    own = [entry for entry in found.entries if entry.rank == rank and entry.number < before]
    begun = {entry.number for entry in own if entry.kind == "pending"}
    begun -= {entry.number for entry in own if entry.kind in ("json", "aside")}
    needed = {name for group in (*found.groups, *found.aside) for name in group.files}
    return [entry for entry in own if entry.number in begun and entry.name not in needed]


def set_aside(folder: Path, after: int) -> None:
    """Withdraw every rank's manifests above `after`, so that none is left for a slower rank's new part to complete."""
    entries = names.scan(folder)
    later = [entry for entry in entries if entry.kind == "json" and entry.number > after]
    lost = [entry for entry in lost_manifests(entries) if entry.number > after]
    for entry in later:
        _rename(folder / entry.name, folder / names.manifest(entry.number, entry.rank, "aside"))
    for entry in lost:
        # Appending, because what looked lost may have been in the middle of another rank's rename.
        path = folder / names.manifest(entry.number, entry.rank, "aside")
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, disk.FILE_MODE))
    if later or lost:
        debug.log(f"set aside the checkpoints after {after}, which is being resumed")
        disk.sync_folder(folder)


def _rename(old: Path, new: Path) -> None:
    with debug.suppress(FileNotFoundError):  # Another rank was quicker.
        os.replace(old, new)


def _size(folder: Path, groups: list[Group]) -> int:
    data = {name: file.size for group in groups for part in group.parts.values() for name, file in part.files.items()}
    return sum(data.values()) + sum(disk.size_of(folder / entry.name) for group in groups for entry in group.entries)
