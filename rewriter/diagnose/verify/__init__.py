"""Proving that a script repeats and resumes to the same bits, or finding where it does not. See docs/verify.md."""
