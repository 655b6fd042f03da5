"""Find the training loops, and insert and remove our calls. Only `insert` loads libcst."""

from rewriter.script.remove import strip
from rewriter.source.plan import plan_rewrite, survey
from rewriter.source.sites import Site, rewrite_tree

__all__ = ["Site", "plan_rewrite", "rewrite_tree", "strip", "survey"]
