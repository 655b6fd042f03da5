"""Decide whether two starts of a script belong to the same run."""
