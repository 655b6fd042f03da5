"""A transformer that trains for one interval after a checkpoint, with a timer around the self-check."""

import sys
import time

import torch
from torch import nn

from benchmarks.gauges import watch

model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 12)
optimizer = torch.optim.Adam(model.parameters())
data = torch.randn(4096, 16, 128)

watch.save_next_and_time_the_self_check()
deadline = time.monotonic() + float(sys.argv[1])
with watch.timing("interval"):
    while time.monotonic() < deadline:  # wrapped
        x = data[torch.randint(len(data), (4,))]
        loss = (model(x) - x).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
watch.report()
