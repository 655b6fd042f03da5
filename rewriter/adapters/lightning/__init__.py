"""Lightning and Fabric. They are published under three names, so the parts take the package and import none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewriter.adapters.lightning import fitting, launching

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    install_fabric(process, "lightning.fabric")
    install_trainer(process, "lightning.pytorch")


def install_fabric(process: Process, package: str) -> None:
    process.handlers.register_handles("fsspec", f"{package}.plugins.environments", f"{package}.strategies.launchers")
    process.on_import(package, lambda _: launching.install(process, package))


def install_trainer(process: Process, package: str) -> None:
    install_fabric(process, package)
    process.on_import(package, lambda module: fitting.install(process, module))
