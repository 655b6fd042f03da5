"""Find the training loops, and insert our calls.

`plan.py` says which places to wrap, `codemod.py` what is added there, and `insert.py` proves that nothing else
changed. Only those last two load libcst. Taking the calls out again is `rewriter/script/remove.py`.
"""

from rewriter.script.remove import strip
from rewriter.source.plan import plan_rewrite, survey
from rewriter.source.sites import Site, rewrite_tree

__all__ = ["Site", "plan_rewrite", "rewrite_tree", "strip", "survey"]
