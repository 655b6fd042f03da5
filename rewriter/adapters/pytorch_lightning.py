"""Lightning's Trainer under its older name."""

from __future__ import annotations

from rewriter.adapters.lightning import install_trainer
from rewriter.plugin import Host


def install(host: Host) -> None:
    install_trainer(host, "pytorch_lightning")
