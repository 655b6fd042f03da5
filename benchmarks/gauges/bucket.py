"""The pause, our upload, and obstore's upload of the same data."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.gauges import watch

_busy = [0.0]


def time_uploads() -> None:
    from rewriter.process import current
    from rewriter.store.bucket.mirror import Mirror

    def timed(flush: Callable[..., None], *arguments: Any, **options: Any) -> None:
        with watch.timing("upload"):
            flush(*arguments, **options)

    process = current()
    assert process is not None, "the script is not instrumented"
    process.patcher.wrap(Mirror, "flush", timed)


def before_pause() -> None:
    watch.mark("paused")
    _busy[0] = time.thread_time()


def compare() -> None:
    """Call this first in the loop's body, having called `before_pause` last in the step before."""
    watch.samples["pause"].append(watch.since("paused"))
    watch.samples["busy"].append(time.thread_time() - _busy[0])
    watch.await_writer()
    if url := os.environ.get("CKPT_DIR"):
        from obstore.store import from_url

        store = from_url(url, client_options={"allow_http": True, "timeout": "300s"})
        newest = max(Path(".detrain").rglob("*.safetensors"), key=lambda path: path.name)
        store.put("beside", b"")
        with watch.timing("obstore"):
            store.put("beside", newest, chunk_size=16 << 20, max_concurrency=8)
