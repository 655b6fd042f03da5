"""What the engine hands to the store, and what the store remembers of where it put it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Extent(NamedTuple):
    """A run of bytes in a data file."""

    file: str
    offset: int
    size: int
    digest: str


class DataFile(NamedTuple):
    """A data file's length, and the length and checksum of what precedes its tensors."""

    size: int
    header_size: int
    header_digest: str


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    extent: Extent


@dataclass
class StoredSnapshot:
    """A snapshot as a manifest describes it."""

    id: str
    meta: dict[str, Any]
    objects: Extent
    tensors: list[StoredTensor]
    files: dict[str, DataFile]

    def extents(self) -> list[Extent]:
        return [*(tensor.extent for tensor in self.tensors), self.objects]


@dataclass
class Tensor:
    """`dtype` is a safetensors code, and `data` the flat bytes.

    Loaded tensors with equal contents may share memory: copy out of them, and never adopt them as storage.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


@dataclass
class LoopSnapshot:
    """What one loop had changed at one safe point. It may be the parent in many checkpoints, and is written once."""

    id: str
    meta: dict[str, Any]
    objects: bytes
    tensors: list[Tensor]
    # Set by the store once the snapshot is durable. From then on the tensors' memory is the engine's to reuse.
    stored: StoredSnapshot | None = field(default=None, init=False, repr=False, compare=False)
