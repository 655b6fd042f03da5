"""Give a resumed run as many compute threads as it first had, since their number decides the order of sums."""

from __future__ import annotations

import os
from typing import Any

from tensorflow.python.eager import context

from rewriter.plugin import Host, require


def install(host: Host) -> None:
    """TensorFlow accepts the number only before it starts, and the script may set its own until then."""
    require(context.context(), "_context_handle", "intra_op_parallelism_threads")
    stock = context.Context.ensure_initialized

    def ensure_initialized(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if ctx._context_handle is None:
            given = ctx.intra_op_parallelism_threads or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            first = host.remember("tensorflow threads", given or cores)
            if first != (given or cores):
                ctx.intra_op_parallelism_threads = first
        return stock(ctx, *args, **kwargs)

    host.patch(context.Context, "ensure_initialized", ensure_initialized)
