"""What a bucket adds to the pause, and to the library's own upload. The server is that of the tests, on 127.0.0.1."""

from statistics import median

from benchmarks.figure import Figure, Options
from benchmarks.trial import Trial
from tests.buckets import Cloud, server_port


def measure(options: Options) -> list[Figure]:
    cloud = Cloud()
    cloud.proxy.close()
    bucket = {name: value or "" for name, value in cloud.variables.items()}
    bucket["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server_port()}"
    local, remote = [], []
    for turn in range(options.process_rounds):
        for reports, settings in [(local, {}), (remote, bucket)][:: 1 if turn % 2 else -1]:
            settings = {"DETRAIN_EVERY": "1steps", "DETRAIN_KEEP": "0", "DETRAIN_RESUME": "never", **settings}
            reports.append(Trial(options.folder, "bucket.py").run(options.megabytes, options.rounds, settings=settings))

    def pauses(reports: list[dict[str, list[float]]], name: str) -> list[float]:
        return [median(report[name][1:]) for report in reports]  # The first allocates the buffers.

    size = f"{options.megabytes} MB"
    ours, theirs = ([each for report in remote for each in report[name][1:]] for name in ("upload", "obstore"))
    return [
        Figure(f"Pause with a bucket, {size}", "a folder", pauses(remote, "pause"), pauses(local, "pause"), 1.1),
        Figure(f"CPU time of that pause, {size}", "a folder", pauses(remote, "busy"), pauses(local, "busy"), 1.1),
        Figure(f"Upload and commit, {size}", "obstore's `put` of the data", ours, theirs, 1.2),
    ]
