"""Fit y = 3x by gradient descent, on noisy samples that dicebox deals."""

import dicebox

weight = 0.0
for epoch in range(3):
    deck = dicebox.Deck(8)
    for step in range(8):
        x = deck.draw() / 8
        y = 3 * x + dicebox.roll(100) / 1000
        loss = (weight * x - y) ** 2
        weight -= 0.5 * (weight * x - y) * x
        print(f"epoch {epoch} step {step} loss {loss!r}")
print(f"weight {weight!r}")
