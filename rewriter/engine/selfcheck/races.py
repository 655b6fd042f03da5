"""Find an RNG that the script and a thread which works ahead of it both draw from. Their order follows the clock.

For one step after a checkpoint the threads are paused, so what is drawn then is the script's. Next the script waits
while they catch up, and what is drawn then is theirs.
"""

from __future__ import annotations

import pickle

from rewriter import debug
from rewriter.determinism.threads.crew import crew_of
from rewriter.engine.loops import LoopStack
from rewriter.engine.selfcheck.sampling import is_rng
from rewriter.process import Process


class Races:
    def __init__(self, process: Process, loops: LoopStack) -> None:
        self._process, self._loops = process, loops
        self._chances = 0
        self._before: dict[str, object] = {}
        self._where = ""

    def watch(self) -> None:
        """The threads are at rest, and a step follows. A pause costs time, so it is done ever more seldom."""
        crew = crew_of(self._process)
        members = list(crew.members.values()) if crew else []
        ahead = [member for member in members if member.is_saved and member.is_ahead]
        if crew and ahead:
            self._chances += 1
            if self._chances.bit_count() == 1 or self._chances < 4:
                self._before, self._where = self._read(), ahead[0].describe()
                crew.pause()

    def judge(self) -> None:
        """The step is done. If the pause ended early, nothing can be said."""
        before, self._before = self._before, {}
        if not (before and (crew := crew_of(self._process)) and crew.is_paused):
            return
        between = self._read()
        with crew.at_rest():
            after = self._read()
        for name in before:
            if name in between and name in after and before[name] != between[name] != after[name]:
                self._process.warn(
                    "thread-race",
                    f"the loop and the thread of {self._where} both draw from {name}, in an order that follows the "
                    "clock, so no two runs are alike; give the thread an RNG of its own",
                )

    def _read(self) -> dict[str, object]:
        states: dict[str, object] = {}
        with debug.suppress(Exception):  # A snapshot reports what cannot be read.
            for name, state in list(self._process.global_state.items()):
                if state.reseed:
                    states[f"the global RNG of {name}"] = pickle.dumps(state.read())
            baseline = next((loop.baseline for loop in reversed(self._loops.active) if loop.baseline), None)
            for node in baseline.nodes.values() if baseline else ():
                obj = node.get()
                if is_rng(obj.__class__) and type(drawn := node.handler.read(obj).get("@")) is bytes:
                    states[f"`{node.path().removeprefix('@')}`"] = drawn
        return states
