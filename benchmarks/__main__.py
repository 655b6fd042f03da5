"""Measure what checkpoints cost, print a Markdown table and draw a chart."""

import argparse
import os
import platform
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart
from benchmarks.figure import Figure, Options, table
from benchmarks.rows import (
    bucket,
    buffer,
    device,
    frozen,
    goodput,
    load,
    memory,
    objects,
    replay,
    safe_point,
    save,
    seek,
    self_check,
    start,
    whole_run,
)

# Each row, and whether it is run at each size of the state, and not only at the first.
ROWS = {
    "save": (save.measure, True),
    "bucket": (bucket.measure, False),  # Its server keeps every upload in memory.
    "load": (load.measure, True),
    "seek": (seek.measure, False),
    "safe-point": (safe_point.measure, False),
    "self-check": (self_check.measure, False),
    "whole-run": (whole_run.measure, False),
    "instances": (objects.instances, False),
    "episodes": (objects.episodes, False),
    "start": (start.measure, False),
    "goodput": (goodput.measure, False),
    "replay": (replay.measure, False),
    "frozen": (frozen.measure, False),
    "buffer": (buffer.measure, True),
    "device": (device.measure, False),
    "memory": (memory.measure, True),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--size", nargs="+", type=int, default=[400], metavar="MB", help="of the state (default: 400)")
    parser.add_argument("--rounds", type=int, default=5, help="where a round needs a new process, two fewer")
    parser.add_argument("--seconds", type=float, default=3, help="of training in a whole run (default: 3)")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--chart", type=Path, default=Path("build/benchmarks.svg"), metavar="SVG")
    args = parser.parse_args()
    if min(args.rounds, args.seconds, *args.size) <= 0:
        parser.error("sizes, rounds and seconds must be above 0")
    figures: list[Figure] = []
    failed = []
    for name in args.rows:
        measure, scales = ROWS[name]
        for size in args.size if scales else args.size[:1]:
            started = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="detrain-bench-", dir=args.folder) as folder:
                try:
                    figures += (found := measure(Options(Path(folder), size, args.rounds, args.seconds)))
                    print(*table(found).splitlines()[2:], sep="\n", file=sys.stderr)  # A later row may be killed.
                except RuntimeError as error:
                    failed.append(name)
                    print(f"{name} failed: {error}", file=sys.stderr)
            print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    print(table(figures))
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"\n{system}, Python {platform.python_version()}, torch {version('torch')}")
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    args.chart.write_text(chart.draw(figures), encoding="utf-8")
    print(f"wrote {args.chart}", file=sys.stderr)
    return 1 if failed else 0


sys.exit(main())
