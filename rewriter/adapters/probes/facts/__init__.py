"""What an installed library says of itself. Every function is optional, and its answer is JSON.

| Function | Answer |
|---|---|
| `devices()` | The devices that it can see. It may start drivers |
| `devices_in_use()` | The accelerators that this process works on. It starts nothing |
| `built_with()` | Name: a version, True, False, or None where the release cannot tell |
| `threads()`, `determinism()` | Name: value |
| `problems()` | Pairs of a problem and its remedy |
"""
