# TEMPORARY
# ruff: noqa
from rewriter.state.copying import *
