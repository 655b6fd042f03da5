"""Loading one link, by itself and as part of a real resume."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

# The first process leaves files for the peers, which a resume would otherwise set aside as the script's later output.
_SETTINGS = {"DETRAIN_EVERY": "1steps", "DETRAIN_OUTPUTS": "0"}


def measure(options: Options) -> list[Figure]:
    trial, size = Trial(options.folder, "load.py"), options.megabytes
    trial.run(size, 3, settings=_SETTINGS)
    resumed = [trial.run(size, 3, resumes=True, settings=_SETTINGS) for _ in range(options.process_rounds)]
    got = {name: [each for report in resumed for each in report[name]] for name in ("ours", "raw", "torch.load")}
    return [
        Figure(
            f"Load with checksums, {size} MB",
            "a raw read into place",
            got["ours"],
            got["raw"],
            2,
            peers={"`torch.load(mmap=True)`": got["torch.load"]},
        ),
        Figure(
            f"Check and restore in a resumed script, {size} MB",
            "a raw read that allocates the moments",
            [report["check"][0] + report["entry"] for report in resumed],
            [report["raw into new"][0] for report in resumed],
            2,
        ),
    ]
