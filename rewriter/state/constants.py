# TEMPORARY
# ruff: noqa
from rewriter.state.builtin.pickled import *
