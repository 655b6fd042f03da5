# TEMPORARY
# ruff: noqa
from rewriter.cpython.frames import write_locals
from rewriter.state.builtin.code import *
from rewriter.state.builtin.code import LiveFrame as Running
