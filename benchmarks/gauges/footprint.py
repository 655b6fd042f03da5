"""The peak of the process's own memory, sampled from the moment of import. Linux only.

The kernel's own high-water mark would count the mapped pages of a checkpoint, which are page cache and not a copy.
"""

import re
import threading
import time
from pathlib import Path

from benchmarks.gauges import watch


def at_step(*, last: bool) -> None:
    if last:
        watch.await_writer()
        watch.report_and_die(peak=max(_peak[0], _held()), at_rest=_held())


def _held() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))


def _sample() -> None:
    while True:
        _peak[0] = max(_peak[0], _held())
        time.sleep(0.005)


_peak = [_held()]
threading.Thread(target=_sample, daemon=True).start()
