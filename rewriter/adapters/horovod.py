"""Horovod has probes and no `install`: `doctor` asks the functions behind `horovodrun --check-build`."""

import functools
import importlib
from collections.abc import Iterator

from rewriter.plugin import debug

_EXTENSIONS = {"TensorFlow extension": "tensorflow", "PyTorch extension": "torch", "MXNet extension": "mxnet"}
# CCL took the place of MLSL in 0.19, so no release knows both.
_LIBRARIES = ("MPI", "Gloo", "NCCL", "DDL", "MLSL", "CCL")


@functools.cache
def built_with() -> dict[str, object]:
    extensions = {name: _ask("extension_available", key) for name, key in _EXTENSIONS.items()}
    return {name: _ask(f"{name.lower()}_built") for name in _LIBRARIES} | dict(extensions)


def _ask(name: str, *arguments: str) -> bool | None:
    """Return None where this release has no such question, or has no extension that could answer it."""
    try:
        answer = getattr(importlib.import_module("horovod.common.util"), name)(*arguments)
    except (ImportError, AttributeError, RuntimeError):
        debug.swallowed()
        return None
    return None if answer is None and not arguments else bool(answer)


def problems() -> Iterator[tuple[str, str]]:
    built = built_with()
    again = "pip install --no-cache-dir --force-reinstall --no-deps horovod"
    if all(built[name] is False for name in _EXTENSIONS):
        yield "it has no framework extension", f"install the framework, then: HOROVOD_WITH_PYTORCH=1 {again}"
    elif built["MPI"] is False and built["Gloo"] is False:
        yield "it has neither MPI nor Gloo, so it cannot start ranks", f"HOROVOD_WITH_GLOO=1 {again}"
