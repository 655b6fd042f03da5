"""IPython and Jupyter: the shell leads to every socket and every old output, and none of that is training state."""

from __future__ import annotations

import builtins

import IPython

from rewriter.plugin import Host


def install(host: Host) -> None:
    if IPython.get_ipython() is not None:
        host.register_external("IPython", "ipykernel", "jupyter_client", "comm")
        host.exclude(vars(builtins))  # The shell keeps its last output there.
