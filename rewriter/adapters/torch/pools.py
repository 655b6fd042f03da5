"""A task in a thread pool gets PyTorch RNGs of its own.

The default generator belongs to the process, but a function mode belongs to one thread. Inside a task ours adds
`generator=` to each call that draws.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rewriter.plugin import Host, TaskRng, debug

_DRAWING = (
    "rand randn randint randperm normal bernoulli multinomial poisson binomial _standard_gamma _sample_dirichlet "
    "rand_like randn_like randint_like uniform_ normal_ bernoulli_ random_ exponential_ geometric_ log_normal_ cauchy_ "
    "kaiming_uniform_"
)
_DRAWING_UNASKED = (
    "dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout gumbel_softmax rrelu rrelu_ "
    "fractional_max_pool2d fractional_max_pool3d"
)
_TAKE_A_GENERATOR, _USE_THE_DEFAULT = frozenset(_DRAWING.split()), frozenset(_DRAWING_UNASKED.split())


def install(host: Host) -> None:
    host.add_task_rng(Torch(host))


class Generators:
    """One task's, by device. Its methods answer for the functions of the same names."""

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**64
        self._by_device: dict[torch.device, torch.Generator] = {}

    def on(self, device: torch.device) -> torch.Generator:
        if device not in self._by_device:
            self._by_device[device] = torch.Generator(device).manual_seed(self._seed)
        return self._by_device[device]

    def manual_seed(self, seed: int) -> torch.Generator:
        self._seed, self._by_device = int(seed), {}
        return self.on(torch.device("cpu"))

    def initial_seed(self) -> int:
        return self._seed

    def get_rng_state(self) -> torch.Tensor:
        return self.on(torch.device("cpu")).get_state()

    def set_rng_state(self, new_state: torch.Tensor) -> None:
        self.on(torch.device("cpu")).set_state(new_state)


class Torch(TaskRng):
    name = "torch"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.Lock()

    def fingerprint(self) -> object:
        return None if (seed := torch.default_generator.initial_seed()) == self._host.seed else seed

    def reseed(self, seed: int) -> None:
        # `torch.manual_seed` formats a traceback for each device that has not started, too slow for every task.
        (torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed)(seed)

    def make(self, seed: int) -> Any:
        return Generators(seed)

    def routes(self) -> Iterator[tuple[ModuleType, str, str | None]]:
        for name in ("manual_seed", "initial_seed", "get_rng_state", "set_rng_state"):
            yield from ((torch, name, name), (torch.random, name, name))

    def surround(self, rng: Callable[[], Any]) -> contextlib.AbstractContextManager[object]:
        return _OwnGenerators(rng, self._lock)


class _OwnGenerators(TorchFunctionMode):
    def __init__(self, generators: Callable[[], Generators], lock: threading.Lock) -> None:
        super().__init__()
        self._generators, self._lock = generators, lock

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        draws = name in _TAKE_A_GENERATOR or (name in _USE_THE_DEFAULT and kwargs.get("training", True))
        if not draws or any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        device = _device_of(args, kwargs)
        if device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        own = self._generators().on(device)
        if name in _TAKE_A_GENERATOR:
            with debug.suppress(TypeError):  # Older releases have no such argument for `rand_like`.
                return func(*args, **{**kwargs, "generator": own})
        if func is torch.nn.functional.dropout:
            return _dropout(own, *args, **kwargs)
        # Lend our state to the default generator. That is exact unless the main thread draws at the same moment.
        default = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        with self._lock:
            before = default.get_state()
            default.set_state(own.get_state())
            try:
                return func(*args, **kwargs)
            finally:
                own.set_state(default.get_state())
                default.set_state(before)


def _dropout(own: torch.Generator, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or not 0 < p < 1 or not input.numel():
        return torch.nn.functional.dropout(input, p, training, inplace)
    mask = torch.empty_like(input).bernoulli_(1 - p, generator=own).div_(1 - p)
    return input.mul_(mask) if inplace else input * mask


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    tensors = (value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    named = kwargs.get("device")
    device = torch.device(named) if named is not None else next(tensors, None) or torch.get_default_device()
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
