"""Whether an adapter fits the installed release, found by installing it as a run would."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rewriter.determinism import seeding
from rewriter.patching.features import Feature
from rewriter.process import Process, adapters
from rewriter.workspace.settings import Settings

_UPGRADE = "upgrade detrain-rewrite, or install a release of the framework that it supports"
_MEND = "upgrade or uninstall the plug-in"


class _Listening(Process):
    """Keeps the warnings about adapters that a run would print, by library."""

    def __init__(self) -> None:
        super().__init__(Settings(), Path.cwd(), "")
        self.child = True
        self.complaints: dict[str, list[str]] = defaultdict(list)
        self._latest = ""

    def warn(self, name: str, text: str, library: str = "") -> None:
        """A warning from no feature is about a plug-in that was passed over for the adapter just installed."""
        if name == "adapter":
            self.complaints[library or self._latest].append(text)

    @contextlib.contextmanager
    def _feature(self, library: str, *args: Any, **kwargs: Any) -> Iterator[Feature]:
        with super()._feature(library, *args, **kwargs) as feature:
            feature.warn = functools.partial(self.warn, library=library)
            yield feature
        self._latest = library


def adapter_fit(module: str) -> tuple[str, list[tuple[str, str]]]:
    """Return a word for the table, and the problems with their remedies. The framework is left patched."""
    if not adapters.has_adapter(module):
        problem = "we have no adapter for it, so its generators are not seeded and its state may not be saved"
        return "none", [(problem, "seed it in the script, and check the result with `detrain-rewrite verify`")]
    process = _Listening()
    complaints = process.complaints[module]
    try:
        seeding.install(process, 0)
    except Exception as error:
        complaints.append(f"our adapter for {module} raised {error!r}")
    remedy = _MEND if any(each.library == module for each in adapters.plugins()) else _UPGRADE
    return "does not fit" if complaints else "fits", [(text, remedy) for text in complaints]
