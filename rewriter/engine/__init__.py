"""Saving and resuming the loops of one run.

Start with `save.py` and `resume.py`, each of which tells its story in order. `driver.py` calls them at the points of
a loop's life, and `session.py` holds the parts together.
"""
