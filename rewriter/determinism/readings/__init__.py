"""Give a resumed set-up the clock readings and random names that the first one got. docs/seeding.md has the rules.

`sources` intercepts the calls, `uses` tells a name or a seed from a timer, and `replay` records and repeats.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.determinism.readings import sources, timers
from rewriter.determinism.readings.replay import Replay

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    """Call this after seeding, which gives a child process the stream by which it is known."""
    replay = Replay(process)
    process.observers.append(replay)
    process.handlers.register_plain(sources.Hook, *timers.CLASSES.values())
    replay.follow_children()
    sources.install(process, replay.is_setting_up, replay.take)
