"""Save the dropout state of cuDNN's recurrent layers, `nn.LSTM`, `nn.GRU` and `nn.RNN`.

It is a buffer for each device, apart from the CUDA generator. PyTorch makes it with one draw from that generator, at
the first layer that drops out after the generator was seeded or set, and passes it to every later call. So a restore,
which sets the generator, would get a new buffer and one draw too many. We let a tiny layer take that draw, from just
before the saved offset, and copy the saved bytes into the new buffer. The script's own numbers do not change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from rewriter.adapters.torch.devices import wrap_both
from rewriter.adapters.torch.dispatch import wrap_kernel
from rewriter.adapters.torch.seeding import to_bytes, to_tensor
from rewriter.plugin import REMEDY, Host, Moved, above

_NEEDED = ("dropout", "train", "dropout_state")
_COMPILER = ("torch._dynamo", "torch._inductor")


def install(host: Host) -> None:
    with host.feature("saving the dropout state of cuDNN's recurrent layers") as feature:
        dropout = DropoutState(host)
        wrap_kernel(host, feature, "_cudnn_rnn", dropout.note)
        for name in ("manual_seed", "set_rng_state"):
            wrap_both(host, torch.cuda, name, dropout.reset_one)
        wrap_both(host, torch.cuda, "manual_seed_all", dropout.reset_all)
        host.add_global_state("torch.cudnn dropout", dropout.read, dropout.write)


class DropoutState:
    """Notes each device's buffer as the layers pass it to cuDNN, and reads and writes it as global state."""

    def __init__(self, host: Host) -> None:
        self._warn = functools.partial(host.warn, "nondeterministic")
        # Only the operator's private schema tells where the buffer is among its arguments.
        self._names = [argument.name for argument in torch.ops.aten._cudnn_rnn.default._schema.arguments]
        if not set(_NEEDED) <= set(self._names):
            raise Moved("`_cudnn_rnn` takes other arguments in this release", REMEDY)
        self._buffers: dict[int, torch.Tensor] = {}
        """By device, each buffer that the next layer will use again."""
        self._latest: dict[int, torch.Tensor] = {}
        """Also those that it will replace. A CUDA graph that set-up captured goes on using their memory."""

    def note(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        dropout, train, buffer = (given[name] for name in _NEEDED)
        if train and dropout > 0 and type(buffer) is torch.Tensor and not buffer.is_meta:  # Not while compiling.
            index = buffer.device.index or 0
            self._buffers[index] = self._latest[index] = buffer
        return kernel(*args, **kwargs)

    def reset_one(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if self._buffers:
            device = args[1] if len(args) > 1 else kwargs.get("device", "cuda")
            index = device if isinstance(device, int) else torch.device(device).index
            dropped = self._buffers.pop(torch.cuda.current_device() if index is None else index, None)
            if dropped is not None and above(2).f_globals.get("__name__", "").startswith(_COMPILER):
                self._warn(
                    "`torch.compile` replaces cuDNN's dropout state whenever it compiles, so a resume is not exact; "
                    "use `nn.Dropout` between single recurrent layers"
                )

    def reset_all(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._buffers.clear()

    def read(self) -> dict[int, bytes]:
        if not torch.cuda.is_initialized():  # A forked child has its parent's buffers, and may not touch them.
            return {}
        return {index: to_bytes(buffer.cpu()) for index, buffer in sorted(self._buffers.items())}

    def write(self, saved: dict[int, bytes]) -> None:
        """The generators have been written by now."""
        for index, data in saved.items():
            if index < torch.cuda.device_count() and not self._put(index, data):
                self._warn(f"cuDNN's dropout state on cuda:{index} could not be put back, so the resume is not exact")

    def _put(self, index: int, data: bytes) -> bool:
        generator = torch.cuda.default_generators[index]
        wanted, earlier = generator.get_offset(), self._latest.get(index)
        self._buffers.pop(index, None)
        generator.set_offset(0)
        drop_out_once(index)
        generator.set_offset(max(wanted - generator.get_offset(), 0))
        drop_out_once(index)
        buffer = self._buffers.get(index)
        if buffer is None or buffer.nbytes != len(data) or generator.get_offset() != wanted:
            generator.set_offset(wanted)
            self._buffers.pop(index, None)
            return False
        if earlier is not None and earlier.nbytes == len(data):
            buffer.set_(earlier.untyped_storage())
        buffer.copy_(to_tensor(data))
        return True


def drop_out_once(index: int) -> None:
    """Run two layers with dropout between them, drawing nothing for their weights."""
    options: dict[str, Any] = {"device": torch.device("cuda", index), "dtype": torch.float32}
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
        layers = torch.nn.GRU(8, 8, num_layers=2, dropout=0.5, device="meta", dtype=torch.float32)
        layers.to_empty(device=options["device"])
        for weight in layers.parameters():
            weight.zero_()
        layers(torch.zeros(1, 1, 8, **options))
