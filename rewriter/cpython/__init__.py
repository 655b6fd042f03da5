"""The only code that reads or writes the interpreter's own memory.

Each module relies on a layout that CPython does not promise, so each has an `available()` that callers ask first. It
is false under `DETRAIN_CPYTHON=0`, on a Python that we do not know, and where the module's self-test fails.

| Module | What it reaches | Without it |
|---|---|---|
| `frames` | A frame's cells and evaluation stack | A generator is replayed, or named in a warning |
| `jumps` | The instruction at which a generator waits | The generator is run until it waits there |
| `calls` | The same two of a thread that waits in a call | The thread is named in a warning, or run to its place |
| `cycles` | The index of an `itertools.cycle`, from 3.14 | The cycle is replayed, or named in a warning |
| `set_tables` | A set's hash table | A set that the loop changes is named in a warning |
| `builtin_types` | The attributes of a class written in C | `datetime.now()` is not repeated, with a warning |
| `call_counts` | A code object's count of calls | Any function may have run, so more edits refuse a resume |
| `views` | Nothing private; one function of the C API | A slower view through `ctypes` |
"""
