"""The CPU time of a whole process at the default interval, against the same script without us."""

from statistics import median

from benchmarks.figure import Figure, Options, times
from benchmarks.trial import Trial, side_by_side


def measure(options: Options) -> list[Figure]:
    trials = [Trial(options.folder, "whole_run.py"), Trial(options.folder, "whole_run.py", instrumented=False)]
    steps = options.seconds * 200 / side_by_side(trials[1:], 2, 100)[0]["training"]
    return [_compare(trials, max(1, round(steps / each)), each, options.process_rounds) for each in (250, 4)]


def _compare(trials: list[Trial], epochs: int, batches: int, rounds: int) -> Figure:
    pairs = [side_by_side(trials, epochs, batches) for _ in range(rounds)]
    ours, plain = ([report["cpu"] for report in side] for side in zip(*pairs, strict=True))
    loops = median(mine["training"] / theirs["training"] for mine, theirs in pairs)
    same = len({report["loss"] for pair in pairs for report in pair}) == 1
    note = f"the loops alone {times(loops)}" + ("" if same else "; THE LOSS DIFFERS")
    what = f"A whole run, {epochs} epochs of {batches} steps"
    return Figure(what, "the script seeded by hand", ours, plain, 1.005, note=note, sound=same)
