"""A made-up library that hides its state as one written in C would: a global RNG, and objects that are only handles."""

import os

_state = int.from_bytes(os.urandom(8), "little")
_decks = []


def get_state():
    return _state


def set_state(state):
    global _state
    _state = state


def roll(sides):
    """Return a random number below `sides`."""
    set_state((_state * 6364136223846793005 + 1442695040888963407) % 2**64)
    return (_state >> 32) % sides


class Deck:
    """The numbers below `size`, shuffled."""

    def __init__(self, size):
        self._handle = len(_decks)
        _decks.append(sorted(range(size), key=lambda _: roll(2**32)))

    def draw(self):
        return _decks[self._handle].pop()

    def peek(self):
        return list(_decks[self._handle])

    def stack(self, cards):
        _decks[self._handle] = list(cards)
