"""Give a resumed set-up the clock readings and random names that the first one got. docs/seeding.md has the rules.

A reading is a value that differs between two starts: the time, a UUID, random bytes, the process id or the host name.
`sources` intercepts the calls, `uses` and `places` tell a name or a seed from a timer, and `replay` repeats them.
"""

from rewriter.determinism.readings.replay import install

__all__ = ["install"]
