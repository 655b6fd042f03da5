"""Tabular Q-learning on a short corridor: about nine steps of two microseconds to an episode."""

import collections
import random
import sys

import numpy as np

q, memory = np.zeros((20, 2)), collections.deque(maxlen=50_000)
for _ in range(int(sys.argv[1])):  # wrapped
    state, done = 10, False
    while not done:  # wrapped
        action = random.randrange(2)
        after = state + 2 * action - 1
        done, reward = after in (7, 13), float(after == 13)
        q[state, action] += 0.1 * (reward + 0.9 * q[after].max() - q[state, action])
        memory.append((state, action, reward, after))
        state = after
print("{}")
