"""Moving a DataLoader to batch 900 of 1,000 in a resumed process."""

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial

_CASES = (("bare", 0), ("enumerate", 2), ("tqdm", 2), ("generator", 2))
# The first process leaves the peer's state in a file, which a resume would otherwise set aside as later output.
_SETTINGS = {"DETRAIN_EVERY": "900steps", "DETRAIN_OUTPUTS": "0"}


def measure(options: Options) -> list[Figure]:
    figures = []
    for wrapping, workers in _CASES:
        trial = Trial(options.folder, "seek.py")
        first = trial.run(wrapping, workers, settings=_SETTINGS)
        resumed = [
            trial.run(wrapping, workers, resumes=True, settings=_SETTINGS) for _ in range(options.process_rounds)
        ]
        loaded = max(report["batches"] for report in resumed)
        exact = all(report["digest"] == first["digest"] for report in resumed)
        figures.append(
            Figure(
                f"Seek to batch 900, {workers} workers" + ("" if wrapping == "bare" else f", under {wrapping}"),
                "StatefulDataLoader",
                [report["seconds"] for report in resumed],
                [report["stateful"][0] for report in resumed],
                2 if workers else None,
                peers={"replay": [first["seconds"]] * len(resumed)},
                note=f"{loaded:.0f} batches loaded, {'exact' if exact else 'NOT EXACT'}",
                # A window is a batch and what is prefetched behind it. One is at the start, and one at the place.
                sound=exact and loaded <= 2 * (1 + 2 * workers),
            )
        )
    return figures
