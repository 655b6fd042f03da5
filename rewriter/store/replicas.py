"""Writing once what the ranks replicate, with only the filesystem between them.

Rank 0 hashes first and lists its digests in its pending manifest. The others write at once what is not on that list,
wait for rank 0 to commit, and refer to its files for the rest. If it is slow, fails or dies, they write everything.
"""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rewriter import debug
from rewriter.store import locks, names, sealed
from rewriter.store.manifests import read_part
from rewriter.store.problems import Damaged
from rewriter.store.snapshot import StoredSnapshot

# Seconds to wait for the list, when rank 0 is seen to be running and when it is not.
_PATIENCE = 10.0
_BLIND_PATIENCE = 1.0
# Rank 0 is given the time that it would need at these rates, in bytes a second.
_SLOWEST_HASH = 200e6
_SLOWEST_DISK = 10e6


def encode_offer(attempt: int, digests: Iterable[str]) -> bytes:
    return sealed.seal({"attempt": attempt, "offer": sorted(digests)})


class Peers:
    """How ranks that share a folder hear of one another. There the pending manifest is all the offer they need."""

    def offer(self, number: int, ranks: int, attempt: int, digests: Iterable[str] | None) -> None:
        """Rank 0 is about to store these, or with None has failed to."""

    def leader(self, folder: Path, number: int, attempt: int, size: int) -> "Leader":
        return Leader(folder, number, attempt, size)


class Leader:
    """Rank 0's save of one checkpoint, as another rank with `size` bytes to write sees it."""

    def __init__(self, folder: Path, number: int, attempt: int, size: int) -> None:
        self._run_folder = folder.parent
        self._pending = folder / names.manifest(number, 0, "pending")
        self._committed = folder / names.manifest(number, 0)
        self._attempt = attempt
        self._hashing_seconds = _PATIENCE + size / _SLOWEST_HASH
        self._writing_seconds = _PATIENCE + size / _SLOWEST_DISK
        self._was_live = locks.is_held(self._run_folder, 0)

    def await_offer(self) -> set[str]:
        """Return the digests of what rank 0 stores."""
        for _ in self._polls(self._hashing_seconds if self._was_live else _BLIND_PATIENCE):
            if self._committed.exists():
                return {extent.digest for snapshot in self._committed_snapshots() for extent in snapshot.extents()}
            with debug.suppress(OSError, Damaged):  # Not there yet, or half written.
                body = sealed.unseal(self._pending.read_bytes(), self._pending)
                if body.get("attempt") == self._attempt and "offer" in body:
                    return set(body["offer"])
        return set()

    def await_snapshots(self) -> list[StoredSnapshot]:
        """Return what rank 0 committed, or nothing if it did not."""
        for _ in self._polls(self._writing_seconds):
            if not self._pending.exists():
                break
        return self._committed_snapshots()

    def _committed_snapshots(self) -> list[StoredSnapshot]:
        try:
            part = read_part(self._committed)
        except (OSError, Damaged):
            debug.swallowed()
            return []
        return part.snapshots if part.attempt == self._attempt else []

    def _polls(self, seconds: float) -> Iterator[None]:
        deadline, pause = time.monotonic() + seconds, 0.001
        yield
        while time.monotonic() < deadline and (not self._was_live or locks.is_held(self._run_folder, 0)):
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
            yield
