"""Moved to `rewriter.outputs.set_aside`."""

from rewriter.outputs.set_aside import SetAside as Leftover
from rewriter.outputs.set_aside import end_resume, give_back, is_away, list_in, opened, other_folders

__all__ = ["Leftover", "end_resume", "give_back", "is_away", "list_in", "opened", "other_folders"]
