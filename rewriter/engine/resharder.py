"""The part of a resume that differs when the checkpoint has another number of ranks.

`Resumer` takes its usual steps. This decides whether a snapshot can be shared out among the present ranks, gives new
ranks random numbers of their own, and tells the user, once, what can no longer be the same.
"""

from __future__ import annotations

import itertools
import pickle
import re
from collections.abc import Callable
from typing import Any, NoReturn

from rewriter import debug, messages
from rewriter.engine import rank_change, unsavable, variables
from rewriter.engine.chain import Entry
from rewriter.engine.loops import Loop, LoopStack
from rewriter.engine.selection import RunSelector
from rewriter.identity.run import digest
from rewriter.outputs import departed
from rewriter.process import Process
from rewriter.process.entropy import derive
from rewriter.state.baseline import Baseline
from rewriter.state.handler import Inexact
from rewriter.state.reshard import Resharding
from rewriter.state.shares import ITEMS
from rewriter.store import LoopSnapshot

_PLAIN_RANGE = re.compile(r"(range\(\d+), \d+\)")


class Resharder:
    def __init__(self, process: Process, selector: RunSelector, loops: LoopStack) -> None:
        self._process, self._selector, self._loops = process, selector, loops
        chains, selector.old_chains = selector.old_chains, []
        self._before, self._donor = len(chains), rank_change.donor(process.rank, len(chains))
        self._snapshots = {each[self._donor].id: list(each) for each in zip(*chains, strict=False)}
        """All old ranks' snapshots, by the id of the donor's."""
        self._uneven: list[str] = []
        self._remade: dict[str, None] = {}
        self._remarks: list[str] = []

    def prepare(self, loop: Loop, target: Entry, baseline: Baseline) -> Resharding | None:
        """Check a loop's snapshot against its baseline, or raise `Inexact`. Every rank comes here for the same loop."""
        if loop.is_librarys:
            raise Inexact(f"{loop} is a trainer's, which has counted its batches and steps for the old number of ranks")
        if target.snapshot is None:
            return None
        try:
            snapshots = self._snapshots.pop(target.snapshot.id)
            found = Resharding(baseline, snapshots, self._donor, is_own=self._donor == self._process.rank)
        except Exception:
            self._exchange(None)
            raise
        streams, counters = self._streams(baseline), found.counters()
        everyone = self._exchange({"streams": streams, "counters": counters})
        if None in everyone:
            return None  # That rank is about to object.
        for name, (was, now) in counters.items():
            if was != now and any(each["counters"].get(name, (0, now))[1] != now for each in everyone):
                raise Inexact(f"`{name}` counts on from another number on each rank, as a place in the data would")
        self._check_iterator(loop, target, target.snapshot, found)
        found.check()
        self._check_unchanged(found)
        if self._donor != self._process.rank:
            own = {name for name, state in streams.items() if state != everyone[self._donor]["streams"].get(name)}
            self._keep_streams_apart(found, own, target.snapshot.meta["step"])
        departed.adapt(found.global_state, [rank.saved["ambient"] for rank in found.old], self._process)
        self._uneven = [name for root, name in found.uneven() if self._is_carried(loop, root, name)]
        return found

    def _exchange(self, value: Any) -> list[Any]:
        coordinator = self._selector.coordinator
        return coordinator.exchange(value) if coordinator else [value]

    def _check_iterator(self, loop: Loop, target: Entry, snapshot: LoopSnapshot, found: Resharding) -> None:
        """Raise unless the loop's own iterator can be brought to the samples that are still to come."""
        driven, meta = unsavable.driven(self._process.handlers, loop), snapshot.meta
        before, now = target.mark["extent"], loop.mark["extent"]
        nodes = found.baseline.nodes
        for key, items in found.items_given().items():
            node = nodes[key]
            if key not in driven and (node.handler.share(node.get()) or {}).get(ITEMS) == items:
                found.pass_over([key])
        if meta["ended"] or meta.get("exit"):
            found.pass_over({key for key in driven if key in nodes and not nodes[key].is_shared})
            if loop.outer:
                target.mark["extent"] = now  # It is not to go on because a rank now has more batches.
            return
        given = [items for key, items in found.items_given().items() if key in driven]
        if meta["replay"] or any(items != meta["count"] for items in given):
            raise Inexact(f"{loop} does not take its batches straight from a DataLoader, one for each step")
        if given:
            return
        ranges = {match and match[1] for match in map(_PLAIN_RANGE.fullmatch, (str(before), str(now)))}
        if before != now and loop.outer is None and len(ranges) == 1 and None not in ranges:
            self._remarks.append(f"{loop} ran over {before}, and goes on over {now}")
        elif before != now:
            raise Inexact(f"{loop} ran over {before}, and now over {now}")
        elif now is None and not all(type(each) in (itertools.count, enumerate) for each in driven.values()):
            raise Inexact(f"only the iterator of {loop} knows which samples each rank has yet to see")

    def _check_unchanged(self, found: Resharding) -> None:
        """Data that set-up now makes otherwise may be this rank's part of it. Frozen weights are not."""
        differing = found.differing()
        weights = found.common_weights() if differing else set()
        for node in differing:
            if node in weights:
                raise Inexact(f"set-up now gives other values to `{node.path()}`, which training had not changed")
            if not str(name := node.lineage()[0].key).startswith("@"):
                self._remade[name] = None

    def _streams(self, baseline: Baseline) -> dict[str, str | None]:
        """Digest each RNG as the loop begins. One that the ranks have alike is meant to stay so."""
        states = {name: state.read() for name, state in self._process.global_state.items() if state.reseed}
        states |= {f"`{node.path()}`": node.parts.get("@") for node in baseline.nodes.values() if node.handler.is_rng}
        return {name: digest(pickle.dumps(state)) for name, state in states.items()}

    def _keep_streams_apart(self, found: Resharding, own: set[str], step: int) -> None:
        """Keep a new rank from drawing its donor's random numbers, where the script's ranks each have their `own`."""
        process = self._process
        found.keep(
            {node for node in found.baseline.nodes.values() if node.handler.is_rng and f"`{node.path()}`" in own}
        )
        found.global_state.pop("entropy", None)

        def reseeding(reseed: Callable[[int], None]) -> Callable[[], None]:
            return lambda: reseed(derive(process.seed, "new rank", process.rank, step))

        for name, state in process.global_state.items():
            saved = {pickle.dumps(rank.saved["ambient"].get(name)) for rank in found.old}
            if state.reseed and (name in own or len(saved) > 1):
                found.afterwards.append(reseeding(state.reseed))

    def _is_carried(self, loop: Loop, root: str, name: str) -> bool:
        """Tell whether a later step may read a variable's present value."""
        file, scope = variables.scope_of(self._process.project, loop.roots.get(root))
        lines = [each.line for each in self._loops.active if each.frame.f_code.co_filename == file]
        return not variables.is_scratch(scope, name, lines)

    def restored(self, loop: Loop, found: Resharding) -> None:
        """Make an `enumerate` around a loader count so that the pass ends at the loader's present length."""
        counting, root = loop.roots.get(unsavable.ITERATOR), found.baseline.root.parts.get(unsavable.ITERATOR)
        places = [found.places[key] for key in unsavable.driven(self._process.handlers, loop) if key in found.places]
        if type(counting) is enumerate and root and len(places) == 1:
            first = root.parts[1] - 1  # The baseline was taken with one item in hand.
            loop.roots[unsavable.ITERATOR] = enumerate(counting.__reduce__()[1][0], first + places[0])

    def finish(self, loop: Loop, capture: Callable[[Loop, Any, bool], str]) -> None:
        """Put a snapshot of this rank's own in the place of the donor's, for the new run's checkpoints to build on."""
        assert loop.entry.snapshot
        meta = loop.entry.snapshot.meta
        if capture(loop, meta["place"], meta["ended"]) != "saved":
            self.refuse(f"{loop} cannot be saved on the new ranks")
        loop.entry.snapshot.meta |= {"exit": True} if meta.get("exit") else {}
        if not any(entry.snapshots() for level in (self._loops.top, *self._loops.active) for entry in level.pending):
            self.conclude()

    def refuse(self, reason: str) -> NoReturn:
        raise messages.stop(
            f"the checkpoint has {_ranks(self._before)} and cannot go on with {self._process.ranks}: {reason}; "
            f"start {_ranks(self._before)} again, or start over by DETRAIN_RESUME=never"
        )

    def conclude(self, why_earlier: str | None = None) -> None:
        """The last snapshot that will be restored has been. `why_earlier` says why it is not the checkpoint's last."""
        self._snapshots.clear()
        remade = list(dict.fromkeys(name for names in self._exchange(list(self._remade)) for name in names))
        if self._process.rank:
            return
        step = self._loops.step
        facts = [
            f"the number of ranks changed from {self._before} to {self._process.ranks}. The weights and the optimizer "
            f"go on exactly from step {step}, but the batches, the random numbers and the order of sums may differ, so "
            "the run will not end with the same bits",
            *[f"It goes back to that step because {why_earlier}"] * bool(why_earlier),
            *(remark[0].upper() + remark[1:] for remark in self._remarks),
        ]
        if self._uneven:
            facts.append(f"Each rank had its own {_names(self._uneven)}, and the old values are copied, not combined")
        if remade:
            facts.append(f"Set-up now makes {_names(remade)} otherwise")
        self._process.warn("resharded", ". ".join(facts))
        with debug.suppress(OSError):
            self._selector.run.update(resharded_at=step)


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"


def _names(names: list[str]) -> str:
    return messages.some([f"`{name}`" for name in names], 5)
