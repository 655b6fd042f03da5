# TEMPORARY
# ruff: noqa
from rewriter.state.builtin.external import *

Flag, Link = Event, Connection
