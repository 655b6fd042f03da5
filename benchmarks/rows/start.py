"""A short script in a project of 50,000 lines, once it has been run before. The two sides share a core, in CPU time."""

import compileall

from benchmarks import large_project
from benchmarks.figure import Figure, Options, times
from benchmarks.trial import Trial, side_by_side

_LINES = 50_000


def measure(options: Options) -> list[Figure]:
    trials = [Trial(options.folder, "start.py"), Trial(options.folder, "start.py", instrumented=False)]
    for trial in trials:
        large_project.write(trial.folder, _LINES)
        compileall.compile_dir(trial.folder / "parts", quiet=1)
    figures = []
    for library in ("PyTorch", "NumPy"):
        first, *pairs = (side_by_side(trials, library) for _ in range(1 + options.rounds))
        for what, key in (("to the first step", "first"), ("with ten steps, a checkpoint and the exit", "cpu")):
            ours, plain = ([report[key] for report in side] for side in zip(*pairs, strict=True))
            note = "" if figures[1:] else f"{times(first[0][key] / first[1][key])} the first time"
            what = f"Start of {_LINES:,} lines with {library}, {what}"
            figures.append(Figure(what, "the plain script", ours, plain, 1.2, note=note))
    return figures
