"""Decide whether two starts of a script belong to the same run.

`run.Identity` compares a start with a run's record. It asks `inputs` about the files that set-up read, `environment`
about the variables, and `edits` about the code.
"""
