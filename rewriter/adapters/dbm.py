"""dbm: the C implementations write their files where Python does not hear of it."""

from rewriter.plugin import Writer

_OPEN = Writer("open", 0, "", ("", ".db", ".dir", ".pag"), "update", held=True, empties="n")
WRITERS = {"dbm.gnu": [_OPEN], "dbm.ndbm": [_OPEN]}
