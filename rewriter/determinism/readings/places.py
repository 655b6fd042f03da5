"""Decide, for each place that takes a reading, whether a resume repeats it, and name the place across starts."""

from __future__ import annotations

import ast
import enum
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from rewriter import debug
from rewriter.determinism.readings.sources import Origin, ReadingSource
from rewriter.determinism.readings.uses import Uses, follow, is_shown
from rewriter.script import stack
from rewriter.script.project import Project
from rewriter.script.syntax import ProjectSyntax, last_name, module_of, parent, place_of, scope_of

# The only functions of libraries whose readings are repeated. Each does nothing with them but name a folder or file.
_NAMING = {
    "hydra.core.utils": ("<lambda>",),
    "tensorboard.summary.writer.event_file_writer": ("EventFileWriter",),
    "tensorboardX.event_file_writer": ("EventsWriter",),
    "tensorboardX.writer": ("SummaryWriter",),
    "torch.utils.tensorboard.writer": ("SummaryWriter",),
    "transformers.integrations.integration_utils": ("default_logdir",),
    "transformers.training_args": ("default_logdir",),
}
# These pass a reading on to their caller.
_RELAYS = {
    Origin.RANDOM: ("random", "secrets", "rewriter.adapters.numba", "rewriter.patching"),
    Origin.TEMPORARY: ("tempfile",),
}
_GENERATED = "<string>"
"""The file name of a data class's `__init__`."""
_STEP = " < "


class Treatment(enum.Enum):
    """What a resume does about the readings at one place."""

    TRUE = "read anew, since it becomes no name or seed"
    REPEATED = "repeated, since it becomes a name or a seed"
    BOTH = "repeated for its name, and read anew for its timer"
    CONFLICT = "read anew, since one use needs that, although another needs the first value"


@dataclass(frozen=True)
class Place:
    """A call that takes readings, together with the calls that led to it."""

    key: str
    """The reading and the project's calls that led to it, innermost first. Lines and print statements do not count."""
    treatment: Treatment
    is_seed: bool = False
    where: str = ""


def innermost(key: str) -> str:
    return key.partition(_STEP)[0]


def treatment(origin: Origin, uses: Uses) -> Treatment:
    """A reading stays true unless the code shows that it becomes a name or a seed."""
    surely = uses.seed or uses.path or (uses.path_like and not uses.sent)
    perhaps = uses.label and not uses.sent and origin in (Origin.CLOCK, Origin.UUID)
    if not (surely or perhaps):
        return Treatment.TRUE
    if origin is Origin.CLOCK and (uses.timer or uses.shown_timer):
        if uses.fits_two_values:
            return Treatment.BOTH
        if uses.timer:
            return Treatment.CONFLICT if surely else Treatment.TRUE
    if origin in (Origin.PID, Origin.HOST) and (uses.given or uses.sent):
        return Treatment.CONFLICT
    if origin is Origin.PID and uses.given_as_text:
        return Treatment.CONFLICT
    return Treatment.REPEATED


class Places:
    """Works out each place when it is first met."""

    def __init__(self, project: Project) -> None:
        self._project, self._syntax = project, ProjectSyntax(project)
        self._known: dict[tuple[object, ...], Place] = {}

    def find(self, source: ReadingSource, frame: FrameType) -> Place | None:
        """Return the place of a reading that `frame` took, unless a library took it for its own ends."""
        if relays := _RELAYS.get(source.origin):
            frame = next((each for each in stack.frames(frame) if not stack.is_in(each, relays)), frame)
        library = _naming_function(frame)
        if not (library or self._project.owns_frame(frame) or self._is_data_class(frame)):
            return None
        frames = list(self._frames(frame))
        identity = (source.name, library, *((each.f_code, each.f_lasti) for each in (frame, *frames)))
        if identity not in self._known:
            place = self._known[identity] = self._examine(source, frame, frames, library)
            debug.log(f"{source.name}() at {place.where or library} is {place.treatment.value}")
        return self._known[identity]

    def needing(self, source: ReadingSource) -> list[str]:
        """Go by the code alone, and return where a source that is not intercepted may become a name or a seed."""
        found = [module for module in _NAMING if module in sys.modules] if source.name == "now" else []
        for node in self._syntax.named(source.name):
            start = parent(node) if getattr(parent(node), "func", None) is node else node
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                uses = follow(self._syntax, [start], [], source.is_text)
                if treatment(source.origin, uses) is not Treatment.TRUE:
                    found.append(f"{self._project.relative(module_of(node).filename)}:{node.lineno}")
        return found

    def _is_data_class(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename == _GENERATED and self._project.owns(frame.f_globals.get("__file__") or "")

    def _frames(self, start: FrameType) -> Iterator[FrameType]:
        """Yield the project's frames. Who imports a module first may differ between starts, so they end with it."""
        for frame in stack.frames(start):
            if self._project.owns_frame(frame) and frame.f_code.co_filename != _GENERATED:
                yield frame
                if frame.f_code.co_name == "<module>":
                    return

    def _examine(self, source: ReadingSource, frame: FrameType, frames: list[FrameType], library: str | None) -> Place:
        calls = [self._syntax.calls_at(each) for each in frames]
        starts: list[ast.AST] = []
        if frame.f_code.co_filename == _GENERATED:
            named = self._syntax.named(source.name)
            starts += (node for node in named if getattr(parent(node), "arg", None) == "default_factory")
        elif frames and not library:
            calls[0] = [call for call in calls[0] if source.origin in _RELAYS or _is_call_of(call, source, frame)]
            starts += calls[0]
        steps = [self._step(each, found) for each, found in zip(frames, calls, strict=True)]
        key = f"{source.name} in {_STEP.join([library, *steps] if library else steps)}"
        where = f"{self._project.relative(frames[0].f_code.co_filename)}:{frames[0].f_lineno}" if frames else ""
        if library or source.origin is Origin.TEMPORARY:
            return Place(key, Treatment.REPEATED, where=where)
        uses = follow(self._syntax, starts, [call for found in calls[1:] for call in found], source.is_text)
        return Place(key, treatment(source.origin, uses), uses.seed, where)

    def _step(self, frame: FrameType, calls: list[ast.Call]) -> str:
        step = f"{self._project.relative(frame.f_code.co_filename)}:{frame.f_code.co_name}"
        if not calls:
            return step
        call, name = calls[0], last_name(calls[0].func)
        alike = (each for each in module_of(call).calls if last_name(each.func) == name and not is_shown(each))
        earlier = sum(place_of(each) < place_of(call) and scope_of(each) is scope_of(call) for each in alike)
        return f"{step}:{name}#{earlier}"


def _naming_function(frame: FrameType) -> str | None:
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
    if not isinstance(module, str) or module not in _NAMING:
        return None
    if name == "__init__":  # Python 3.10 gives a method's code no name but its own.
        methods = {cls: getattr(frame.f_globals.get(cls), name, None) for cls in _NAMING[module]}
        name = next((cls for cls, method in methods.items() if _code_of(method) is frame.f_code), name)
    return f"{module}.{name}" if name in _NAMING[module] else None


def _code_of(function: object) -> object:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return getattr(function, "__code__", None)


def _is_call_of(call: ast.Call, source: ReadingSource, frame: FrameType) -> bool:
    """Compiled code has no frame, so its own readings seem to come from the project's line that called it."""
    name = last_name(call.func)
    # Before Python 3.13, `f_locals` would undo what a restore has written to a frame; an alias is nearly always global.
    return source.name in (name, getattr(frame.f_globals.get(name), "__name__", None))
