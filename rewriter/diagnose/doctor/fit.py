"""Whether an adapter fits the installed release, found by installing it as a run would."""

from pathlib import Path

from rewriter.determinism import seeding
from rewriter.process import Process, adapters
from rewriter.workspace.settings import Settings

_UPGRADE = "upgrade detrain-rewrite, or install a release of the framework that it supports"
_MEND = "upgrade or uninstall the plug-in"


class _Listening(Process):
    """Keeps the warnings that a run would print."""

    def __init__(self) -> None:
        super().__init__(Settings(), Path.cwd(), "")
        self.child = True
        self.complaints: list[str] = []

    def warn(self, name: str, text: str) -> None:
        if name == "adapter":
            self.complaints.append(text)


def adapter_fit(module: str) -> tuple[str, list[tuple[str, str]]]:
    """Return a word for the table, and the problems with their remedies. The framework is left patched."""
    if not adapters.has_adapter(module):
        problem = "we have no adapter for it, so its generators are not seeded and its state may not be saved"
        return "none", [(problem, "seed it in the script, and check the result with `detrain-rewrite verify`")]
    process = _Listening()
    try:
        seeding.install(process, 0)
    except Exception as error:
        process.complaints.append(f"our adapter for {module} raised {error!r}")
    complaints = [text for text in process.complaints if f"for {module}" in text or f"fit {module}" in text]
    remedy = _MEND if any(each.library == module for each in adapters.plugins()) else _UPGRADE
    return "does not fit" if complaints else "fits", [(text, remedy) for text in complaints]
