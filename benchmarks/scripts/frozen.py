"""Fine-tunes one layer in a hundred, with a large array and a long list in scope."""

import sys

import numpy as np
import torch

from benchmarks.gauges import unchanged, watch, workload

megabytes, array_megabytes, rounds = map(int, sys.argv[1:])
features = np.arange(array_megabytes * 1_000_000 // 8)
index = [(f"images/{number}.jpg", number % 1000) for number in range(1_000_000)]
model = workload.build(megabytes, copies=1)
model[:-1].requires_grad_(False)
optimizer = torch.optim.Adam(model[-1].parameters())

for step in range(rounds + 2):  # wrapped
    if step:
        unchanged.compare(model, optimizer, features, index)
    if step > rounds:
        unchanged.report(model, optimizer)
    workload.train_step(model, optimizer)
    watch.mark("paused")
