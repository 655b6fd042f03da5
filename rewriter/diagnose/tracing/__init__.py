"""Watching a script as it runs: its loops, loaders, updates, calls and operations. docs/trace.md describes it."""
