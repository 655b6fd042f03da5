"""Decide, for each place that takes a reading, whether a resume repeats it, and name the place across starts."""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from rewriter.determinism.readings.sources import Origin, Source
from rewriter.determinism.readings.syntax import Syntax, last_name, module_of, parent, place_of, scope_of
from rewriter.determinism.readings.uses import Uses, follow, is_shown
from rewriter.script.project import Project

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
    Origin.RANDOM: ("random", "secrets", "rewriter.adapters.numba", "rewriter.patching.lookalike"),
    Origin.TEMPORARY: ("tempfile",),
}
_GENERATED = "<string>"
"""The file name of a data class's `__init__`."""
_STEP = " < "


class Treatment(enum.Enum):
    TRUE = enum.auto()
    REPEATED = enum.auto()
    BOTH = enum.auto()
    """Repeated for its name, and true for its timer."""
    TORN = enum.auto()
    """One use needs the first value and another the true one, which wins."""


@dataclass(frozen=True)
class Place:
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
            return Treatment.TORN if surely else Treatment.TRUE
    if origin in (Origin.PID, Origin.HOST) and (uses.given or uses.sent):
        return Treatment.TORN
    if origin is Origin.PID and uses.given_as_text:
        return Treatment.TORN
    return Treatment.REPEATED


class Places:
    def __init__(self, project: Project) -> None:
        self._project, self._syntax = project, Syntax(project)
        self._known: dict[tuple[object, ...], Place] = {}

    def find(self, source: Source, frame: FrameType) -> Place | None:
        """Return the place of a reading that `frame` took, unless a library took it for its own ends."""
        relays = _RELAYS.get(source.origin, ())
        while frame.f_globals.get("__name__") in relays and frame.f_back:
            frame = frame.f_back
        library = _naming_function(frame)
        if not (library or self._project.owns_frame(frame) or self._is_data_class(frame)):
            return None
        stack = list(self._stack(frame))
        identity = (source.name, library, frame.f_code, frame.f_lasti, *((each.f_code, each.f_lasti) for each in stack))
        if identity not in self._known:
            self._known[identity] = self._examine(source, frame, stack, library)
        return self._known[identity]

    def _is_data_class(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename == _GENERATED and self._project.owns(frame.f_globals.get("__file__") or "")

    def _stack(self, frame: FrameType | None) -> Iterator[FrameType]:
        """Who imports a module first may differ between starts, so the stack ends with the module."""
        while frame is not None:
            if self._project.owns_frame(frame) and frame.f_code.co_filename != _GENERATED:
                yield frame
                if frame.f_code.co_name == "<module>":
                    return
            frame = frame.f_back

    def _examine(self, source: Source, frame: FrameType, stack: list[FrameType], library: str | None) -> Place:
        calls = [self._syntax.calls_at(each) for each in stack]
        starts: list[ast.AST] = []
        if frame.f_code.co_filename == _GENERATED:
            named = self._syntax.named(source.name)
            starts += (node for node in named if getattr(parent(node), "arg", None) == "default_factory")
        elif stack and not library:
            calls[0] = [call for call in calls[0] if source.origin in _RELAYS or _is_call_of(call, source, frame)]
            starts += calls[0]
        steps = [self._step(each, found) for each, found in zip(stack, calls, strict=True)]
        key = f"{source.name} in {_STEP.join([library, *steps] if library else steps)}"
        if library or source.origin is Origin.TEMPORARY:
            return Place(key, Treatment.REPEATED)
        uses = follow(self._syntax, starts, [call for found in calls[1:] for call in found], source.is_text)
        where = f"{self._project.relative(stack[0].f_code.co_filename)}:{stack[0].f_lineno}" if stack else ""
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


def _is_call_of(call: ast.Call, source: Source, frame: FrameType) -> bool:
    """Compiled code has no frame, so its own readings seem to come from the project's line that called it."""
    name = last_name(call.func)
    # Before Python 3.13, `f_locals` would undo what a restore has written to a frame; an alias is nearly always global.
    return source.name in (name, getattr(frame.f_globals.get(name), "__name__", None))
