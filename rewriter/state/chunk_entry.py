"""Note the chunks of large arrays on entry to a loop, so that its snapshots can leave the unchanged ones to set-up."""

from __future__ import annotations

from collections.abc import Callable, Container

from rewriter import debug
from rewriter.state.baseline import Baseline, Node
from rewriter.state.chunking import LARGE
from rewriter.state.handler import view_memory

LEFT_TO_SET_UP = 32 << 20
"""A smaller array costs little to store, and where set-up has not written it, it may hold what the allocator had."""


def note_chunks(baseline: Baseline, skipped: Container[Node] = ()) -> None:
    """Fill in `baseline.chunks`. Call this before the script or a restore changes anything."""
    # A new rank needs all of another's array, and its own set-up may differ.
    if baseline.context.takes_shares or not baseline.context.relies_on_set_up:
        return
    chunker, wanted = baseline.context.chunker, []
    for node, obj, handler in baseline.live_memories():
        if node in skipped or not (address := handler.address(obj)) or (size := handler.size(obj)) < LARGE:
            continue
        data = view_memory(address, size)
        if chunker.wants_entry(node.path(), data) and size >= LEFT_TO_SET_UP and baseline.is_plainly_covered(node):
            wanted.append((node, obj, handler, address, data))
    if not wanted:
        return
    baseline.context.handlers.wait_for_devices()
    is_shared = _shared_mappings()
    for node, obj, handler, address, data in wanted:
        # What a file or another process shares may outlast a kill, so set-up need not make it the same again.
        if not (is_shared(address) if is_shared else handler.borrowed(obj)):
            baseline.chunks[node] = chunker.at_entry(node.path(), data)


def _shared_mappings() -> Callable[[int], bool] | None:
    """Return a test of whether an address lies in shared memory, or None where the system does not tell."""
    try:
        with open("/proc/self/maps", "rb") as file:
            rows = [line.split(None, 2) for line in file]
    except OSError:
        debug.swallowed()
        return None
    spans = [range(*(int(end, 16) for end in row[0].split(b"-"))) for row in rows if row[1].endswith(b"s")]
    return lambda address: any(address in span for span in spans)
