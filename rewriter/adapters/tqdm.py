"""tqdm: a bar belongs to the terminal, but its count and the iterator that it wraps belong to the run."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm

from rewriter.plugin import Host, Parts, Recipe, TypeHandler


def install(host: Host) -> None:
    host.register(tqdm, Bar())


class Bar(TypeHandler):
    selective = True

    def read(self, obj: Any) -> Parts:
        own = vars(obj)
        return {name: own[name] for name in ("iterable", "n", "last_print_n", "total") if name in own}

    def write(self, obj: Any, parts: Parts) -> None:
        vars(obj).update(parts)

    def recipe(self, obj: Any) -> Recipe:
        return bar, (type(obj), getattr(obj, "total", None), getattr(obj, "desc", None), getattr(obj, "disable", True))


def bar(cls: Any, total: int | None, description: str | None, closed: bool) -> Any:
    return cls(total=total, desc=description, disable=closed)
