"""Run a callback when the script has imported a module, and never import it ourselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


class ImportWatcher:
    """A finder for `sys.meta_path`. Use it through `Patcher.on_import`."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callback]] = {}

    def watch(self, name: str, callback: Callback) -> None:
        module = sys.modules.get(name)
        if module is not None and name not in self._waiting:
            callback(module)
            return
        self._waiting.setdefault(name, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            # A new list, because an import that is under way may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        callbacks = self._waiting.pop(name)  # Another watcher may ask every finder in turn, as we do.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._waiting[name] = callbacks
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Announcing(spec, self._announce)  # type: ignore[assignment]
        return spec

    def _announce(self, name: str, module: ModuleType) -> None:
        module = sys.modules.get(name, module)
        package, _, leaf = name.rpartition(".")
        if package in sys.modules:
            setattr(sys.modules[package], leaf, module)  # Python does this only afterwards.
        for callback in self._waiting.pop(name, ()):
            callback(module)


class _Announcing:
    """Stands in for a loader until the module runs, so that the module never sees anything but its own."""

    def __init__(self, spec: ModuleSpec, announce: Callable[[str, ModuleType], None]) -> None:
        self._spec, self._announce = spec, announce
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._announce(self._spec.name, module)
