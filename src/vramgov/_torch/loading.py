"""Data loaders."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, dataloader


class _Rotated(dataloader._MultiProcessingDataLoaderIter):
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._turns = loader._vramgov_turns
        super()._reset(loader, first_iter)

    def _try_put_index(self) -> None:
        turns, self._turns = self._turns, 0
        for _ in itertools.islice(self._worker_queue_idx_cycle, turns):
            pass
        super()._try_put_index()


def iterate(loader: DataLoader[Any], skipped: int, is_new: bool) -> Iterator[Any]:
    """As `iter(loader)`, but workers take their turns as if so many batches had come before.

    With `is_new`, workers that persist from earlier epochs are not used.
    """
    if not loader.num_workers:
        return iter(loader)
    vars(loader)["_vramgov_turns"] = skipped % loader.num_workers
    if loader._iterator is not None and not is_new:
        return iter(loader)
    iterator = _Rotated(loader)
    loader._iterator = iterator if loader.persistent_workers else None
    return iterator
