"""What the engine hands to the store, and what the store remembers of where it put it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from rewriter.store.chunks import Chunk, ChunkedTensor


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

    def header(self, name: str) -> Extent:
        return Extent(name, 0, self.header_size, self.header_digest)


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    extent: Extent


class ChunkLayout(NamedTuple):
    """How a tensor is cut into chunks. All but the last have the same size."""

    size: int
    chunk_size: int
    digest: str
    """For a weight, the checksum of all its bytes. Otherwise that of its chunks' checksums."""
    rest: str | None
    """The checksum of the checksums of the chunks that are left to set-up, if any are."""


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
        return [tensor for tensor in self.tensors if not isinstance(tensor, Tensor)]

    def chunks(self) -> dict[str, Chunk]:
        """Return the chunks of all its tensors by their digests."""
        return {chunk.digest: chunk for tensor in self.chunked() for chunk in tensor.chunks.values()}
