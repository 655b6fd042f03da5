# TEMPORARY
# ruff: noqa
from rewriter.state.builtin.instances import *
