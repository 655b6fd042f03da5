"""A safe point at which nothing is saved."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

_STEPS = 1_000_000


def measure(options: Options) -> list[Figure]:
    report = Trial(options.folder, "safe_point.py").run(options.rounds, _STEPS)
    ours, generator = ([seconds / _STEPS for seconds in report[name]] for name in ("ours", "generator"))
    return [Figure("A safe point", "an empty generator's step", ours, generator, 10)]
