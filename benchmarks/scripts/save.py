"""Saves after every step; each next step first times the peers on the same state."""

import sys

import torch

from benchmarks.gauges import saving, watch, workload

megabytes, rounds = map(int, sys.argv[1:])
model = workload.build(megabytes)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
watch.note_commits()

for step in range(rounds + 2):  # wrapped
    if step:
        saving.compare(model, optimizer, step)
    if step > rounds:
        watch.report_and_die()
    workload.train_step(model, optimizer)
    watch.mark("paused")
