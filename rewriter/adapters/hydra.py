"""Hydra: once a resumed run is back in its first output folder, Hydra's own record names that folder too."""

from __future__ import annotations

import os

from rewriter.plugin import Host


def install(host: Host) -> None:
    if host.tracks_outputs:
        host.observe(restored=_name_first_folder)


def _name_first_folder() -> None:
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import read_write

    runtime = HydraConfig.get().runtime if HydraConfig.initialized() else None
    # The new name is a symbolic link by now, which goes when the process ends.
    if runtime is not None and os.path.islink(getattr(runtime, "output_dir", "")):
        with read_write(runtime):
            runtime.output_dir = os.path.realpath(runtime.output_dir)
