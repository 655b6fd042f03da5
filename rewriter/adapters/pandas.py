"""pandas: tables are compared by their pickles, as any object in C is. Two of its Python classes need a word."""

from __future__ import annotations

import pandas as pd

from rewriter.plugin import PICKLED, Host, Unreadable


def install(host: Host) -> None:
    host.register(pd.Index, PICKLED)  # Immutable, and its attributes are caches that cannot be pickled.
    host.register(pd.io.parsers.TextFileReader, Unreadable("pandas hides how far it has read"))
