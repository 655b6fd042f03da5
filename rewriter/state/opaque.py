# TEMPORARY
# ruff: noqa
from rewriter.state.builtin.external import *
from rewriter.state.builtin.pickled import *

Remade = Recreated
