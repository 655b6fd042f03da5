"""The type handlers for Python's own objects and the standard library's. Adapters hold those for other libraries."""
