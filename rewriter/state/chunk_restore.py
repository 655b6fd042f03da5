"""Write stored chunks into an array in place, and make sure of the chunks that a snapshot leaves to set-up."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection
from typing import IO, Any

from rewriter import debug
from rewriter.messages import stop
from rewriter.state.baseline import Baseline, Node
from rewriter.state.chunking import AtEntry, chunk_digests, chunk_size, joint_digest
from rewriter.state.handler import Inexact, Memory, view_memory
from rewriter.store import Damaged
from rewriter.store.chunks import ChunkedTensor

_KEPT_IN_MEMORY = 16 << 20


def write_chunks(tensor: ChunkedTensor, data: memoryview, advance: Callable[[int], None]) -> None:
    """Only chunks that differ are written, so that the pages of an array of zeros stay untouched."""
    now = chunk_digests(data, tensor.layout.chunk_size)
    wrong = [index for index, chunk in tensor.chunks.items() if chunk.digest != now[index]]
    advance(len(data) - sum(tensor.chunks[index].size for index in wrong))
    try:
        for size in tensor.write(data, wrong):
            advance(size)
    except Damaged as error:  # It was sound when the run began. The next start finds out what is left.
        raise stop(f"{error}; run the same command again") from None


class Remainder:
    """The chunks of one of the baseline's arrays that a snapshot leaves out, as set-up has made them."""

    def __init__(self, baseline: Baseline, node: Node, tensor: ChunkedTensor) -> None:
        self._node, self._step = node, tensor.layout.chunk_size
        self._copy: IO[bytes] | None = None
        self._places: dict[str, int] = {}
        data = self._bytes(node.get())
        if len(data) != tensor.layout.size:
            raise Inexact(f"`{node.path()}` no longer has the size that it had")
        digests = chunk_digests(data, self._step)
        self._digests = {index: digest for index, digest in enumerate(digests) if index not in tensor.chunks}
        self.is_as_saved = joint_digest(self._digests.values()) == tensor.layout.rest
        if self._step == chunk_size(len(data)):
            # Later snapshots may leave out the same chunks. Of the others, nothing shows that set-up repeats them.
            baseline.chunks[node] = AtEntry(len(data), [self._digests.get(index, "") for index in range(len(digests))])

    def _bytes(self, obj: Any) -> memoryview:
        handler = self._node.handler
        if not isinstance(handler, Memory) or not (address := handler.address(obj)):
            raise Inexact(f"`{self._node.path()}` is no longer in ordinary memory")
        return view_memory(address, handler.size(obj))

    def keep(self) -> None:
        """Copy the chunks aside, before the script's code runs and may write to them. Equal ones are copied once."""
        if self._copy is not None:
            return
        try:
            self._write_copy(tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY))  # noqa: SIM115
        except OSError:  # The temporary folder is full.
            debug.swallowed()
            self.close()
            self._write_copy(tempfile.SpooledTemporaryFile())  # noqa: SIM115

    def _write_copy(self, file: IO[bytes]) -> None:
        self._copy, self._places, data = file, {}, self._bytes(self._node.get())
        for index, digest in self._digests.items():
            if digest not in self._places:
                self._places[digest] = file.tell()
                file.write(data[index * self._step :][: self._step])
        file.flush()

    def put_back(self) -> None:
        """Undo what has been written to the chunks since `keep`."""
        if self._copy is None:
            return
        data = self._bytes(self._node.get())
        now = chunk_digests(data, self._step)
        for index, digest in self._digests.items():
            if now[index] != digest:
                chunk = data[index * self._step :][: self._step]
                self._copy.seek(self._places[digest])
                chunk[:] = self._copy.read(len(chunk))

    def close(self) -> None:
        if self._copy is not None:
            with debug.suppress(OSError):
                self._copy.close()
            self._copy = None


def remainders(baseline: Baseline, stored: Collection[tuple[Node, object]]) -> dict[Node, Remainder]:
    """Return one for each array of which the tensor beside it holds only a part."""
    return {
        node: Remainder(baseline, node, tensor)
        for node, tensor in stored
        if isinstance(tensor, ChunkedTensor) and tensor.layout.rest is not None
    }
