"""`detrain-rewrite replay`: run past steps of a run again, and change nothing. docs/replay.md is the guide.

A replay is an ordinary resume from an earlier checkpoint, which saves nothing and is killed after its last step.

In the command's process
    `past` tells how far the run came and where a replay can start. `stretches` divides the steps among `jobs`, each of
    which is a start of the script. A job runs in a `private` view of the files, where all that it writes is thrown
    away. Where the system has no such views it runs as under `verify`, on a `copying` of the run.
In the script's process
    `task` says what to do, and the modules in `inside` do it.
"""
