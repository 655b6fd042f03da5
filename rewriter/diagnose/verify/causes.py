"""The likely cause of a difference, in a sentence, with its remedy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rewriter.diagnose.verify import flow
from rewriter.diagnose.verify.comparing import Parting, Variable
from rewriter.diagnose.verify.state import GENERATOR
from rewriter.workspace.paths import shown

_TO_SEEDED = "draw it from `random`, NumPy or the framework, which are seeded"
_WORDS = {
    flow.CLOCK: ("comes from the clock", "keep the time out of what is trained; count steps instead"),
    flow.ENTROPY: ("comes from the system's entropy, which is never seeded", _TO_SEEDED),
    flow.THREAD: (
        "depends on the timing of another thread",
        "wait for the thread's results, and take them in a fixed order",
    ),
    flow.PROCESS: ("comes from an address or a process id", _TO_SEEDED),
    flow.METER: ("is a reading of the machine", "keep it out of what is trained"),
    flow.BLANK: ("comes from memory that was never filled", "allocate it with zeros"),
}
_UNSAVED = (
    "give that object `state_dict` and `load_state_dict`, or register an adapter for it",
    "keep that state in a variable, or in an object with `state_dict` and `load_state_dict`",
)


Flows = tuple[flow.Flow, flow.Flow]
"""Of the lines that ran in the training process, and of all."""


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str
    remedy: str
    file: str | None = None
    line: int | None = None


def of_repeat(flows: Flows, variables: Sequence[Variable], parting: Parting | None) -> Cause:
    if cause := _from_source(flows, variables, parting):
        return cause
    if parting and parting.kind == "op":
        text = f"{parting.name} gave another result from what seem to be equal inputs"
        return Cause("operation", text, "see whether it has a deterministic form, or run it on the CPU with one thread")
    text = "something that is not seeded: a file that changes, a service, or a library with a generator of its own"
    return Cause("unknown", text, "seed or fix what that line reads; if it is harmless, pass --ignore NAME")


def of_resume(flows: Flows, variables: Sequence[Variable], parting: Parting | None, warnings: Sequence[str]) -> Cause:
    unsaved = [text for text in warnings if "saved" in text or "restored" in text]
    if unsaved:
        return Cause("unsaved", f"state that cannot be saved: {unsaved[0]}", _UNSAVED[0])
    text = (
        "state that no variable reaches, so that it is not in the checkpoint: in a library, a file or another process"
    )
    cause = _from_source(flows, variables, parting)
    return cause if cause and cause.kind != flow.BLANK else Cause("unsaved", text, _UNSAVED[1])


def _from_source(flows: Flows, variables: Sequence[Variable], parting: Parting | None) -> Cause | None:
    (origins, everything), found = flows, []
    if parting:
        found.append(origins.of_line(parting.file, parting.line, innocent=parting.innocent))
    if any(variable.counts_as == GENERATOR for variable in variables):
        found.insert(0 if parting and parting.kind == "random op" else len(found), origins.of_names([flow.SEEDS]))
    if parting:  # Another thread's writes leave no mark, so a name may have seemed innocent wrongly.
        origin = origins.of_line(parting.file, parting.line)
        found.append(origin if origin and origin.kind == flow.THREAD else None)
    found += [origins.of_names(reversed(variable.names)) for variable in variables[:20]]
    found.append(everything.of_names(["__getitem__", "__iter__", "__next__"]))  # These may have run in a worker.
    origin = next(filter(None, sorted(found, key=lambda one: bool(one and one.kind == flow.BLANK))), None)
    if origin is None:
        return None
    what, remedy = _WORDS[origin.kind]
    subject = f"`{origin.name}`" if origin.name else "a value"
    text = f"{subject} {what}: {origin.code} at {shown(Path(origin.file))}:{origin.line}"
    return Cause(origin.kind, text, remedy, origin.file, origin.line)
