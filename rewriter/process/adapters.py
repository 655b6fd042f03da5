"""Find the adapters, ours and the plug-ins of other packages, and install each when the script imports its library.

This is the one place where lower layers reach adapters, which they know only by name.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from rewriter import debug, messages
from rewriter.patching.features import Moved
from rewriter.process import Process
from rewriter.script.project import read_bytes

GROUP = "detrain.adapters"

OnImport = Callable[[str, Callable[[ModuleType], None]], None]

_PACKAGE = "rewriter.adapters"
_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "adapters")
_REMEMBERED = "plug-in for "


class Adapter(NamedTuple):
    """Where an adapter is. Nothing has been imported to find that out."""

    library: str
    """The module after whose import it is installed."""
    module: str
    attribute: str = ""
    """Its `install`, where the entry point names a function."""
    distribution: str = ""
    """The package that offers it. Ours have none."""
    version: str = ""

    @property
    def label(self) -> str:
        return f"{self.distribution} {self.version}".strip()

    def installs(self) -> bool:
        """Some of ours have only probes or writers. Ask this only once the library has been imported."""
        return bool(self.distribution or self.attribute) or hasattr(importlib.import_module(self.module), "install")

    def load_install(self) -> Any:
        """Import the adapter and return its `install`."""
        module = importlib.import_module(self.module)
        found = functools.reduce(getattr, filter(None, self.attribute.split(".")), module)
        return found.install if isinstance(found, ModuleType) else found


def built_in() -> list[Adapter]:
    """Return the adapters in this package."""
    names = (entry.removesuffix(".py") for entry in sorted(os.listdir(_FOLDER)))
    libraries = (name for name in names if name.isidentifier() and not name.startswith("_"))
    places = {library: library for library in libraries} | importlib.import_module(_PACKAGE).OTHER_NAMES
    return [Adapter(library, *f"{_PACKAGE}.{place}".split(":")) for library, place in places.items()]


def plugins() -> list[Adapter]:
    """Return the entry points of the installed distributions, in an order that is the same on every machine."""
    return _scan(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _scan(path: tuple[str, ...]) -> list[Adapter]:
    """Read the files that `importlib.metadata` would. Importing and asking that takes many times as long."""
    found: list[Adapter] = []
    seen: set[str] = set()
    for folder in path:
        for entry in _metadata_folders(folder):
            name, _, version = entry.rpartition(".")[0].partition("-")
            name = re.sub(r"[_.]+", "-", name).lower()
            if name not in seen:  # A distribution that is installed twice counts where Python finds it first.
                seen.add(name)
                points = _entry_points(os.path.join(folder, entry, "entry_points.txt"))
                found += (Adapter(*point, name, version.partition("-")[0]) for point in points)
    return sorted(found, key=lambda adapter: (adapter.library, adapter.distribution))


def _metadata_folders(folder: str) -> list[str]:
    if os.path.isdir(folder or "."):
        with debug.suppress(OSError):
            return sorted(entry for entry in os.listdir(folder or ".") if entry.endswith((".dist-info", ".egg-info")))
    return []


def _entry_points(file: str) -> Iterator[tuple[str, str, str]]:
    """Give the name, module and attribute of each entry point in our group."""
    text = ""
    if os.access(file, os.R_OK):
        with debug.suppress(OSError):
            text = read_bytes(file).decode(errors="replace")
    section = ""
    for line in map(str.strip, text.splitlines() if GROUP in text else ()):
        if line.startswith("["):
            section = line.strip("[] ")
        elif section == GROUP and "=" in line and not line.startswith(("#", ";")):
            name, _, value = line.partition("=")
            module, _, attribute = value.partition("[")[0].partition(":")
            yield name.strip(), module.strip(), attribute.strip()


def install(process: Process) -> None:
    """Have each adapter installed when its library has been imported, which may be now."""
    by_library: dict[str, list[Adapter]] = {}
    for adapter in (*built_in(), *plugins()):
        by_library.setdefault(adapter.library, []).append(adapter)
    for library, candidates in by_library.items():
        when_ready(
            process.patcher.on_import, library, candidates, functools.partial(_install_first, process, candidates)
        )
    offered = {_REMEMBERED + adapter.library for adapter in plugins()}
    for name in [name for name in process.remembered if name.startswith(_REMEMBERED) and name not in offered]:
        text = f"this run was saved with {process.remembered.pop(name)}, a {name} that is no longer installed"
        process.warn("adapter", f"{text}, so the resume may not be exact")


def when_ready(on_import: OnImport, library: str, candidates: list[Adapter], callback: Callable[[], None]) -> None:
    """Call back once the library has been imported.

    If it is an adapter's own module that imports it, as when a resume looks up a recipe, wait for that to end too.
    """
    awaited = {library}
    unloaded = {adapter.module for adapter in candidates if adapter.module not in sys.modules} - {library}

    def on_library(module: ModuleType) -> None:
        awaited.update(name for name in unloaded if name in sys.modules)
        on_module(library, module)

    def on_module(name: str, _: ModuleType) -> None:
        unloaded.discard(name)
        if name in awaited:
            awaited.remove(name)
            if not awaited:
                callback()

    for name in list(unloaded):
        on_import(name, functools.partial(on_module, name))
    on_import(library, on_library)


def _install_first(process: Process, candidates: list[Adapter]) -> None:
    """A library gets one adapter: two would each take the other's patches and states for the library's own."""
    chosen: Adapter | None = None
    for adapter in candidates:
        if chosen:
            other = f"the plug-in {chosen.label}" if chosen.distribution else "detrain-rewrite"
            text = f"the plug-in {adapter.label} is not used, because {other} has an adapter for {adapter.library}"
            process.warn("adapter", f"{text}; uninstall the one that you do not want")
            continue
        chosen = adapter
        with process._feature(adapter.library, "", plugin=adapter.label), _refusing_exit():
            if not adapter.installs():
                chosen = None
                continue
            debug.log(f"{adapter.library} was imported, so {adapter.module} is installed")
            adapter.load_install()(importlib.import_module("rewriter.plugin").Host(process))
            if adapter.distribution:
                process.remember(_REMEMBERED + adapter.library, adapter.label)


@contextlib.contextmanager
def _refusing_exit() -> Iterator[None]:
    """A plug-in that calls `sys.exit` is broken like any other. Our own stop, under DETRAIN_STRICT, goes through."""
    try:
        yield
    except SystemExit as error:
        if isinstance(error, messages.Stop):
            raise
        raise Moved(f"it called `sys.exit({error.code!r})`") from error


def has_adapter(library: str) -> bool:
    """Tell whether an imported library has a plug-in, or an adapter of ours that is more than probes and writers."""
    return any(adapter.installs() for adapter in (*plugins(), *built_in()) if adapter.library == library)


def probes(library: str) -> ModuleType:
    """Return the module with our probes for a library, without installing its adapter. See adapters/_probing.py."""
    is_package = os.path.isdir(os.path.join(_FOLDER, library))
    return importlib.import_module(f"{_PACKAGE}.{library}.probes" if is_package else f"{_PACKAGE}.{library}")


def with_writers() -> list[Adapter]:
    """Return the adapters that may have `WRITERS`. Ours are listed, so that the others need not be imported."""
    names = importlib.import_module(_PACKAGE).WITH_WRITERS
    return [*(Adapter(name, f"{_PACKAGE}.{name}") for name in names), *plugins()]
