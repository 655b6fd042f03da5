"""Lightning and Fabric. They are published under three names, so the parts take the package and import none."""

from __future__ import annotations

from rewriter.adapters.lightning import fitting, launching
from rewriter.plugin import Host


def install(host: Host) -> None:
    _install_fabric(host, "lightning.fabric")
    _install_trainer(host, "lightning.pytorch")


def install_lightning_fabric(host: Host) -> None:
    _install_fabric(host, "lightning_fabric")


def install_pytorch_lightning(host: Host) -> None:
    _install_trainer(host, "pytorch_lightning")


def _install_fabric(host: Host, package: str) -> None:
    host.register_external("fsspec", f"{package}.plugins.environments", f"{package}.strategies.launchers")
    host.on_import(package, lambda _: launching.install(host, package))


def _install_trainer(host: Host, package: str) -> None:
    _install_fabric(host, package)
    host.on_import(package, lambda module: fitting.install(host, module))
