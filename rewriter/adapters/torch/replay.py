"""Where `loaders` does not fit this release, a loader with workers is moved by loading its batches again.

Its iterator must then not be written like an ordinary instance: its counters would no longer match its queues. This
uses public names only.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from rewriter.plugin import Host, Instance, Unreadable


def install(host: Host) -> None:
    hidden = Unreadable("the workers of a DataLoader cannot be read in this release of PyTorch")

    def iterate(original: Callable[..., Any], loader: Any) -> Any:
        iterator = original(loader)
        is_stock = type(iterator).__module__ == DataLoader.__module__
        if loader.num_workers and is_stock and isinstance(host.handler_of(iterator), Instance):
            host.register(type(iterator), hidden)
        return iterator

    host.wrap(DataLoader, "__iter__", iterate)
