"""Running a script with the rewrite done in memory.

The command line puts a `LaunchConfig` and the folder `boot` into the environment. Every Python process below it then
imports our `sitecustomize`, which calls `startup.install`. That installs the `Loader` if the process runs the script.
"""
