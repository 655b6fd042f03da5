"""An ordinary small training script, seeded by hand."""

import random
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

epochs, batches = map(int, sys.argv[1:])
random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
data = TensorDataset(torch.randn(batches * 64, 128), torch.randint(10, (batches * 64,)))
loader = DataLoader(data, batch_size=64, shuffle=True)
model = nn.Sequential(
    nn.Linear(128, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
)
optimizer = torch.optim.Adam(model.parameters())
history = []

started = time.process_time()
for _ in range(epochs):
    total = 0.0
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item()
    history.append(total / batches)
print(f'{{"training": {time.process_time() - started}, "loss": {history[-1]}}}')
