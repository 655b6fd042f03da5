"""Make training scripts deterministic and resumable to the same bits."""

import importlib

__version__ = "0.1.0"


def load_ipython_extension(shell: object) -> None:
    """`%load_ext rewriter`: seed the kernel, and save the cells that train."""
    importlib.import_module("rewriter.notebook.kernel").load(shell)


def unload_ipython_extension(shell: object) -> None:
    """`%unload_ext rewriter`: undo every patch."""
    importlib.import_module("rewriter.notebook.kernel").unload()
