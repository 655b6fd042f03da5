"""Fabric as a package of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.adapters.lightning import install_fabric

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    install_fabric(process, "lightning_fabric")
