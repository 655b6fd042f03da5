"""Tell three noisy spirals apart. An ordinary script: it has no seed, and saves nothing."""

import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

labels = torch.arange(6000) % 3
radius = torch.rand(6000)
angle = 5 * radius + 2.094 * labels + 0.2 * torch.randn(6000)
points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
loader = DataLoader(TensorDataset(points, labels), batch_size=16, shuffle=True)

model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)

for epoch in range(6):
    right = 0
    for x, y in loader:
        scores = model(x + 0.01 * torch.randn_like(x))
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, y).backward()
        optimizer.step()
        right += (scores.argmax(1) == y).sum().item()
    schedule.step()
    print(f"epoch {epoch}: {right / len(labels):.2%} right", flush=True)

weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
print("weights", hashlib.sha256(weights).hexdigest()[:16])
