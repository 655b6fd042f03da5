"""Make fused attention deterministic.

We ask for deterministic algorithms with `warn_only`, so that an operation which has none still runs. Attention reads
that as leave to stay non-deterministic: the flash and memory-efficient backward passes take their deterministic form
only without `warn_only`, and only then is cuDNN's attention, which has no such form, passed over.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rewriter.adapters.torch.dispatch import wrap_kernel
from rewriter.plugin import Host, debug, require

# The CPU's is deterministic anyway. It is listed so that a machine with no GPU runs this code too.
BACKWARD_PASSES = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def install(host: Host) -> None:
    if not host.deterministic:
        return
    with host.feature("passing over cuDNN's attention"):
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        host.on_undo(lambda: torch.backends.cuda.enable_cudnn_sdp(was_enabled))
    with host.feature("deterministic attention") as feature:
        require(torch._C, "_set_deterministic_algorithms")
        strictness = Strictness()
        for name in BACKWARD_PASSES:
            wrap_kernel(host, feature, name, strictness.run)
        host.wrap(torch.nn.DataParallel, "__init__", functools.partial(_one_backward_thread, host))


class Strictness:
    """Drops `warn_only` while a kernel is launched. The switch belongs to the process, so its users are counted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def run(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._users and not torch.is_deterministic_algorithms_warn_only_enabled():
            return kernel(*args, **kwargs)  # The script has made its own choice.
        try:
            with self._strict():
                return kernel(*args, **kwargs)
        except RuntimeError as error:
            if "determinis" not in str(error).lower():  # PyTorch has no error class for this.
                raise
            debug.swallowed()
        return kernel(*args, **kwargs)  # These arguments have no deterministic form, and PyTorch now warns of that.

    @contextlib.contextmanager
    def _strict(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            torch._C._set_deterministic_algorithms(
                torch.are_deterministic_algorithms_enabled(), warn_only=not self._users
            )


def _one_backward_thread(host: Host, original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """With a thread for each device, one's operation could be refused while another's attention has the switch."""
    original(wrapper, *args, **kwargs)
    if len(wrapper.device_ids) > 1:
        switch = torch.autograd.set_multithreading_enabled(False)
        host.on_undo(lambda: switch.__exit__(None, None, None))
