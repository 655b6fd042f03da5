"""A tensor is a layout over a storage. Only the storage has bytes, so views and tied weights go on sharing them."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
import xxhash

from rewriter.adapters.torch import device_copies, device_fingerprints, device_memory, graphs, pieces
from rewriter.plugin import (
    IGNORED,
    PICKLED,
    Disposable,
    Host,
    Memory,
    Parts,
    Recipe,
    Shard,
    TypeHandler,
    Weight,
    debug,
    refill,
    require,
    view_memory,
)

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
# `register_hook` and `register_post_accumulate_grad_hook` keep their tables here, outside a tensor's `__dict__`.
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_UNGUARDED = contextlib.nullcontext()


def install(host: Host) -> None:
    with host.feature("saving the hooks of tensors"):
        require(torch.Tensor, *_HOOKS)
    with host.feature("waiting for accelerators"):
        device_memory.install(host)
    host.register_plain(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
    dense, wrapper = Dense(host, graphs.Graphs(host)), WrapperHandler()

    def choose(tensor: Any) -> TypeHandler:
        if type(tensor) not in _ORDINARY and hasattr(tensor, "__tensor_flatten__"):
            return wrapper
        with _raw(tensor):
            if tensor.is_meta or (host.is_worker and not tensor.is_cpu):
                return IGNORED  # A forked worker may not touch a device.
            is_dense = tensor.layout is torch.strided and not (
                tensor.is_quantized or tensor.is_nested or tensor.is_conj()
            )
        return dense if is_dense else PICKLED

    host.register(torch.Tensor, choose)
    host.register(torch.UntypedStorage, lambda storage: HOST if storage.device.type == "cpu" else DEVICE)


def _raw(tensor: Any) -> Any:
    """Go past a subclass's `__torch_function__`; a lazy module's parameter refuses nearly every call."""
    return _UNGUARDED if type(tensor) in _ORDINARY else torch._C.DisableTorchFunctionSubclass()


class Dense(TypeHandler):
    """An ordinary tensor: a storage, a layout, its gradient, its hooks and its attributes."""

    weak = True

    def __init__(self, host: Host, watch: graphs.Graphs) -> None:
        self._host, self._graphs = host, watch

    def read(self, obj: Any) -> Parts:
        with _raw(obj):
            layout = (obj.storage_offset(), *obj.size(), *obj.stride())
            parts = {"@": device_memory.storage_of(obj), "@layout": layout, "@dtype": obj.dtype, "@class": type(obj)}
            if obj.grad_fn is None:
                parts["requires_grad"], parts["grad"] = obj.requires_grad, obj.grad
                for name in _HOOKS:
                    if (hooks := getattr(obj, name, None)) is not None:
                        parts[name] = hooks
        parts.update(obj.__dict__)
        return parts

    def fixed(self, obj: Any) -> object:
        with _raw(obj):
            return obj.grad_fn is None

    def order(self, parts: Parts) -> int:
        # A gradient must have its shape before it is attached, and a tensor its contents before anything hashes it.
        return -2 if parts.get("grad") is None else -1

    def write(self, obj: Any, parts: Parts) -> None:
        own = dict(parts)
        storage, layout, dtype, cls = (own.pop(key) for key in ("@", "@layout", "@dtype", "@class"))
        grad, wants_grad = own.pop("grad", None), own.pop("requires_grad", None)
        tables = {name: own.pop(name) for name in _HOOKS if name in own}
        now = self.read(obj)
        with _raw(obj), torch.inference_mode(obj.is_inference()):
            if wants_grad is False and obj.requires_grad:
                obj.requires_grad = False
            if now["@"] is not storage or now["@layout"] != layout or now["@dtype"] != dtype:
                obj.data = _over(storage, dtype, layout)
            if wants_grad is not None:
                obj.requires_grad = wants_grad
                obj.grad = grad
            for name, hooks in tables.items():
                if now.get(name) is not hooks:
                    setattr(obj, name, hooks)
        if cls is not type(obj):
            obj.__class__ = cls
        refill(obj.__dict__, own)

    def recipe(self, obj: Any) -> Recipe:
        parts = self.read(obj)
        in_graph = "grad" not in parts
        if in_graph:
            self._graphs.follow(obj)
        return tensor, (type(obj), parts["@"], obj.dtype, parts["@layout"], in_graph)

    def layout(self, obj: Any) -> Weight | None:
        with _raw(obj), debug.suppress(Disposable):
            offset = obj.storage_offset() * obj.element_size()
            code = pieces.CODES.get(obj.dtype)
            return (device_memory.storage_of(obj), code, tuple(obj.size()), offset, obj.stride()) if code else None
        return None

    def share(self, obj: Any) -> dict[str, Any] | None:
        """A weight that is no shard must be the same on all ranks. Its gradient need not be, under `no_sync`."""
        if type(obj) is not torch.nn.Parameter or self._host.ranks == 1 or self.ranked_parts(obj):
            return None
        weight = self.layout(obj)
        is_dense = type(obj.grad) is torch.Tensor and obj.grad.layout is torch.strided
        gradient = self.layout(obj.grad) if is_dense else None
        return weight and {"": Shard(weight), **({"grad": Shard(gradient, is_summand=True)} if gradient else {})}

    def ranked_parts(self, obj: Any) -> Collection[Any]:
        """The first FSDP marks the weights that it makes views of a rank's shard."""
        return ("@", "@layout", "grad") if "_fsdp_flattened" in obj.__dict__ else ()

    def reshard(self, obj: Any, notes: list[dict[str, Any]]) -> None:
        pieces.average(obj.grad, pieces.of(notes, "grad"))

    def visible_span(self, parts: Parts) -> tuple[int, int] | None:
        if "@layout" not in parts:
            return None
        (offset, *axes), width, count = parts["@layout"], parts["@dtype"].itemsize, 1
        for stride, length in sorted(zip(axes[len(axes) // 2 :], axes, strict=False)):
            if length != 1 and (stride or not length):
                count = count * length if stride == count else 0
        return offset * width, count * width

    def visible_digest(self, parts: Parts) -> str:
        memory, width = parts["@"], parts["@dtype"].itemsize
        if memory is None:  # No tensor is left to show it.
            return ""
        offset, *axes = parts["@layout"]
        strides = [stride * width for stride in axes[len(axes) // 2 :]]
        shape = [length if stride else min(length, 1) for length, stride in zip(axes, strides, strict=False)]
        if math.prod(shape) * width > memory.nbytes():  # Windows that overlap would make a far larger copy.
            shape, strides = [1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) // width], [width]
        elements = _over(memory, torch.uint8, (offset * width, *shape, width, *strides, 1))
        if not elements.is_cpu and elements.is_contiguous():
            return DEVICE.digest_part(memory, offset * width, elements.numel())
        elements = elements.cpu().contiguous()
        return xxhash.xxh3_128_hexdigest(view_memory(elements.data_ptr(), elements.numel()))


def _over(storage: Any, dtype: torch.dtype, layout: tuple[int, ...]) -> torch.Tensor:
    offset, rank = layout[0], len(layout) // 2
    return torch.empty(0, dtype=dtype, device=storage.device).set_(
        storage, offset, layout[1 : 1 + rank], layout[1 + rank :]
    )


def tensor(cls: Any, storage: Any, dtype: torch.dtype, layout: tuple[int, ...], in_graph: bool) -> torch.Tensor:
    made = _over(storage, dtype, layout)
    if in_graph:
        return graphs.severed(made) if cls is torch.Tensor else graphs.severed(made).as_subclass(cls)
    return made if cls is torch.Tensor else made.as_subclass(cls)


class WrapperHandler(TypeHandler):
    """A subclass that only wraps other tensors, as a sharded or a quantized one does."""

    def read(self, obj: Any) -> Parts:
        inner = {name: getattr(obj, name) for name in obj.__tensor_flatten__()[0]}
        return {**inner, "grad": obj.grad, "requires_grad": obj.requires_grad} if obj.is_leaf else inner

    def order(self, parts: Parts) -> int:
        return 0 if parts.get("grad") is None else 1

    def write(self, obj: Any, parts: Parts) -> None:
        now = self.read(obj)
        for name, part in parts.items():
            if now.get(name) is not part:
                setattr(obj, name, part)

    def recipe(self, obj: Any) -> Recipe:
        names, context = obj.__tensor_flatten__()
        return wrapped, (
            type(obj),
            context,
            obj.shape,
            obj.stride(),
            tuple(names),
            *(getattr(obj, name) for name in names),
        )


def wrapped(cls: Any, context: Any, shape: Any, strides: Any, names: tuple[str, ...], *inner: Any) -> Any:
    return cls.__tensor_unflatten__(dict(zip(names, inner, strict=True)), context, shape, strides)


class HostStorage(Memory):
    def size(self, obj: Any) -> int:
        return obj.nbytes()

    def address(self, obj: Any) -> int | None:
        return obj.data_ptr()

    def fixed(self, obj: Any) -> object:
        return obj.nbytes()

    def recipe(self, obj: Any) -> Recipe:
        return storage, (obj.nbytes(), obj.device)

    def borrowed(self, obj: Any) -> bool:
        return not obj.resizable()

    def borrow(self, lender: memoryview, *args: Any) -> Any:
        return torch.frombuffer(lender, dtype=torch.uint8).untyped_storage()


def storage(size: int, device: torch.device) -> Any:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


class DeviceStorage(HostStorage):
    """Its bytes leave the device once to be hashed, and after that only if they have changed."""

    def __init__(self) -> None:
        self._copies = device_copies.Copies()
        self._known: weakref.WeakKeyDictionary[Any, dict[tuple[int, int], tuple[object, str]]]
        self._known = weakref.WeakKeyDictionary()
        """For each storage, by a part's start and size: its last fingerprint, and the digest that went with it."""

    def address(self, obj: Any) -> int | None:
        return None

    def borrowed(self, obj: Any) -> bool:
        return False

    def allocator(self, obj: Any) -> Callable[[int], memoryview] | None:
        return self._copies.allocator(obj.device) if device_copies.has_streams(obj.device) else None

    def digest(self, obj: Any) -> str:
        return self.digest_part(obj, 0, obj.nbytes())

    def digest_part(self, obj: Any, start: int, size: int) -> str:
        data, known = _over(obj, torch.uint8, (start, size, 1)), self._known.setdefault(obj, {})
        fingerprint = device_fingerprints.take(data)
        before, digest = known.get((start, size), (None, ""))
        if fingerprint is None or fingerprint != before:
            hasher = xxhash.xxh3_128()
            self._copies.send(data, lambda _, piece: hasher.update(piece))
            self.settle()
            digest = hasher.hexdigest()
            known[start, size] = fingerprint, digest
        return digest

    def has_digest(self, obj: Any, digest: str | None) -> bool | None:
        before, known = self._known.get(obj, {}).get((0, obj.nbytes()), (None, ""))
        if before is None or known != digest:
            return None
        fingerprint = device_fingerprints.take(_over(obj, torch.uint8, (0, obj.nbytes(), 1)))
        return None if fingerprint is None else fingerprint == before

    def fetch(self, obj: Any, into: memoryview) -> None:
        if into:
            self._copies.fetch(_over(obj, torch.uint8, (0, len(into), 1)), into)

    def peek(self, obj: Any, spans: list[tuple[int, int]]) -> bytes | None:
        """Gather the pieces on the device, so that only they are copied."""
        whole = _over(obj, torch.uint8, (0, obj.nbytes(), 1))
        joined = torch.cat([whole[start:end] for start, end in spans]).cpu()
        return bytes(view_memory(joined.data_ptr(), joined.numel()))

    def settle(self) -> None:
        self._copies.settle()

    def put(self, obj: Any, data: memoryview) -> None:
        source = torch.frombuffer(bytearray(data) if data.readonly else data, dtype=torch.uint8)
        _over(obj, torch.uint8, (0, len(data), 1)).copy_(source)


HOST, DEVICE = HostStorage(), DeviceStorage()
