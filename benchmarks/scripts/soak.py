"""A small regression with most kinds of state: two loops, generators, momentum, a best copy, a history, a log."""

import hashlib
import json
import os
import random
import sys

import numpy as np

epochs = int(sys.argv[1])
rng = np.random.default_rng()
inputs = rng.normal(size=(80, 96))
targets = np.tanh(inputs @ rng.normal(size=(96, 64)))
weights, velocity = np.zeros((96, 64)), np.zeros((96, 64))
best, best_loss, history, steps = None, float("inf"), [], 0

with open("losses.log", "w") as log:
    for epoch in range(epochs):
        order = np.random.permutation(len(inputs))
        rate = 0.01 * random.uniform(0.5, 1)
        for start in range(0, len(order), 8):
            rows = order[start : start + 8]
            x = inputs[rows] + 0.1 * rng.normal(size=(8, 96))
            error = x @ weights - targets[rows]
            grad = x.T @ error / 8
            velocity = 0.9 * velocity + grad
            weights -= rate * velocity
            history.append(float((error**2).mean()))
            steps += 1
            os.write(1, f"{steps} {hashlib.sha256(weights).hexdigest()}\n".encode())
        if history[-1] < best_loss:
            best, best_loss = weights.copy(), history[-1]
        print(epoch, history[-1], file=log)

with open("losses.log", "rb") as log:
    everything = weights.tobytes() + best.tobytes() + json.dumps([history, random.random()]).encode() + log.read()
print("end", hashlib.sha256(everything).hexdigest())
