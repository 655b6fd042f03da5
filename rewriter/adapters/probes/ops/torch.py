"""PyTorch's operations, through a dispatch mode."""

import contextlib
import importlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from rewriter.adapters.probes.ops import Operation, Report
from rewriter.patching.patcher import require

# PyTorch documents dispatch modes, yet keeps their base class in a private module.
_dispatch = importlib.import_module("torch.utils._python_dispatch")
require(_dispatch, "TorchDispatchMode")

_UNWRITTEN = ("aten.empty", "aten.new_empty", "aten.resize", "aten.set_", "aten._unsafe_view")


class _Mode(_dispatch.TorchDispatchMode):  # type: ignore[name-defined]
    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = time.perf_counter_ns()
        result = function(*args, **(kwargs or {}))
        name = str(function).removesuffix(".default")
        if not name.startswith("profiler."):
            # `lift_fresh` is a view in name only: it is how data from Python or NumPy comes in.
            computes = name == "aten.lift_fresh" or not (function.is_view or name.startswith(_UNWRITTEN))
            is_random = torch.Tag.nondeterministic_seeded in function.tags
            # The in-place operations on lists of tensors, which optimizers use, return nothing.
            outputs = args[0] if result is None and args else result
            self.report(Operation(name, args, outputs, began, computes, is_random))
        return result


@contextlib.contextmanager
def watch(report: Report) -> Iterator[None]:
    with _Mode(report):
        yield
