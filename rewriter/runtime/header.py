"""`start`, the first call of an instrumented script. It may start the process again, so it imports little first."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path

from rewriter import debug, messages
from rewriter.errors import DetrainError
from rewriter.script.relaunch import Launch
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import load_settings


def start(
    name: str, *, seed: int | str | None = None, every: str | None = None, saves: bool = True, loop: str | None = None
) -> None:
    """Seed the process and open its run, if `name` is that of the main script.

    `saves=False` says that none of the script's loops is wrapped, so that the run can say so before it trains.
    `loop` names the libraries' functions that hold its loops, as `package.module:Class.method`, with spaces between.
    """
    frame = sys._getframe(1)
    if name == "__main__" and "IPython" in sys.modules:  # By name, since notebooks are a layer above this one.
        in_shell = importlib.import_module("rewriter.notebook.kernel").start_script
        if in_shell(frame, seed=seed, every=every, saves=saves, loop=loop):
            return
    script = os.path.abspath(frame.f_globals.get("__file__") or frame.f_code.co_filename)
    root = find_root(Path(script))
    if name == "__main__" and "rewriter.runtime.startup" not in sys.modules:
        with debug.suppress(DetrainError):  # It is met again below, and reported.
            settings = load_settings(root, seed=seed, every=every)
            if not (settings.disable or settings.trace):
                _fix_hash_seed(Launch(frame), settings.seed)

    from rewriter.determinism import seeding
    from rewriter.process import Current, Process
    from rewriter.runtime import startup

    if Current.process or Current.disabled:
        return
    try:
        settings = load_settings(root, seed=seed, every=every, loop=loop)
        Current.disabled = settings.disable
        is_child = name == "__mp_main__" or seeding.STREAM in os.environ
        if settings.disable or not (name == "__main__" or is_child or settings.run):
            debug.log(f"no run is opened for {name}: " + ("disabled" if settings.disable else "not the main script"))
        elif settings.trace:
            Current.disabled = True
            if not is_child:  # By name, since the tracer is a layer above this one.
                importlib.import_module("rewriter.diagnose.tracing.inplace").begin(frame)
        elif is_child:
            startup.seed_child(Process(settings, root, script))
        else:
            process, launch = Process(settings, root, script), Launch(frame)
            if not _fix_hash_seed(launch, settings.seed):
                process.warn(
                    "hash-seed",
                    "the order of sets will differ between runs; start Python with PYTHONHASHSEED=0 to fix it",
                )
            startup.open_run(process, launch, saves=saves, main=frame)
    except DetrainError as error:
        raise messages.stop(error) from None


def _fix_hash_seed(launch: Launch, seed: int | str) -> bool:
    """The order of a set of strings depends on a seed that Python reads only when it starts. False if it is loose."""
    if sys.flags.ignore_environment:
        return False
    if os.environ.get("PYTHONHASHSEED", "").isdigit():
        return True
    if launch.is_ours:
        launch.again(PYTHONHASHSEED=str(0 if seed == "random" else seed))
    return False
