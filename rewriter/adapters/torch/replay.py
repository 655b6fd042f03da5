"""Where `loaders` does not fit this release, a loader with workers is moved by loading its batches again.

Its iterator must then not be written like an ordinary instance: its counters would no longer match its queues. This
uses public names only.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from rewriter.state.handler import Hidden
from rewriter.state.instances import Instance

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    hidden = Hidden("the workers of a DataLoader cannot be read in this release of PyTorch")

    def iterate(original: Callable[..., Any], loader: Any) -> Any:
        iterator = original(loader)
        is_stock = type(iterator).__module__ == DataLoader.__module__
        if loader.num_workers and is_stock and isinstance(process.handlers.of(iterator), Instance):
            process.handlers.register(type(iterator), hidden)
        return iterator

    process.patcher.wrap(DataLoader, "__iter__", iterate)
