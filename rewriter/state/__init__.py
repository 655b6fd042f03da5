"""Save the state of a graph of Python objects, and write it back in another process. It knows no loop and no run.

Set-up makes most objects again, so only a difference is saved:

1. `baseline` walks the objects that some roots lead to, and notes each one's path and parts.
2. `snapshot.capture` later has `diff` list what has changed or is new, and has `copying` copy the bytes of arrays.
   Of a large array that changes in few places, `chunking` copies only the chunks that did.
3. In the next process `restore` takes a fresh baseline, finds the same objects by their paths (`matching` helps
   where set-up's order varies), makes the new ones, and writes the changes in place.

Each object is read and written by a `handler.TypeHandler`, which `registry` chooses. Those for Python's own types are
in `builtin/`. `graphs/` compares a large dataset without a node for each object. `context` holds what lasts from one
baseline to the next.
"""
