"""A trace in a page of text."""

from pathlib import Path

from rewriter.diagnose.table import table
from rewriter.diagnose.tracing.results import Call, Results
from rewriter.workspace.paths import shown

_MOST_ROWS = 60


def summarize(trace: Results) -> str:
    lines = _training(trace) or ["no update of any weights was seen"]
    if trace.calls:
        lines += ["", *_calls(trace.calls)]
    if trace.dropped:
        lines.append(f"{trace.dropped} more calls were not kept")
    return "\n".join(lines)


def _at(file: str, line: int) -> str:
    return f"{shown(Path(file))}:{line}"


def _training(trace: Results) -> list[str]:
    rows = [
        (
            "trainer" if loop.kind == "call" else f"{loop.role} loop",
            _at(loop.file, loop.line),
            str(len(loop.spans)),
            loop.code,
        )
        for loop in trace.loops
    ]
    rows += [
        ("library's loop", _at(one.file, one.line).rpartition("site-packages/")[2], str(one.count or ""), one.what)
        for one in trace.functions
    ]
    rows += [("loader", _at(one.file, one.line), str(one.count), one.what) for one in trace.loaders]
    if not trace.loaders:
        fed = [loop for loop in trace.loops if loop.role == "step" and loop.over]
        rows += [("loader", _at(loop.file, loop.line), str(len(loop.spans)), loop.over or "") for loop in fed]
    rows += [("update", _at(one.file, one.line), str(one.count), one.what) for one in trace.updates]
    return table(("seen", "where", "times", "what"), rows, right=(2,)) if rows else []


def _calls(calls: list[Call]) -> list[str]:
    """One row for each call site under each chain of callers, indented below its caller's."""
    paths: dict[Call, tuple[tuple[str, str, int], ...]] = {}
    groups: dict[tuple[tuple[str, str, int], ...], list[Call]] = {}
    for call in calls:
        above = paths.get(call.parent, ()) if call.parent else ()
        paths[call] = (*above, (call.name, call.file, call.line))
        groups.setdefault(paths[call], []).append(call)
    rank = {path: index for index, path in enumerate(groups)}
    ordered = sorted(groups, key=lambda path: [rank[path[: depth + 1]] for depth in range(len(path))])
    # Where there are too many, leave out the operations that took least time, but never a call that was watched.
    operations = [path for path in ordered if groups[path][0].kind == "op"]
    operations.sort(key=lambda path: (-sum(call.seconds for call in groups[path]), -len(groups[path])))
    left_out = set(operations[_MOST_ROWS:])
    rows = [_row(len(path) - 1, groups[path]) for path in ordered if path not in left_out]
    lines = table(("call", "where", "times", "ms", "last result", "digest"), rows, right=(2, 3))
    return lines + [f"and {len(left_out)} more rows of operations, which are in the trace file"] * bool(left_out)


def _row(depth: int, calls: list[Call]) -> tuple[str, ...]:
    last = next((call for call in reversed(calls) if not call.error), calls[-1])
    result = f"raised {last.error}" if last.error else "" if last.result == "None" else last.result or ""
    return (
        "  " * depth + last.name,
        _at(last.file, last.line),
        str(len(calls)),
        f"{sum(call.seconds for call in calls) * 1000:.2f}",
        result if len(result) <= 48 else f"{result[:45]}...",
        (last.digest or "")[:8],
    )
