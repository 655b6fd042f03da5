"""Polars: `sample` and `shuffle` with no seed draw from a global RNG in Rust, which can be seeded but not read.

A call on a table or a series is given a seed, unless the script has seeded that RNG and so relies on its numbers. An
expression is not, since it would then repeat itself each time that it is evaluated.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import polars as pl

from rewriter.plugin import PICKLED, Host, derive


def install(host: Host) -> None:
    for cls in (pl.DataFrame, pl.LazyFrame, pl.Series, pl.Expr):
        host.register(cls, PICKLED)  # The Rust object inside each can be pickled only through it.
    pl.set_random_seed(derive(host.seed, "polars") % 2**64)
    seeded_by_script: list[bool] = []

    def set_seed(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        seeded_by_script[:] = [True]

    def draw(signature: inspect.Signature, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(owner, *args, **kwargs)
        if call.arguments.get("seed") is not None:
            return original(owner, *args, **kwargs)
        if not seeded_by_script and not isinstance(owner, pl.Expr):
            call.arguments["seed"] = host.entropy() % 2**63
        elif not host.in_set_up:
            text = f"Polars's `{original.__name__}` draws from a global RNG that cannot be read"
            host.warn("library-random", f"{text}; give it a `seed`, or a resume may not be exact")
        return original(*call.args, **call.kwargs)

    host.wrap(pl, "set_random_seed", set_seed)
    for cls in (pl.DataFrame, pl.Series, pl.Expr):
        for name in ("sample", "shuffle"):
            if hasattr(cls, name):
                host.wrap(cls, name, functools.partial(draw, inspect.signature(getattr(cls, name))))
