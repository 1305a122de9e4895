"""A device's ledger, limit and supply, attached beneath torch's allocator."""

import abc
import atexit
import gc
import threading
import weakref
from collections.abc import Iterable, Iterator

import torch

from . import _core


class Memory(abc.ABC):
    """This process's memory on one device. `attach` gives the only instance."""

    def __init__(self, sampler: _core.Sampler) -> None:
        self._sampler = sampler
        # Its thread must not be inside the driver while the process unloads it.
        atexit.register(sampler.stop)

    def supply(self) -> _core.Supply:
        """A fresh reading, with the low-water mark since the last call."""
        return self._sampler.supply()

    @abc.abstractmethod
    def usage(self) -> _core.Usage:
        """The ledger's present figures."""

    @abc.abstractmethod
    def restart_peak(self) -> None:
        """Start a new peak and forget any refusal. torch's own statistics stay as they are."""

    @abc.abstractmethod
    def set_limit(self, reserved_bytes: int) -> None:
        """Refuse what would go over `reserved_bytes`, until `_core.UNLIMITED` lifts the limit."""

    @abc.abstractmethod
    def release_cache(self) -> None:
        """Give back all memory that holds no tensor."""

    @abc.abstractmethod
    def open(self, keep_free_bytes: int | None) -> None:
        """Run the sampler, and on the CPU the arena, until every `open` has had its `close`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Undo one `open`. The limit stays."""

    @abc.abstractmethod
    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count the storages that the ledger has not seen, for as long as they live."""


class _CpuMemory(Memory):
    def __init__(self) -> None:
        self._native = _core.CpuMemory.attach()
        self._heap = self._native.heap
        probe = torch.UntypedStorage(64, device="cpu")
        address = probe.data_ptr()
        if not self._heap.counts(address):
            raise _core.Error("torch's tensors come from another allocator, such as mimalloc")
        super().__init__(self._native.sampler)
        self.adopt(_live_tensors())

    def usage(self) -> _core.Usage:
        return self._heap.usage()

    def restart_peak(self) -> None:
        self._heap.restart_peak()

    def set_limit(self, reserved_bytes: int) -> None:
        self._heap.set_limit(reserved_bytes)

    def release_cache(self) -> None:
        self._heap.release_cache()

    def open(self, keep_free_bytes: int | None) -> None:
        self._native.open(keep_free_bytes)

    def close(self) -> None:
        self._native.close()

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            for storage, address in _host_storages(tensor):
                size_bytes = storage.nbytes()
                if ticket := self._heap.adopt(address, size_bytes):
                    # numpy's and mapped memory is freed where the hooks cannot see it.
                    credit = weakref.finalize(
                        storage, self._heap.disown, address, size_bytes, ticket
                    )
                    credit.atexit = False


def _live_tensors() -> Iterator[torch.Tensor]:
    for candidate in gc.get_objects():
        # isinstance() would ask for __class__, which wakes lazy proxies.
        if issubclass(type(candidate), torch.Tensor):
            yield candidate
            try:
                # A gradient that Python has never looked at has no object to find.
                grad = candidate.grad if candidate.is_leaf or candidate.retains_grad else None
            except Exception:  # a subclass may refuse any attribute
                continue
            if grad is not None:
                yield grad


def _host_storages(tensor: torch.Tensor) -> list[tuple[torch.UntypedStorage, int]]:
    """The storages in RAM behind `tensor`, with their addresses."""
    try:
        storages = [part.untyped_storage() for part in _dense_parts(tensor)]
        return [(each, each.data_ptr()) for each in storages if each.device.type == "cpu"]
    except Exception:  # wrappers, lazy parameters and opaque layouts each refuse in their own way
        return []


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.layout == torch.sparse_coo:
        # The public accessors refuse a tensor that is not coalesced, as gradients are.
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor,)


_attached: dict[torch.device, Memory] = {}
_attaching = threading.Lock()


def attach(device: torch.device) -> Memory:
    """The memory of `device`. The first call attaches to torch and tests that it worked."""
    if device.type != "cpu":
        raise _core.InvalidInput(
            f"Cannot govern memory on '{device}'. Put the model on the CPU or a CUDA device."
        )
    device = torch.device("cpu")
    with _attaching:
        if device not in _attached:
            try:
                _attached[device] = _CpuMemory()
            except _core.Error as error:
                raise _core.Error(
                    f"Cannot attach to torch's CPU allocator: {error}. "
                    "Use an x86-64 build of torch from PyPI or pytorch.org."
                ) from None
        return _attached[device]
