"""torch.distributed."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_UNUSED_TAG = 1 << 30


class replaced:
    """Attributes of the instance alone, within a `with`."""

    def __init__(self, owner: Any, **attributes: Any) -> None:
        self._table, self._attributes = vars(owner), attributes
        self._own: dict[str, Any] = {}

    def __enter__(self) -> None:
        for name in self._attributes:
            if name in self._table:
                self._own[name] = self._table[name]
        self._table.update(self._attributes)

    def __exit__(self, *_: object) -> None:
        for name in self._attributes:
            del self._table[name]
        self._table.update(self._own)


def private_group(like: Any, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Over gloo, or fake if `like` is. torch's own names for groups repeat after torchrun has
    restarted the job, when its store still has the addresses of the ranks that are gone."""
    if dist.get_backend(like) == "fake":
        return _Echo()
    store = torch._C._distributed_c10d.PrefixStore(name, default_store())
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def default_store() -> Any:
    if not dist.is_initialized():
        raise RuntimeError("The process group has been destroyed.")
    return dist.distributed_c10d._get_default_store()


def is_gloo(group: Any, device: torch.device) -> bool:
    return isinstance(group._get_backend(device), dist.ProcessGroupGloo)


def abort_groups(groups: Iterable[Any], device: torch.device) -> None:
    """Ends their collectives. One NCCL abort waits for the others' kernels, so all run at once."""
    threads = [threading.Thread(target=_abort, args=(group, device)) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _abort(group: Any, device: torch.device) -> None:
    with suppress(RuntimeError):
        if device.type not in (kind.type for kind in group._device_types):
            device = group._device_types[0]
        if is_gloo(group, device):
            close_connections(group._get_backend(device))
        else:
            group.abort()


def close_connections(gloo: Any) -> None:
    """gloo has no abort, but closes all its connections when a receive times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with suppress(RuntimeError):
            work = gloo.recv([torch.empty(0, device="cpu")], peer, _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))


def world_timeout_seconds() -> float | None:
    """None unless this process is one of several ranks."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return timeout_of(dist.group.WORLD).total_seconds()
    return None


def timeout_of(group: Any) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


class _Echo:
    """In an estimate, which runs one rank, the others say what it does."""

    def alltoall_base(self, inbox: Tensor, outbox: Tensor, *_: object) -> "_Echo":
        inbox.numpy()[:] = outbox.numpy()
        return self

    def wait(self, _: timedelta) -> None:
        pass


def collective_counts() -> dict[Any, int]:
    """How many collectives this rank has launched in each of its groups."""
    counts = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # a backend that does not count
            counts[group] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts
