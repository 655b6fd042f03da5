"""Reading what release 0.1 stored about the script's files: a journal of format 1, and the names in its snapshots."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from rewriter import debug
from rewriter.process import Process


def from_format_1(lines: list[list[Any]]) -> Iterator[list[Any]]:
    """Yield the lines of a journal of format 2 that says the same."""
    tables: dict[str, dict[Any, Any]] = {"entry": {}, "version": {}, "note": {}, "mark": {}}
    yield ["format", 2, lines[0][2]]
    for table, key, value in lines[1:]:
        if table == "fold":
            yield [table, key, value]
            continue
        tables[table][key] = value
        if table == "mark":  # Of two ranks' changes to one path, the deletion was the later.
            yield ["mark", key, [value[0], 0, {path: [_cut(cut), int(not cut)] for path, cut in value[1].items()}]]
    entries, versions, notes = ({k: v for k, v in tables[name].items() if v} for name in ("entry", "version", "note"))
    last_mark = max([lines[0][2], *tables["mark"]])
    staying = notes.get("staying", {}).get("paths", ())

    def content(name: str | None) -> list[Any] | None:
        return [name, *versions[name][:2]] if name in versions else [name] if name else None

    for path, (origin, now, was, site, _, pinned_until, shared) in entries.items():
        size, _, limit, appended, *_ = versions.get(now, (0, "", 0, False))
        busy = "growing" if limit != size else ""
        state = [_cut(origin), content(now), content(was), busy, limit, None, re.sub(r":\d+", "", site), 0, 1, 0]
        flags = [bool(origin) and appended, appended, False, path in staying, path not in staying]
        yield ["record", path, [*state, last_mark if shared else pinned_until, *flags]]
    owed = {name: path for path, name in notes.get("owed", {}).items()}
    for name, version in versions.items():
        if version[5]:
            yield ["kept", name, [owed.get(name, name[13:]), content(name), "owed" if name in owed else "theirs", 0]]
    if "found" in notes:
        found = tables["mark"][notes["found"]][1]
        yield from (["found", path, [_cut(found.get(path, entry[0]))]] for path, entry in entries.items())
        yield ["note", "away", 1]
    for name in ("name", "checkpoints", "wrapped", "elsewhere", "aliases", "root"):
        yield ["note", name, notes.get(name)]


def _cut(cut: list[Any] | None) -> list[Any] | None:
    return ["/?"] if cut and cut[1] < 0 else cut


def give_back_names(process: Process, first: dict[str, Any]) -> None:
    """Restore the variables that named the outputs, which release 0.1 stored in place of clock readings."""
    assert process.session
    for scope, holder in process.session.scopes().items():
        handler = process.handlers.of(holder)
        variables = dict(handler.read(holder)) if handler else {}
        tables, stamps = [variables], {}
        for name in (name for name in first if name.startswith(scope + ".")):
            with debug.suppress(LookupError, TypeError):
                *steps, last = name[len(scope) + 1 :].split(".")
                table = variables
                for step in steps:
                    tables.append(table := table[step] if isinstance(table[step], dict) else vars(table[step]))
                now = table[last]
                if type(now) is type(first[name]) and now != first[name] and str(now) not in os.environ.values():
                    table[last], stamps[str(now)] = first[name], str(first[name])
        for table in tables:  # Names that were built from those, for files that are yet to be written.
            for key, text in list(table.items()):
                for now in (now for now in stamps if type(text) is str and now in text and stamps[now] not in text):
                    table[key] = text.replace(now, stamps[now])
        if handler and stamps:
            handler.write(holder, variables)
