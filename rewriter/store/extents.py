"""Where bytes lie: in a data file, and in the chunks of a tensor."""

from typing import NamedTuple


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


class ChunkLayout(NamedTuple):
    """How a tensor is cut into chunks. All but the last have the same size."""

    size: int
    chunk_size: int
    digest: str
    """For a weight, the checksum of all its bytes. Otherwise that of its chunks' checksums."""
    rest: str | None
    """The checksum of the checksums of the chunks that are left to set-up, if any are."""
