"""`torch.save` is followed through the table in `probes/writers.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    pass
