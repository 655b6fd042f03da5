"""A plain script with no checkpoints. It is the baseline as it stands, and ours once it is instrumented."""

import sys

import torch
from torch.utils.data import DataLoader

from benchmarks.gauges import killing

data, model = killing.job(int(sys.argv[1]))
loader = DataLoader(data, killing.BATCH, shuffle=True)
optimizer = torch.optim.Adam(model.parameters())
step = 0
for _ in range(killing.EPOCHS):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        step += 1
        killing.stepped(step)
killing.finished(model)
