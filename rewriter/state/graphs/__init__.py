"""Large graphs of objects, such as a dataset, which are read a thousand at a time and get no node for each.

A *graph* is a large container and the ordinary objects that it leads to: its *members*. They are numbered in the order
in which they are found, which is the same in every process, and a checkpoint names one by that *position*.

| Module | Job |
|---|---|
| `readers` | Reads all the parts of many objects of one class, with few steps in Python |
| `graph` | Holds the members, with a hash for each *row* of eight, and tells which rows have changed |
| `finding` | Finds the members when a baseline is taken |

`graph_diff` and `graph_restore`, beside this package, save and restore them.

An *outsider* has a node: it is no ordinary object, as a tensor is not, or is also held from nearer the variables.

No table of all the members' addresses is kept, since it would outweigh them. A member whose reference count shows one
holder can be reached only through that holder, so only the others are looked up. A count decides nothing else.
"""
