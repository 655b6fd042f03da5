"""safetensors writes from Rust, where the journal of the script's files would not hear of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import safetensors

from rewriter.runtime import outputs

if TYPE_CHECKING:
    from rewriter.runtime.process import Process


def install(process: Process) -> None:
    def write(original: Callable[..., None], tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        with outputs.writing(process, filename):
            original(tensor_dict, filename, *args, **kwargs)

    # Each framework's `save_file` takes this function from the package, later than we do.
    if outputs.is_following(process):
        process.patcher.wrap(safetensors, "serialize_file", write)
