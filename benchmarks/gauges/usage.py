"""What the kernel has counted for this process: the bytes that it wrote, and its peak memory with mapped files."""

import os
import resource

from benchmarks.gauges import watch


def at_step(step: int) -> None:
    """Die at the step that `DIE_AT` names."""
    if step == _DIE_AT:
        watch.report_and_die()


def report() -> None:
    used = resource.getrusage(resource.RUSAGE_SELF)
    watch.report(written=used.ru_oublock * 512, peak=used.ru_maxrss * 1024)


_DIE_AT = int(os.environ.get("DIE_AT", "-1"))
