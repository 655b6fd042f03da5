"""The digests that are taken at 1, 2, 4 ... steps after a checkpoint, as a share of the time until the next."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial


def measure(options: Options) -> list[Figure]:
    report = Trial(options.folder, "self_check.py").run(options.seconds)
    (whole,), spent = report["interval"], sum(report["look"])
    note = f"{len(report['look'])} steps sampled, {1000 * spent / len(report['look']):.1f} ms each"
    return [Figure("An interval with its self-check", "the same without", [whole], [whole - spent], 1.001, note=note)]
