"""A replay buffer of random numbers, in which each step replaces one row somewhere. It may die before a given step."""

import sys

import numpy as np

from benchmarks.gauges import usage

buffer = np.random.default_rng(0).random((int(sys.argv[1]) * 10**6 // 1024, 256), np.float32)

for step in range(41):  # wrapped
    usage.at_step(step)
    buffer[np.random.randint(len(buffer))] = np.random.randn(256)
usage.report()
