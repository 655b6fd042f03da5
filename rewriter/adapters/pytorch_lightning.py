"""Lightning's Trainer under its older name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.adapters.lightning import install_trainer

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    install_trainer(process, "pytorch_lightning")
