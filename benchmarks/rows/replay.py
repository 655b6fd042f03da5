"""Replaying a whole run in two jobs, against one. Each job has one compute thread, as the run had."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_BATCHES, _CHECKPOINTS = 50, 10
_TIMES_LONGER = 10
"""Each job repeats the script's imports, so the run has to be long beside those."""


def measure(options: Options) -> list[Figure]:
    trial = Trial(options.folder, "whole_run.py")
    per_epoch = trial.run(4, _BATCHES, settings=_ONE_THREAD)["training"] / 4
    epochs = _CHECKPOINTS * max(1, round(_TIMES_LONGER * options.seconds / per_epoch / _CHECKPOINTS))
    saving = {"DETRAIN_EVERY": f"{epochs * _BATCHES // _CHECKPOINTS}steps", "DETRAIN_KEEP": str(_CHECKPOINTS)}
    trial.run(epochs, _BATCHES, settings=_ONE_THREAD | saving)

    def replay(jobs: int) -> tuple[str, float]:
        arguments = ("replay", f"--jobs={jobs}", "--print=loss.item()", "train.py", str(epochs), str(_BATCHES))
        return trial.command(*arguments, settings=_ONE_THREAD)

    one, two = zip(*((replay(1), replay(2)) for _ in range(options.process_rounds)), strict=True)
    tables = {table for table, _ in (*one, *two)}
    same = len(tables) == 1 and len(tables.pop().splitlines()) == 1 + epochs * _BATCHES
    what, note = f"Replaying {epochs * _BATCHES} steps in 2 jobs", "" if same else "THE ROWS DIFFER"
    ours, baseline = ([seconds for _, seconds in side] for side in (two, one))
    return [Figure(what, "1 job", ours, baseline, 1 / 1.6, note=note, sound=same)]
