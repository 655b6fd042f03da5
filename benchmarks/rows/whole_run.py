"""A whole process at the default interval, against the same script without us."""

from statistics import median
from typing import Any

from benchmarks.figure import Figure, Options, times
from benchmarks.trial import Trial

# One thread steadies the times of so small a model.
_QUIET = {"OMP_NUM_THREADS": "1"}


def measure(options: Options) -> list[Figure]:
    trials = [Trial(options.folder, "whole_run.py"), Trial(options.folder, "whole_run.py", instrumented=False)]
    steps = options.seconds * 200 / trials[1].run(2, 100, settings=_QUIET)["training"]
    figures = []
    for batches in (250, 4):
        epochs = max(1, round(steps / batches))
        reports: list[list[dict[str, Any]]] = [[], []]
        for turn in range(options.process_rounds):
            for side in (turn % 2, 1 - turn % 2):
                reports[side].append(trials[side].run(epochs, batches, settings=_QUIET))
        ours, plain = ([report["wall"] for report in side] for side in reports)
        loops, cpu = (
            median(mine[name] / theirs[name] for mine, theirs in zip(*reports, strict=True))
            for name in ("training", "cpu")
        )
        same = len({report["loss"] for side in reports for report in side}) == 1
        note = f"the loops alone {times(loops)}, CPU time {times(cpu)}" + ("" if same else "; THE LOSS DIFFERS")
        what = f"A whole run, {epochs} epochs of {batches} steps"
        figures.append(Figure(what, "the script seeded by hand", ours, plain, 1.01, note=note, sound=same))
    return figures
