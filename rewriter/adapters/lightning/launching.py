"""With `devices=N` and no launcher, Lightning runs the script again for each other rank, and this process is rank 0."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from rewriter.plugin import Host, require


def install(host: Host, package: str) -> None:
    """No hook is called before the ranks start, or between that and their first collective, so this is private."""

    def start_ranks(original: Callable[..., None], launcher: Any) -> None:
        with host.launching_ranks(launcher.num_processes * launcher.num_nodes, launcher.num_nodes):
            original(launcher)

    module = importlib.import_module(f"{package}.strategies.launchers.subprocess_script")
    require(module, "_SubprocessScriptLauncher")
    host.wrap(module._SubprocessScriptLauncher, "_call_children_scripts", start_ranks)
