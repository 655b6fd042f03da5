"""Moved to `rewriter.outputs.writers`."""

from rewriter.outputs.writers import SQLITE_COMPANIONS, database_file, install

__all__ = ["SQLITE_COMPANIONS", "database_file", "install"]
