# TEMPORARY
# ruff: noqa
from rewriter.state.builtin.iterators import *
