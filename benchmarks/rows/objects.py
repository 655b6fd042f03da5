"""Scripts whose cost is in Python itself: a dataset of many instances, and tiny episodes. Each also at ten times."""

from typing import Any

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

_INSTANCES, _EPISODES = 500_000, 200_000


def _in_turn(options: Options, script: str, *arguments: object, **settings: str) -> dict[str, list[list[Any]]]:
    """Run the script plain and instrumented, and return our samples and the plain ones of each thing reported."""
    trials = [Trial(options.folder, script, instrumented=is_ours) for is_ours in (True, False)]
    rounds = [[trial.run(*arguments, settings=settings) for trial in trials] for _ in range(options.process_rounds)]
    return {name: [[pair[side][name] for pair in rounds] for side in (0, 1)] for name in rounds[0][0]}


def instances(options: Options) -> list[Figure]:
    figures = []
    for count, mode in ((_INSTANCES, "read"), (10 * _INSTANCES, "read"), (_INSTANCES, "change")):
        got = _in_turn(options, "instances.py", count, mode, DETRAIN_EVERY="10steps")
        what, is_read = f"{count:,} instances{', shuffled and edited' * (mode == 'change')}", mode == "read"
        (cpu, plain_cpu), (memory, plain_memory) = got["cpu"], got["memory"]
        figures += [
            Figure(f"CPU time with two saves, {what}", "the plain script", cpu, plain_cpu, 4 if is_read else None),
            Figure(f"Peak memory, {what}", "the plain script", memory, plain_memory, 1.5 if is_read else None, "B"),
        ]
    return figures


def episodes(options: Options) -> list[Figure]:
    figures = []
    for count in (_EPISODES, 10 * _EPISODES):
        ours, plain = _in_turn(options, "episodes.py", count)["cpu"]
        figures.append(Figure(f"CPU time, {count:,} episodes of 9 tiny steps", "the plain script", ours, plain, 1.25))
    return figures
