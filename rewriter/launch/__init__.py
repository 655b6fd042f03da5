"""Running a script with the rewrite done in memory.

The command line puts an `Order` and the folder `boot` into the environment. Every Python process below then imports
our `sitecustomize`, which reads the order and, if the process runs a script that it covers, installs the loader.
"""
