"""A whole process at the default interval, against the same script without us.

One after the other, equal runs differ by a tenth on a shared machine. So the two run at once and take turns on one
core, where whatever slows one slows the other, and their CPU times are compared.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.figure import Figure, Options, times
from benchmarks.trial import Trial

_QUIET = {"OMP_NUM_THREADS": "1"}


def measure(options: Options) -> list[Figure]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The processes inherit it.
    try:
        trials = [Trial(options.folder, "whole_run.py"), Trial(options.folder, "whole_run.py", instrumented=False)]
        steps = options.seconds * 200 / trials[1].run(2, 100, settings=_QUIET)["training"]
        return [_compare(trials, max(1, round(steps / each)), each, options.process_rounds) for each in (250, 4)]
    finally:
        os.sched_setaffinity(0, cores)


def _compare(trials: list[Trial], epochs: int, batches: int, rounds: int) -> Figure:
    with ThreadPoolExecutor(2) as pool:
        pairs = [list(pool.map(lambda one: one.run(epochs, batches, settings=_QUIET), trials)) for _ in range(rounds)]
    ours, plain = ([report["cpu"] for report in side] for side in zip(*pairs, strict=True))
    loops = median(mine["training"] / theirs["training"] for mine, theirs in pairs)
    same = len({report["loss"] for pair in pairs for report in pair}) == 1
    note = f"the loops alone {times(loops)}" + ("" if same else "; THE LOSS DIFFERS")
    what = f"A whole run, {epochs} epochs of {batches} steps"
    return Figure(what, "the script seeded by hand", ours, plain, 1.01, note=note, sound=same)
