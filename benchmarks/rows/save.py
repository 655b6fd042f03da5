"""The pause that a checkpoint makes, and the time until it is durable."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial


def measure(options: Options) -> list[Figure]:
    trial = Trial(options.folder, "save.py")
    report = trial.run(options.megabytes, options.rounds, settings={"DETRAIN_EVERY": "1steps", "DETRAIN_KEEP": "0"})
    # In the first round everybody allocates buffers.
    got = {name: samples[1:] for name, samples in report.items() if isinstance(samples, list)}
    pauses = {f"`{name}`": got[f"{name} pause"] for name in ("torch.save", "async_save")}
    totals = {f"`{name}`": got[name] for name in ("torch.save", "async_save")}
    copy = list(map(min, got["copy"], got["plain copy"]))
    size = f"{options.megabytes} MB"
    return [
        Figure(f"Pause, {size}", "a copy into ready buffers", got["pause"], copy, 1.1, peers=pauses),
        Figure(f"Time until durable, {size}", "a raw write and fsync", got["durable"], got["raw"], 1.2, peers=totals),
    ]
