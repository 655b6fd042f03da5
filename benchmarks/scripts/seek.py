"""One epoch of 1,000 augmented batches, which ends a few batches after the checkpoint at 900."""

import sys

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from benchmarks.gauges import seeking, watch


def logged(batches):
    for number, batch in enumerate(batches):
        if number % 100 == 0:
            print(f"batch {number}", file=sys.stderr)
        yield batch


wrapping, workers = sys.argv[1], int(sys.argv[2])
wrap = {
    "bare": lambda batches: batches,
    "enumerate": enumerate,
    "tqdm": tqdm,
    "generator": logged,
}[wrapping]
loader = DataLoader(seeking.Augmented(), batch_size=seeking.BATCH, shuffle=True, num_workers=workers)
mean = torch.zeros(3, 32, 32)
done = 0

watch.mark("entering")
for item in wrap(loader):  # wrapped
    batch = item[1] if wrapping == "enumerate" else item
    seeking.at_batch(done, batch, workers)
    mean.lerp_(batch.mean(0), 0.01)
    done += 1  # noqa: SIM113
