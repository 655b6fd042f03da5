"""What the engine hands to the store, and what the store remembers of where it put it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from rewriter.store.chunks import Chunk, ChunkedTensor
from rewriter.store.extents import ChunkLayout, DataFile, Extent


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    extent: Extent


class StoredChunks(NamedTuple):
    """A tensor in chunks, with the place of each by its index."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: ChunkLayout
    extents: dict[int, Extent]


@dataclass
class StoredSnapshot:
    """A snapshot as a manifest describes it."""

    id: str
    meta: dict[str, Any]
    objects: Extent
    tensors: list[StoredTensor]
    files: dict[str, DataFile]
    chunked: list[StoredChunks] = field(default_factory=list)

    def whole_extents(self) -> list[Extent]:
        return [*(tensor.extent for tensor in self.tensors), self.objects]

    def chunk_extents(self) -> set[Extent]:
        return {extent for tensor in self.chunked for extent in tensor.extents.values()}

    def extents(self) -> list[Extent]:
        return [*self.whole_extents(), *self.chunk_extents()]

    @cached_property
    def chunk_files(self) -> set[str]:
        """A data file holds either chunks or whole tensors."""
        return {extent.file for tensor in self.chunked for extent in tensor.extents.values()}

    def digests(self) -> dict[str, str]:
        """Return the digest of each tensor by its name."""
        whole = {tensor.name: tensor.extent.digest for tensor in self.tensors}
        return whole | {tensor.name: tensor.layout.digest for tensor in self.chunked}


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
    tensors: list[Tensor | ChunkedTensor]
    # Set by the store once the snapshot is durable. From then on the tensors' memory is the engine's to reuse.
    stored: StoredSnapshot | None = field(default=None, init=False, repr=False, compare=False)

    def chunked(self) -> list[ChunkedTensor]:
        return [tensor for tensor in self.tensors if isinstance(tensor, ChunkedTensor)]

    def chunks(self) -> dict[str, Chunk]:
        """Return the chunks of all its tensors by their digests."""
        return {chunk.digest: chunk for tensor in self.chunked() for chunk in tensor.chunks.values()}
