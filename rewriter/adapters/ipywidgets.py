"""ipywidgets: a widget belongs to the front end, but a cell may read a setting from its value."""

from __future__ import annotations

from typing import Any

from rewriter.plugin import External, Host, Parts


def install(host: Host) -> None:
    host.register("ipywidgets", Widget())


class Widget(External):
    def read(self, obj: Any) -> Parts:
        return {"value": obj.value} if hasattr(type(obj), "value") else {}

    def write(self, obj: Any, parts: Parts) -> None:
        if "value" in parts:
            obj.value = parts["value"]
