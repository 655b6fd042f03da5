"""safetensors: files are written from Rust."""

from rewriter.plugin import Writer

WRITERS = {"safetensors": [Writer("serialize_file", 1, "filename")]}
