"""State that no snapshot sees, for tests that count calls or inject failures."""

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
