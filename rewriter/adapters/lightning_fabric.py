"""Fabric as a package of its own."""

from __future__ import annotations

from rewriter.adapters.lightning import install_fabric
from rewriter.plugin import Host


def install(host: Host) -> None:
    install_fabric(host, "lightning_fabric")
