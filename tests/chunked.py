"""A large array that changes a few chunks at a time, as snapshots for the store."""

import numpy as np

from rewriter.state.chunking import Chunker
from rewriter.store import ChunkedTensor, LoopSnapshot

CHUNK = 64 << 10


class Buffer:
    """Each row is one chunk. `saved` has the bytes of every snapshot by its id."""

    def __init__(self, rows=32):
        self.rng, self.chunker, self.saved = np.random.default_rng(0), Chunker(), {}
        self.rows = np.zeros((rows, CHUNK), np.uint8)
        self.snapshot("blank")
        for row in range(rows):
            self.change(row)
            self.snapshot("filling")

    def change(self, *rows):
        for row in rows:
            self.rows[row % len(self.rows)] = self.rng.integers(0, 256, CHUNK, np.uint8)

    def snapshot(self, name, loop="train.py:3"):
        data = memoryview(self.rows).cast("B")
        cut = self.chunker.split("rows", data, None, is_weight=False, let_go=lambda size: None)
        tensor = ChunkedTensor("rows", "U8", self.rows.shape, *cut)
        self.saved[name] = self.rows.tobytes()
        self._last = LoopSnapshot(name, {"loop": loop}, name.encode(), [tensor])  # As the chain holds it.
        return self._last

    def restore(self, checkpoint):
        """Go on as a new process would, which knows only the chunks that it has loaded."""
        self.chunker, (self._last,) = Chunker(), checkpoint.load()
        self.chunker.note_restored(self._last.tensors[0], memoryview(self.rows).cast("B"))

    def is_in(self, checkpoint, rank=0):
        return all(bytes(each.tensors[0].data) == self.saved[each.id] for each in checkpoint.load(rank))
