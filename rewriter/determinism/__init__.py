"""Make two runs draw the same numbers: seeds, streams for the tasks of pools, and set-up's clock readings."""
