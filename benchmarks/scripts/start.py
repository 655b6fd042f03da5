"""Ten steps in a large project, all of which is imported. It notes its CPU time at the first."""

import sys
import time

import numpy as np
import parts

began = time.time()
if sys.argv[1] == "PyTorch":
    import torch

    optimizer = torch.optim.Adam(torch.nn.Linear(8, 8).parameters())
stage = parts.part0.build_0({})
weights, first = np.zeros(8), None
for _ in range(10):  # wrapped
    first = first or time.process_time()
    weights -= 0.1 * (weights - 1)
print(f"took {time.time() - began:.1f} s")
print(f'{{"first": {first}}}')
