"""MONAI: a random transform that was given no RNG draws from one that they all share, an attribute of their class."""

from __future__ import annotations

import pickle

from monai.transforms import Randomizable

from rewriter.plugin import Host, derive


def install(host: Host) -> None:
    def seed(value: int) -> None:
        Randomizable.R.seed(derive(value, "monai") % 2**32)

    seed(host.seed)
    host.add_global_state(
        "monai",
        lambda: pickle.dumps(Randomizable.R.get_state()),
        lambda state: Randomizable.R.set_state(pickle.loads(state)),
        seed,
    )
