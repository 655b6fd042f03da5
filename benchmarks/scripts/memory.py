"""Trains for three epochs, as one loop or as two. The last step is never finished, so the run can be resumed."""

import sys

import torch

from benchmarks.gauges import footprint, workload

megabytes, nested = int(sys.argv[1]), sys.argv[2] == "nested"
model = workload.build(megabytes)
optimizer = torch.optim.Adam(model.parameters(), fused=True)

if nested:
    for epoch in range(3):  # wrapped
        for step in range(2):  # wrapped
            footprint.at_step(last=(epoch, step) == (2, 1))
            workload.train_step(model, optimizer)
else:
    for step in range(3):  # wrapped
        footprint.at_step(last=step == 2)
        workload.train_step(model, optimizer)
