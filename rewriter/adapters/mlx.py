"""MLX: calls with no `key` split a global one, which it seeds from the clock."""

from __future__ import annotations

import os
import struct

from rewriter.plugin import Host, derive


def install_core(host: Host) -> None:
    """`mlx` itself is a namespace package, whose import runs nothing that we could follow."""
    from mlx.core import random

    owner = os.getpid()

    def read() -> bytes | None:
        if os.getpid() != owner:  # Reading evaluates the key, on threads that a forked child lacks.
            return None
        return struct.pack(">II", *random.state[0].tolist())

    def write(key: bytes | None) -> None:
        if key is not None:
            random.seed(int.from_bytes(key, "big"))  # A key is its seed, cut in two.

    def seed(value: int) -> None:
        random.seed(derive(value, "mlx") % 2**64)

    seed(host.seed)
    host.add_global_state("mlx", read, write, seed)
