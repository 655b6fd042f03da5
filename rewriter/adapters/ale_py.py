"""The Arcade Learning Environment: Atari's emulator.

`cloneState` leaves out the screen, and the action that a sticky step repeats. Neither can be set. So the last actions
are kept, in stretches that each begin with a cloned state, and a restore plays them again. Which actions stick depends
only on the emulator's RNG, so the first stretch puts the sticky action right, and those after it are exact.
"""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ale_py

from rewriter.plugin import PICKLED, Host, Parts, Recipe, TypeHandler, Unreadable

_STRETCH = 64
_KEPT = 2 * _STRETCH
"""The fewest calls that are kept. That 64 actions in a row all stick has a chance of 2**-128 at the usual rate."""
_JUMPS = ("restoreState", "restoreSystemState", "setRAM", "setMode", "setDifficulty")
_SETTINGS = {
    "Int": ("random_seed", "frame_skip", "max_num_frames_per_episode", "max_num_frames"),
    "Float": ("repeat_action_probability",),
    "Bool": ("color_averaging", "truncate_on_loss_of_life", "sound_obs"),
}
_ROMS = os.path.join(os.path.dirname(ale_py.__file__), "")

Call = tuple[str, tuple[Any, ...], dict[str, Any]]


@dataclass
class History:
    """What has lately been done with one emulator."""

    rom: str
    stretches: list[tuple[Any, list[Call]]] = field(default_factory=list)
    is_whole: bool = True
    """It goes back to the loading of the game."""
    has_jumped: bool = True

    def add(self, emulator: Any, call: Call) -> None:
        if self.has_jumped or len(self.stretches[-1][1]) >= _STRETCH:
            while sum(len(calls) for _, calls in self.stretches[1:]) >= _KEPT:
                del self.stretches[0]
                self.is_whole = False
            self.stretches.append((emulator.cloneState(include_rng=True), []))
            self.has_jumped = False
        self.stretches[-1][1].append(call)


def install(host: Host) -> None:
    # By id, since an emulator takes no weak reference. One that gets a dead one's id replaces its entry.
    histories: dict[int, History] = {}

    def make(original: Callable[..., None], emulator: Any) -> None:
        histories.pop(id(emulator), None)
        original(emulator)

    def load(original: Callable[..., None], emulator: Any, rom: Any) -> None:
        original(emulator, rom)
        histories[id(emulator)] = History(os.fspath(rom).removeprefix(_ROMS))

    def play(name: str, original: Callable[..., Any], emulator: Any, *args: Any, **kwargs: Any) -> Any:
        if history := histories.get(id(emulator)):
            history.add(emulator, (name, args, kwargs))
        return original(emulator, *args, **kwargs)

    def jump(original: Callable[..., Any], emulator: Any, *args: Any, **kwargs: Any) -> Any:
        if history := histories.get(id(emulator)):
            history.has_jumped = True
        return original(emulator, *args, **kwargs)

    cls = ale_py.ALEInterface
    host.wrap(cls, "__init__", make)
    host.wrap(cls, "loadROM", load)
    for name in ("act", "reset_game"):
        host.wrap(cls, name, functools.partial(play, name))
    for name in _JUMPS:
        if hasattr(cls, name):
            host.wrap(cls, name, jump)
    host.register(cls, EmulatorHandler(histories))
    host.register(ale_py.ALEState, PICKLED)
    host.register_plain(ale_py.Action)
    if hasattr(ale_py, "ALEVectorInterface"):
        reason = "ALE's own vector environment does not show its emulators; use Gymnasium's"
        host.register(ale_py.ALEVectorInterface, Unreadable(reason))


class EmulatorHandler(TypeHandler):
    def __init__(self, histories: dict[int, History]) -> None:
        self._histories = histories

    def read(self, obj: Any) -> Parts:
        parts = {
            f"{kind} {name}": getattr(obj, f"get{kind}")(name) for kind, names in _SETTINGS.items() for name in names
        }
        if history := self._histories.get(id(obj)):
            played = (history.stretches, history.is_whole, obj.cloneState(include_rng=True))
            parts |= {"rom": history.rom, "played": pickle.dumps(played)}
        return parts

    def write(self, obj: Any, parts: Parts) -> None:
        for kind, names in _SETTINGS.items():
            for name in names:
                getattr(obj, f"set{kind}")(name, parts[f"{kind} {name}"])
        if "played" not in parts:
            return
        stretches, is_whole, last = pickle.loads(parts["played"])
        history, rom = self._histories.get(id(obj)), parts["rom"]
        if is_whole or history is None or history.rom != rom:
            obj.loadROM(_ROMS + rom if os.path.exists(_ROMS + rom) else rom)
        for state, calls in stretches:
            obj.restoreState(state)
            for name, args, kwargs in calls:
                getattr(obj, name)(*args, **kwargs)
        obj.restoreState(last)
        self._histories[id(obj)] = History(rom, stretches, is_whole)

    def recipe(self, obj: Any) -> Recipe:
        return type(obj), ()
