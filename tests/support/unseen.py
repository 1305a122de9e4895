"""State that no snapshot sees, for tests that count calls or inject failures."""

import ctypes
import math

import numpy as np

# Snapshots leave vramgov's own objects alone.
__name__ = "vramgov.unseen"


class Unseen:
    """A list."""

    def __init__(self, *items):
        self._items = list(items)

    def append(self, item):
        self._items.append(item)

    def pop(self):
        return self._items.pop()

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return self._items[index]


def floats_at(address, shape):
    """An array on memory, as a kernel has."""
    values = (ctypes.c_float * math.prod(shape)).from_address(address)
    return np.ctypeslib.as_array(values).reshape(shape)
