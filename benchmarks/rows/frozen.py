"""Bytes and pause when almost nothing changes."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial


def measure(options: Options) -> list[Figure]:
    array = min(2000, 5 * options.megabytes)
    report = Trial(options.folder, "frozen.py").run(
        options.megabytes, array, options.rounds, settings={"DETRAIN_EVERY": "1steps"}
    )
    changed = report["changed"]
    return [
        Figure(
            f"Size, 99% of {options.megabytes} MB frozen",
            "the changed bytes",
            [max(report["stored"])],
            [changed],
            round(1.1 + 1e6 / changed, 2),
            unit="B",
            peers={"`torch.save`": [report["torch_save"]]},
        ),
        Figure(
            f"Pause, with that, a {array} MB array and a million tuples",
            "one hash and one comparison",
            report["pause"][1:],
            report["look"][1:],
            1.3,
        ),
    ]
