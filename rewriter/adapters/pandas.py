"""pandas: tables are compared by their pickles, as any object in C is. Two of its Python classes need a word."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from rewriter.state.handler import Hidden
from rewriter.state.opaque import PICKLED

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    process.handlers.register(pd.Index, PICKLED)  # Immutable, and its attributes are caches that cannot be pickled.
    process.handlers.register(pd.io.parsers.TextFileReader, Hidden("pandas hides how far it has read"))
