"""Match the loops of a resumed script with the saved chain, check each link, and fall back when one does not fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rewriter.runtime import honesty, variables
from rewriter.runtime.chain import Entry
from rewriter.runtime.state.kind import Inexact
from rewriter.runtime.state.restore import Restoration
from rewriter.store import Link

if TYPE_CHECKING:
    from rewriter.runtime.loops import Loop
    from rewriter.runtime.session import Session


def claim(loop: Loop) -> Entry | None:
    """Return the saved entry for a loop that is being entered."""
    pending, mark = loop.parent.pending, loop.entry.mark
    if not pending or pending[0].mark["ordinal"] != mark["ordinal"]:
        return None
    saved = pending.pop(0)
    if saved.mark["site"] != mark["site"] and not loop.session.forced:
        give_up(
            loop.session,
            f"the checkpoint has a loop in {saved.mark['site']} where the script now enters {mark['site']}",
        )
        return None
    if saved.mark["extent"] != mark["extent"] and not loop.session.forced:
        give_up(
            loop.session,
            f"the loop at {loop.file}:{loop.line} ran over {saved.mark['extent']}, and now over {mark['extent']}",
        )
        return None
    return saved


def prepare(loop: Loop) -> Restoration | None:
    """Check the loop's saved entry against its baseline, without touching the script's state."""
    session, target, baseline = loop.session, loop.target, loop.baseline
    assert target and baseline
    try:
        before, now = target.mark.get("settings", []), loop.entry.mark["settings"]
        if before != now and not session.forced:
            old, new = next(pair for pair in zip([*before, "none"], [*now, "none"], strict=False) if pair[0] != pair[1])
            raise Inexact(f"the optimizer was {old}, and is now {new}")
        if target.link is None:
            return None
        restoration = Restoration(baseline, target.link.objects, target.link.tensors)
        for node in restoration.differing():
            if variables.is_uninitialised(session.process.project, node):
                continue
            if not session.forced:
                raise Inexact(f"the contents of `{node.path()}` changed")
            session.process.say(f"the contents of `{node.path()}` changed; going on with the new ones")
    except Inexact as error:
        loop.target = None
        give_up(session, str(error))
        return None
    if session.forced and (edited := list(dict.fromkeys(restoration.overridden()))):
        session.process.say(f"the checkpoint overrides these edited values: {', '.join(edited)}")
    return restoration


def apply(
    loop: Loop, link: Link, restoration: Restoration, replay: Callable[[int], None] | None, own_place: bool
) -> None:
    session, evidence = loop.session, link.meta["replay"]

    def move() -> None:
        assert replay
        replay(link.meta["count"])
        if not own_place and not link.meta["ended"] and honesty.evidence(loop) != evidence:
            raise Inexact("replay did not bring its iterator to the same place")

    session.restoring, session.restored = True, link
    try:
        skipped = honesty.driven(loop).keys() if own_place else ()
        restoration.apply(move if replay and (own_place or (evidence and not link.meta["ended"])) else None, skipped)
        assert loop.baseline
        loop.baseline.fingerprint()
    except Inexact as error:
        session.fall_back(f"the saved state of the loop at {loop.file}:{loop.line} cannot be restored: {error}")
    finally:
        session.restoring = False


def give_up(session: Session, reason: str) -> None:
    """Drop the rest of the saved chain. Running on from an exact state is always right."""
    for level in (session.top, *session.active):
        level.pending.clear()
    if session.restored:
        session.process.warn("fallback", f"{reason}; going on from step {session.step} instead")
    else:
        session.start_anew(reason)
