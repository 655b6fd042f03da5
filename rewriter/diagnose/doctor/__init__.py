"""What is installed, what it was built with, and what stands in the way of exact runs."""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

from rewriter import __version__
from rewriter.diagnose.doctor.frameworks import FRAMEWORKS, examine_framework
from rewriter.diagnose.doctor.storage import examine_storage
from rewriter.errors import DetrainError
from rewriter.process import adapters
from rewriter.record.machine import VARIABLES
from rewriter.workspace.computer import usable_cores
from rewriter.workspace.settings import load_settings

VERSION = 1


def examine(root: Path, *, limit: float, names: tuple[str, ...] = tuple(FRAMEWORKS)) -> dict[str, Any]:
    """Return the whole report, as `doctor --json` prints it. `limit` is in seconds for each framework."""
    cancelled = Event()
    with ThreadPoolExecutor(max(1, min(3, usable_cores()))) as pool:
        try:
            frameworks = list(pool.map(lambda name: examine_framework(name, limit, cancelled), names))
            plugins = list(pool.map(lambda each: _examine_plugin(each, limit, cancelled), adapters.plugins()))
        finally:
            cancelled.set()
    folder = examine_storage(root)
    problems = [{"subject": one["name"], **problem} for one in frameworks + plugins for problem in one.pop("problems")]
    problems += [{"subject": "CKPT_DIR", **problem} for problem in folder.pop("problems")]
    problems += [{"subject": "settings", "problem": text, "remedy": remedy} for text, remedy in _of_settings(root)]
    return {
        "version": VERSION,
        "detrain_rewrite": __version__,
        "python": {"version": platform.python_version(), "executable": sys.executable},
        "platform": platform.platform(),
        "cores": usable_cores(),
        "environment": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "frameworks": frameworks,
        "plugins": plugins,
        "checkpoint_folder": folder,
        "problems": problems,
    }


def _examine_plugin(plugin: adapters.Adapter, limit: float, cancelled: Event) -> dict[str, Any]:
    found = examine_framework(plugin.library, limit, cancelled)
    return {"name": plugin.label, **{key: found[key] for key in ("module", "status", "version", "adapter", "problems")}}


def _of_settings(root: Path) -> list[tuple[str, str]]:
    try:
        settings = load_settings(root)
    except DetrainError as error:
        return [(error.cause, error.remedy)]
    found = {
        ("`disable` is on, so nothing is seeded or saved", "unset DETRAIN_DISABLE"): settings.disable,
        ("`trace` is on, so scripts stop after a few steps", "unset ENABLE_TRACE"): settings.trace,
        ("`resume` is never, so a killed run starts again", "unset DETRAIN_RESUME"): settings.resume == "never",
        (
            "`deterministic` is off, so GPU kernels may vary from run to run",
            "unset DETRAIN_DETERMINISTIC",
        ): not settings.deterministic,
        (
            "PYTHONHASHSEED=random, so the order of sets varies from run to run",
            "unset it",
        ): os.environ.get("PYTHONHASHSEED") == "random",
    }
    return [problem for problem, is_there in found.items() if is_there]
