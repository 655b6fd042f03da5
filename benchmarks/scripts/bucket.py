"""Saves after every step; each next step first lets the upload end, and times the library on the same file."""

import sys

import numpy as np

from benchmarks.gauges import bucket, watch

megabytes, rounds = map(int, sys.argv[1:])
weights = [np.random.random(megabytes * 1250) for _ in range(100)]
bucket.time_uploads()

for step in range(rounds + 2):  # wrapped
    if step:
        bucket.compare()
    if step > rounds:
        watch.report_and_die()
    for weight in weights:
        weight += 1
    bucket.before_pause()
