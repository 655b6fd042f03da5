"""The names by which checkpoints refer to our own functions and classes, wherever those now live."""

import io
import pickle
from typing import Any

_MOVED = {
    "rewriter.runtime.outputs": "rewriter.outputs",
    "rewriter.runtime.pools": "rewriter.determinism.pools",
    "rewriter.runtime.record": "rewriter.record",
    "rewriter.runtime.state": "rewriter.state",
}


def present_module(module: str) -> str:
    for old, new in _MOVED.items():
        if f"{module}.".startswith(f"{old}."):
            return new + module.removeprefix(old)
    return module


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(present_module(module), name)


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
