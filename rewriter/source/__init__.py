"""Find the training loops, and insert and remove our calls. Only `insert` loads libcst."""

from rewriter.source.calls import Site, rewrite_tree
from rewriter.source.plan import plan_rewrite, survey
from rewriter.source.remove import strip

__all__ = ["Site", "plan_rewrite", "rewrite_tree", "strip", "survey"]
