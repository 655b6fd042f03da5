"""A large array of which little changes."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

_SETTINGS = {"DETRAIN_EVERY": "5steps"}


def measure(options: Options) -> list[Figure]:
    size = options.megabytes
    plain = Trial(options.folder, "buffer.py", instrumented=False).run(size)
    whole, broken = Trial(options.folder, "buffer.py").run(size, settings=_SETTINGS), Trial(options.folder, "buffer.py")
    broken.run(size, settings=_SETTINGS | {"DIE_AT": "22"})
    resumed = broken.run(size, settings=_SETTINGS, resumes=True)
    if not whole["written"]:
        raise RuntimeError("this filesystem does not count writes; name a folder on a disk with --folder")
    name = f"replay buffer of {size} MB"
    return [
        Figure(f"Written by eight saves, {name}", "the buffer", [whole["written"]], [size * 1e6], 0.1, unit="B"),
        Figure(
            f"Peak memory of a resume, {name}", "the plain script", [resumed["peak"]], [plain["peak"]], 1.2, unit="B"
        ),
    ]
