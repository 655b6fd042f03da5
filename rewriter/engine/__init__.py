"""Saving and resuming the loops of one run.

Start with `save.py` and `resume.py`, each of which tells its story in order. The calls in the user's file arrive in
`wrappers.py`, which hands each loop to `driver.py`. That calls the two at the points of a loop's life, and `session.py`
holds the parts together. docs/glossary.md has the words.
"""
