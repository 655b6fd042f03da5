"""The code's part in a run's identity: can an edit have changed the steps that a checkpoint holds?

The record holds no source. It holds how far the run had got through its code, and a digest of the code up to there
with the prints taken out. An edited project is resumed if the same progress gives the same digests.
"""

from rewriter.identity.edits.code import Code

__all__ = ["Code"]
