"""A dataset of small instances, which the loop reads, and with `change` also shuffles and edits."""

import json
import random
import resource
import sys

import numpy as np


class Example:
    def __init__(self, n):
        self.ids, self.label = [n % 97, n % 89], n % 2


data, w = [Example(n) for n in range(int(sys.argv[1]))], np.zeros(2)
for step in range(20):  # wrapped
    sample = random.choice(data)
    w -= 0.01 * np.array(sample.ids)
    if "change" in sys.argv:
        sample.label = step
        if not step:
            random.shuffle(data)
print(json.dumps({"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))
