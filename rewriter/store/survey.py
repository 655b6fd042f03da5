"""What a run's `checkpoints` folder holds at one moment."""

from dataclasses import dataclass, field
from pathlib import Path

from rewriter import debug
from rewriter.store import names
from rewriter.store.part import Part, read_part
from rewriter.store.problems import Damaged


@dataclass
class Group:
    """The manifests that bear one number."""

    number: int
    entries: list[names.Entry] = field(default_factory=list)
    parts: dict[int, Part] = field(default_factory=dict)
    problem: str | None = None

    @property
    def complete(self) -> bool:
        """Whether every rank's part is here, sound, and from the same start of the job."""
        starts = {(part.ranks, part.attempt) for part in self.parts.values()}
        if self.problem or len(starts) != 1:
            return False
        return sorted(self.parts) == list(range(starts.pop()[0]))

    @property
    def files(self) -> set[str]:
        return {name for part in self.parts.values() for name in part.files}


@dataclass
class Survey:
    """Groups are newest first."""

    folder: Path
    entries: list[names.Entry]
    groups: list[Group]
    aside: list[Group]

    @property
    def complete(self) -> list[Group]:
        return [group for group in self.groups if group.complete]


def survey(folder: Path, cache: dict[str, Part] | None = None) -> Survey:
    """Read every manifest. They never change, so a writer passes a `cache` that is kept up to date here."""
    cache = {} if cache is None else cache
    entries = names.scan(folder)
    groups: dict[int, Group] = {}
    aside: dict[int, Group] = {}
    for entry in entries:
        if entry.kind not in ("json", "aside"):
            continue
        problem = None
        try:
            if entry.name not in cache:
                cache[entry.name] = read_part(folder / entry.name)
        except FileNotFoundError:
            debug.swallowed()
            continue
        except Damaged as error:
            problem = str(error)
        group = (groups if entry.kind == "json" else aside).setdefault(entry.number, Group(entry.number))
        group.entries.append(entry)
        if problem:
            group.problem = problem
        else:
            group.parts[entry.rank] = cache[entry.name]
    for name in cache.keys() - {entry.name for entry in entries}:
        del cache[name]
    for entry in lost_manifests(entries):
        groups.setdefault(entry.number, Group(entry.number)).problem = f"{folder / entry.name} is missing"
    return Survey(folder, entries, _newest_first(groups), _newest_first(aside))


def lost_manifests(entries: list[names.Entry]) -> list[names.Entry]:
    """Return the manifests that must once have been committed, and are gone.

    A writer creates its pending manifest before any data and removes it last. So data that is newer than all of its
    rank's manifests was not left by a kill.
    """
    newest = {entry.rank: entry.number for entry in entries if entry.kind != "safetensors"}
    lost = {(entry.number, entry.rank) for entry in entries if entry.number > newest.get(entry.rank, -1)}
    return [names.Entry(number, rank, "json", names.manifest(number, rank)) for number, rank in sorted(lost)]


def _newest_first(groups: dict[int, Group]) -> list[Group]:
    return [groups[number] for number in sorted(groups, reverse=True)]
