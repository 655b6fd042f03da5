"""Dies after its first checkpoint. Run again, it times its own restore, and then other ways to load that state."""

import sys

import torch

from benchmarks.gauges import loading, watch, workload

megabytes, rounds = map(int, sys.argv[1:])
model = workload.build(megabytes)
optimizer = torch.optim.Adam(model.parameters(), fused=True)

watch.mark("entering")
for step in range(2):  # wrapped
    if step:
        loading.compare(model, optimizer, rounds)
    workload.train_step(model, optimizer)
