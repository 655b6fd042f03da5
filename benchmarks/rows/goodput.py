"""The time to finish a job that is killed ten times, against the plain script's unbroken run.

All contenders save at the same steps and are killed at the same steps. They take turns, one process each, so that a
slow minute of the machine's falls on all of them.
"""

import time
from collections import defaultdict
from typing import Any

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

_KILLS, _SAVES, _EPOCHS = 10, 33, 3
_STEPS_PER_SECOND = 30
_OURS = "ours"


def measure(options: Options) -> list[Figure]:
    every = max(2, round(options.seconds * _STEPS_PER_SECOND / _SAVES))
    steps = _SAVES * every + _EPOCHS  # So that no save falls on an epoch's last batch, where Lightning skips an epoch.
    # Three intervals apart, at places that are spread evenly over an interval.
    kills = [3 * every * kill + 1 + (kill * 7 % _KILLS) * (every - 1) // _KILLS for kill in range(1, _KILLS + 1)]
    plain = Trial(options.folder, "goodput.py", instrumented=False)
    trials = {
        _OURS: Trial(options.folder, "goodput.py"),
        "Lightning": Trial(options.folder, "goodput_lightning.py", instrumented=False),
        "async_save": Trial(options.folder, "goodput_async_save.py", instrumented=False),
    }
    lives: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for turn, kill in enumerate([*kills, 0]):
        settings = {"KILL_AT": str(kill), "DETRAIN_EVERY": f"{every}steps"}
        for name in [*trials, *trials][turn % len(trials) :][: len(trials)]:
            resumes = name == _OURS and turn > 0
            lives[name].append(_timed(trials[name], steps, every, settings=settings, resumes=resumes))
        if turn == _KILLS // 2:
            unbroken = _timed(plain, steps)

    def total(name: str, what: str) -> float:
        return sum(life[what] for life in lives[name])

    notes = (
        f"{name}: {total(name, 'steps') - steps} steps redone, {total(name, 'cpu') / unbroken['cpu']:.2f}x in CPU time"
        for name in trials
    )
    peers = {name: [total(name, "seconds")] for name in trials if name != _OURS}
    ahead = min(seconds for (seconds,) in peers.values()) / unbroken["seconds"]
    return [
        Figure(
            f"Goodput: {steps} steps, saved every {every}, killed {_KILLS} times",
            "an unbroken plain run",
            [total(_OURS, "seconds")],
            [unbroken["seconds"]],
            round(ahead, 2),
            peers=peers,
            note="; ".join(notes),
            sound=lives[_OURS][-1]["weights"] == unbroken["weights"],
        )
    ]


def _timed(trial: Trial, *arguments: object, **options: Any) -> dict[str, Any]:
    started = time.monotonic()
    return trial.run(*arguments, **options) | {"seconds": time.monotonic() - started}
