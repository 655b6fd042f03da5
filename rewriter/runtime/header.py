"""`start`, up to where the process may be started again. All else is imported after that, so only once."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import FrameType

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.script.relaunch import Launch
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import load_settings


def start(name: str, *, seed: int | str | None = None, every: str | None = None, saves: bool = True) -> None:
    """Seed the process and open its run, if `name` is that of the main script.

    `saves=False` says that none of the script's loops is wrapped, so that the run can say so before it trains.
    """
    frame = sys._getframe(1)
    if name == "__main__" and "rewriter.runtime.startup" not in sys.modules:
        with debug.suppress(DetrainError):  # `start_in` meets it again, and reports it.
            settings = load_settings(find_root(Path(script_of(frame))), seed=seed, every=every)
            if not (settings.disable or settings.trace):
                fix_hash_seed(Launch(frame), settings.seed)
    from rewriter.runtime.startup import start_in

    start_in(frame, name, seed=seed, every=every, saves=saves)


def script_of(frame: FrameType) -> str:
    return os.path.abspath(frame.f_globals.get("__file__") or frame.f_code.co_filename)


def fix_hash_seed(launch: Launch, seed: int | str) -> bool:
    """The order of a set of strings depends on a seed that Python reads only when it starts. False if it is loose."""
    if sys.flags.ignore_environment:
        return False
    if os.environ.get("PYTHONHASHSEED", "").isdigit():
        return True
    if launch.is_ours:
        launch.again(PYTHONHASHSEED=str(0 if seed == "random" else seed))
    return False
