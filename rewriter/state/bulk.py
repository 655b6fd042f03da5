# TEMPORARY
# ruff: noqa
from rewriter.state.fingerprints import *
