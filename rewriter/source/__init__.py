"""Find the training loops, and insert our calls.

`plan.py` says which places to wrap, `codemod.py` what is added there, and `insert.py` proves that nothing else
changed. Only those last two load libcst. Taking the calls out again is `rewriter/script/remove.py`.
"""
