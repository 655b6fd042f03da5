"""The script's state as a graph of objects: naming it, taking its difference, and writing that back."""
