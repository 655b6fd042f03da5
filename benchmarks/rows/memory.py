"""Memory on top of what the script takes without us."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

# glibc would otherwise keep a varying share of the freed gradients.
_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": "65536", "DETRAIN_EVERY": "1steps", "DETRAIN_KEEP": "0", "OMP_NUM_THREADS": "1"}


def measure(options: Options) -> list[Figure]:
    size = options.megabytes
    plain = Trial(options.folder, "memory.py", instrumented=False).run(size, "flat", settings=_SETTINGS)
    flat, nested = Trial(options.folder, "memory.py"), Trial(options.folder, "memory.py")
    extras = [
        ("one loop", flat.run(size, "flat", settings=_SETTINGS)["peak"] - plain["peak"], 1.1),
        ("a parent held", nested.run(size, "nested", settings=_SETTINGS)["peak"] - plain["peak"], 2.2),
        # The resumed process takes no step, so it is compared with the plain one between steps.
        ("loading", flat.run(size, "flat", resumes=True, settings=_SETTINGS)["peak"] - plain["at_rest"], 0.1),
    ]
    return [
        Figure(f"Extra memory, {size} MB, {case}", "the saved state", [extra], [size * 1e6], target, unit="B")
        for case, extra, target in extras
    ]
