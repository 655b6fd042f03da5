"""The likely cause of a difference, in a sentence, with its remedy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rewriter.diagnose.verify import origins
from rewriter.diagnose.verify.comparing import Divergence, Variable
from rewriter.diagnose.verify.state import RNG
from rewriter.workspace.paths import shown

_TO_SEEDED = "draw it from `random`, NumPy or the framework, which are seeded"
_WORDS = {
    origins.CLOCK: ("comes from the clock", "keep the time out of what is trained; count steps instead"),
    origins.ENTROPY: ("comes from the system's entropy, which is never seeded", _TO_SEEDED),
    origins.THREAD: (
        "depends on the timing of another thread",
        "wait for the thread's results, and take them in a fixed order",
    ),
    origins.PROCESS: ("comes from an address or a process id", _TO_SEEDED),
    origins.METER: ("is a reading of the machine", "keep it out of what is trained"),
    origins.BLANK: ("comes from memory that was never filled", "allocate it with zeros"),
}
_UNSAVED = (
    "give that object `state_dict` and `load_state_dict`, or register an adapter for it",
    "keep that state in a variable, or in an object with `state_dict` and `load_state_dict`",
)
_WARNINGS_OF_LOST_STATE = ("[unsaved]", "[not-saved]", "[capture]", "[ranks]", "[handler]", "[adapter]")
"""A warning ends with its name, which stays the same when its wording changes."""

Provenances = tuple[origins.Provenance, origins.Provenance]
"""Of the lines that ran in the training process, and of all."""


@dataclass(frozen=True)
class Cause:
    """A likely cause in words, with the line to blame if there is one."""

    kind: str
    text: str
    remedy: str
    file: str | None = None
    line: int | None = None


def of_repeat(provenances: Provenances, variables: Sequence[Variable], divergence: Divergence | None) -> Cause:
    if cause := _from_source(provenances, variables, divergence):
        return cause
    if divergence and divergence.kind == "op":
        text = f"{divergence.name} gave another result from what seem to be equal inputs"
        return Cause("operation", text, "see whether it has a deterministic form, or run it on the CPU with one thread")
    text = "something that is not seeded: a file that changes, a service, or a library with a generator of its own"
    return Cause("unknown", text, "seed or fix what that line reads; if it is harmless, pass --ignore NAME")


def of_resume(
    provenances: Provenances, variables: Sequence[Variable], divergence: Divergence | None, warnings: Sequence[str]
) -> Cause:
    unsaved = [text for text in warnings if text.endswith(_WARNINGS_OF_LOST_STATE)]
    if unsaved:
        return Cause("unsaved", f"state that cannot be saved: {unsaved[0]}", _UNSAVED[0])
    text = (
        "state that no variable reaches, so that it is not in the checkpoint: in a library, a file or another process"
    )
    cause = _from_source(provenances, variables, divergence)
    return cause if cause and cause.kind != origins.BLANK else Cause("unsaved", text, _UNSAVED[1])


def _from_source(
    provenances: Provenances, variables: Sequence[Variable], divergence: Divergence | None
) -> Cause | None:
    (provenance, everything), found = provenances, []
    if divergence:
        found.append(provenance.of_line(divergence.file, divergence.line, unaffected=divergence.unaffected))
    if any(variable.counts_as == RNG for variable in variables):
        found.insert(
            0 if divergence and divergence.kind == "random op" else len(found), provenance.of_names([origins.SEEDS])
        )
    if divergence:  # Another thread's writes leave no record, so a name may have seemed unaffected wrongly.
        origin = provenance.of_line(divergence.file, divergence.line)
        found.append(origin if origin and origin.kind == origins.THREAD else None)
    found += [provenance.of_names(reversed(variable.names)) for variable in variables[:20]]
    found.append(everything.of_names(["__getitem__", "__iter__", "__next__"]))  # These may have run in a worker.
    origin = next(filter(None, sorted(found, key=lambda one: bool(one and one.kind == origins.BLANK))), None)
    if origin is None:
        return None
    what, remedy = _WORDS[origin.kind]
    subject = f"`{origin.name}`" if origin.name else "a value"
    text = f"{subject} {what}: {origin.code} at {shown(Path(origin.file))}:{origin.line}"
    return Cause(origin.kind, text, remedy, origin.file, origin.line)
