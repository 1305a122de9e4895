"""What DDP and FSDP2 share: ranks that end each step together, or raise together."""

import abc
import secrets
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _core, _torch, dryrun
from .._core import Topic
from .._memory.oom import is_out_of_memory, release_frames
from .channel import Channel
from .data_parallel import DataParallel, LiftLimit, unchanged
from .watchdog import Watchdog

T = TypeVar("T")
_governors: Counter[tuple[int, ...]] = Counter()  # made so far, by their ranks

#: By what picks NCCL's algorithm, functions that allocate a collective's tensors and give its call.
WarmUps = dict[Hashable, Callable[[], Callable[[], object]]]


def _uses_nccl(device: torch.device, ranks: int) -> bool:
    """gloo on a GPU is treated alike, so that a dry run takes the same path."""
    return device.type == "cuda" and ranks > 1


class MultiProcess(DataParallel, abc.ABC):
    is_distributed = True

    def __init__(
        self, module: nn.Module, device: torch.device, ranks: Sequence[int], groups: Sequence[Any]
    ) -> None:
        """A sum over each of the `groups` in turn is one over all `ranks`."""
        super().__init__(module, device)
        self._ranks, self._groups = tuple(ranks), groups
        self.uses_nccl = _uses_nccl(device, len(ranks))
        self._timeout_seconds = _torch.timeout_of(groups[0]).total_seconds()
        self._watchdog = Watchdog(self._all_groups(), device)
        name = self._agree_on_name()
        self.channel = Channel(ranks, groups[0], name)
        self._watchdog.start(name, self.channel)
        self._stop_watchdog = weakref.finalize(self, self._watchdog.close)
        self._warm: set[Hashable] = set()
        self._is_warm = False

    def start(
        self,
        device: torch.device,
        trained: list[Tensor],
        lift_limit: LiftLimit,
        release_cache: Callable[[], None],
    ) -> None:
        self.device, self._lift_limit, self._release_cache = device, lift_limit, release_cache
        self.rescan(trained)
        with self._sharing_failure():
            self._warm_up()

    def close(self) -> None:
        self._stop_watchdog()
        self.channel.close()

    def rescan(self, trained: list[Tensor]) -> None:
        self._is_warm = False  # other ranks may notice the change later, as after a map

    def run(
        self, compute: Callable[[], T], trains: bool, finish: Callable[[T], T] = unchanged
    ) -> T:
        self._watchdog.check()
        self._waited_seconds = 0.0
        with self._sharing_failure():
            self._warm_up()
            with self._computing(trains):
                result = compute()
            with self._lift_limit():
                result = finish(result)
            if trains:
                self._watchdog.check()
                self.channel.exchange(Topic.commit)
        return result

    def while_waiting(self, controller: _core.Controller, wait_seconds: float) -> None:
        self.channel.extend_timeout()
        super().while_waiting(controller, wait_seconds)

    def _timeout_of_others(self) -> float | None:
        return self._timeout_seconds if self._watchdog.function_has_communicated else None

    @abc.abstractmethod
    @contextmanager
    def _computing(self, trains: bool) -> Iterator[None]:
        """Around all attempts of a run."""

    @abc.abstractmethod
    def _warm_ups(self) -> WarmUps: ...

    def _all_groups(self) -> Sequence[Any]:
        return self._groups

    def _agree_on_name(self) -> str:
        """For keys in the store, which outlives a job that torchrun restarts."""
        with self._watchdog.guard("The first all-reduce"):
            nonce = torch.tensor(secrets.randbits(32), device=self.device)
            for group in self._groups:
                dist.all_reduce(nonce, group=group)
        _governors[self._ranks] += 1  # for the dry-run GPU, which sums nothing
        number = _governors[self._ranks]
        return f"vramgov-{hash(self._ranks)}-{number}-{0 if dryrun.active() else int(nonce)}"

    @contextmanager
    def _sharing_failure(self) -> Iterator[None]:
        """The inner scope frees other ranks for the exchange, and the outer explains its result."""
        watchdog = self._watchdog
        with watchdog.watching(), self.channel.sharing_failure(), watchdog.announcing_failure():
            yield

    def _warm_up(self) -> None:
        """NCCL allocates an algorithm's buffers at its first use, and picks it by the collective's
        kind, size, type and operation. So each runs once before a step can fill the GPU."""
        if self._is_warm or not self.uses_nccl:
            return
        for key, prepare in self._warm_ups().items():
            if key not in self._warm and not self._run_once(key, prepare):
                return
            self._warm.add(key)
        self._is_warm = True

    def _run_once(self, key: Hashable, prepare: Callable[[], Callable[[], object]]) -> bool:
        """False if a rank lacks the memory, which its step will wait for or report."""
        self._release_cache()
        call = None
        try:
            call = prepare()
        except Exception as error:
            if not is_out_of_memory(error, refused=False):
                raise
            release_frames(error)
        detail = zlib.crc32(repr(key).encode())
        if self.channel.any_of(Topic.set_up, detail, [call is None])[0] or call is None:
            return False
        with self._watchdog.guard("The warm-up of the collectives"), self._lift_limit():
            call()
        self.channel.exchange(Topic.set_up, detail)
        return True
