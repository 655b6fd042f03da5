"""A trace in the JSON Trace Event Format, which Perfetto and chrome://tracing open."""

import json
import os
from collections.abc import Iterator
from typing import Any

from rewriter.diagnose.tracing.results import Call, Results

VERSION = 1


def write(trace: Results, path: str | os.PathLike[str]) -> None:
    body = {"traceEvents": list(_events(trace)), "displayTimeUnit": "ms", "otherData": {"version": VERSION}}
    with open(path, "w", encoding="utf-8") as file:
        json.dump(body, file, separators=(",", ":"))


def _events(trace: Results) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": "detrain-rewrite trace"}}
    # A slice must lie within the one above it, which a loop need not, so each loop gets a track of its own.
    for track, loop in enumerate(trace.loops, 1):
        yield _track(track, f"{loop.role} loop, {os.path.basename(loop.file)}:{loop.line}")
        for number, (start, end) in enumerate(loop.spans, 1):
            yield _slice(f"{loop.role} {number}", "loop", start, end - start, track, {"code": loop.code})
    tracks: dict[int, int] = {}
    for call in trace.calls:
        if call.thread not in tracks:
            tracks[call.thread] = len(trace.loops) + len(tracks) + 1
            yield _track(tracks[call.thread], "calls" if len(tracks) == 1 else f"calls, thread {len(tracks)}")
        yield _slice(call.name, call.kind, call.start, call.seconds, tracks[call.thread], _details(call))


def _details(call: Call) -> dict[str, Any]:
    details = {"site": f"{call.file}:{call.line}", "arguments": call.arguments, "defaults": call.defaults}
    details |= {"result": call.result or "", "digest": call.digest or "", "error": call.error or ""}
    return {name: value for name, value in details.items() if value}


def _track(track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}


def _slice(name: str, kind: str, start: float, seconds: float, track: int, details: Any) -> dict[str, Any]:
    # Whole microseconds at both ends, so that rounding cannot push a slice out of its parent.
    begin, end = int(start * 1e6), int((start + seconds) * 1e6)
    return {
        "ph": "X",
        "name": name,
        "cat": kind,
        "ts": begin,
        "dur": end - begin,
        "pid": 1,
        "tid": track,
        "args": details,
    }
