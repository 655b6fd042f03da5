"""Arrow: Parquet files are written from C++."""

from rewriter.plugin import Writer

WRITERS = {"pyarrow.parquet": [Writer("ParquetWriter.__init__", 1, "where", held=True)]}
