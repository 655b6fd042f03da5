"""Match the loops of a resumed script with the saved chain, check each link, and fall back when one does not fit."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import TYPE_CHECKING

import xxhash

from rewriter import credentials
from rewriter.engine import unsavable
from rewriter.engine.chain import Entry
from rewriter.state.baseline import Node
from rewriter.state.handler import Inexact, Memory
from rewriter.state.restore import Restoration
from rewriter.store import LoopSnapshot

if TYPE_CHECKING:
    from rewriter.engine.loops import Loop
    from rewriter.engine.session import Session


def claim(loop: Loop) -> Entry | None:
    """Return the saved entry for a loop that is being entered."""
    pending, mark = loop.parent.pending, loop.entry.mark
    inputs = loop.session.selector.identity.inputs
    mark["zeroed"] = True
    if loop.parent is loop.session.top:
        mark["random"] = xxhash.xxh3_64_hexdigest(repr(random.getstate()).encode())
    if read := inputs.take_later():
        mark["read"] = read
    if not pending or pending[0].mark["ordinal"] != mark["ordinal"]:
        return None
    saved = pending.pop(0)
    objection = inputs.later_change(saved.mark.get("read", {}), read)
    if saved.mark["site"] != mark["site"]:
        objection = f"the checkpoint has a loop in {saved.mark['site']} where the script now enters {mark['site']}"
    elif saved.mark["extent"] != mark["extent"]:
        where = f"{loop.file}:{loop.line}"
        objection = f"the loop at {where} ran over {saved.mark['extent']}, and now over {mark['extent']}"
    elif saved.mark.get("random", mark.get("random")) != mark.get("random"):
        # An import may draw: scikit-learn loads rich, which does.
        for module in loop.session.selector.identity.edited(loop.session.run.record)[:1]:
            objection = f"the code of {module} changed, and with it the numbers that `random` gives"
    return saved if agrees(loop.session, None if loop.session.forced else objection) else None


def prepare(loop: Loop) -> Restoration | None:
    """Check the loop's saved entry against its baseline, without touching the script's state."""
    session, target, baseline = loop.session, loop.target, loop.baseline
    assert target and baseline
    restoration, objection = None, None
    try:
        before, now = target.mark.get("settings", []), loop.entry.mark["settings"]
        if before != now and not session.forced:
            old, new = next(pair for pair in zip([*before, "none"], [*now, "none"], strict=False) if pair[0] != pair[1])
            raise Inexact(f"the optimizer was {old}, and is now {new}")
        restoration = (
            Restoration(baseline, target.snapshot.objects, target.snapshot.tensors) if target.snapshot else None
        )
        for node in restoration.differing() if restoration else ():
            if target.snapshot and _was_never_written(target.snapshot, node):
                continue
            if not session.forced:
                raise Inexact(f"the contents of `{node.path()}` changed")
            session.process.say(f"the contents of `{node.path()}` changed; going on with the new ones")
    except Inexact as error:
        objection = str(error)
    if not agrees(session, objection):
        loop.target = None
        return None
    if restoration and session.forced and (edited := list(dict.fromkeys(map(_to_show, restoration.overridden())))):
        session.process.say(f"the checkpoint overrides these edited values: {', '.join(edited)}")
    return restoration


def _to_show(assignment: str) -> str:
    name, _, value = assignment.partition(" = ")
    is_secret = credentials.may_be_secret(name.replace("['", ".").removesuffix("']"), value.strip("'"))
    return f"{name} = {credentials.HIDDEN if is_secret else credentials.without_keys(value)}"


def _was_never_written(snapshot: LoopSnapshot, array: Node) -> bool:
    """A link from before `empty` was zeroed has the digest of garbage. Such an array is all zeros now; data is not."""
    if snapshot.meta["marks"][-1].get("zeroed") or not isinstance(array.handler, Memory):
        return False
    size, zeros, digest = array.handler.size(array.get()), memoryview(bytes(1 << 20)), xxhash.xxh3_128()
    for start in range(0, size, len(zeros)):
        digest.update(zeros[: size - start])
    return array.digest == digest.hexdigest()


def apply(
    loop: Loop, snapshot: LoopSnapshot, restoration: Restoration, replay: Callable[[int], None] | None, own_place: bool
) -> None:
    session, evidence = loop.session, snapshot.meta["replay"]

    def move() -> None:
        assert replay
        replay(snapshot.meta["count"])
        if not own_place and not snapshot.meta["ended"] and unsavable.evidence(loop) != evidence:
            raise Inexact("replay did not bring its iterator to the same place")

    session.restoring, session.restored, problem = True, snapshot, None
    try:
        skipped = unsavable.driven(loop).keys() if own_place else ()
        restoration.apply(
            move if replay and (own_place or (evidence and not snapshot.meta["ended"])) else None, skipped
        )
        assert loop.baseline
        loop.baseline.fingerprint()
    except Inexact as error:
        problem = f"the saved state of the loop at {loop.file}:{loop.line} cannot be restored: {error}"
    finally:
        session.restoring = False
    if (problem := session.concur(problem)) is not None:
        session.fall_back(problem)


def agrees(session: Session, objection: str | None) -> bool:
    """Give up, on every rank, if any has an objection."""
    if (objection := session.concur(objection)) is not None:
        give_up(session, objection)
    return objection is None


def give_up(session: Session, reason: str) -> None:
    """Drop the rest of the saved chain. Running on from an exact state is always right."""
    for level in (session.top, *session.active):
        level.pending.clear()
    if session.restored:
        session.process.warn("fallback", f"{reason}; going on from step {session.step} instead")
    else:
        session.start_anew(reason)
