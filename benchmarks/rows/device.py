"""The bytes that leave a device at a save. The CPU stands in for it; `make test-gpu` runs the same script on a GPU."""

import os

from benchmarks.figure import Figure, Options
from benchmarks.trial import HERE, Trial

_FIXTURES = HERE.parent / "fixtures"


def measure(options: Options) -> list[Figure]:
    trial = Trial(options.folder, str(_FIXTURES / "scripts" / "gpu" / "frozen_base.py"), instrumented=False)
    settings = {"DETRAIN_EVERY": "1steps", "PYTHONPATH": os.pathsep.join(map(str, (HERE.parent, _FIXTURES / "lib")))}
    report = trial.run("cpu", options.megabytes, settings=settings)
    what = f"Bytes off a stand-in device at a save, {options.megabytes} MB frozen"
    moved, changed = report["bytes"], report["changed"]
    note = f"{moved - changed:,} bytes of fingerprints and samples"
    return [Figure(what, "the changed bytes", [moved], [changed], 1.01, unit="B", note=note, sound=moved >= changed)]
