"""One rank's side of the steps that all ranks take together."""

import abc
import secrets
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _core, _torch, dryrun
from .._core import InvalidInput, Topic
from .._memory.oom import is_out_of_memory, release_frames
from .._torch.in_place import Trade
from .channel import Channel
from .watchdog import Watchdog
from .weighing import Weighing

T = TypeVar("T")
_teams: Counter[tuple[int, ...]] = Counter()  # so far, by their ranks
# Small sums are padded to one size, so that NCCL never picks an algorithm that is not connected.
_SUM_ELEMENTS = 4096

#: By what picks NCCL's algorithm, functions that allocate a collective's tensors and give its call.
WarmUps = dict[Hashable, Callable[[], Callable[[], object]]]


def as_is(result: T) -> T:
    return result


def _uses_nccl(device: torch.device, ranks: int) -> bool:
    """gloo on a GPU is treated alike, so that a dry run takes the same path."""
    return device.type == "cuda" and ranks > 1


class DataParallel(abc.ABC):
    is_sharded = False

    def __init__(
        self, module: nn.Module, device: torch.device, ranks: Sequence[int], groups: Sequence[Any]
    ) -> None:
        """A sum over each of the `groups` in turn is one over all `ranks`."""
        for path, one in module.named_modules():
            if isinstance(one, nn.SyncBatchNorm) or getattr(one, "sparse", False) is True:
                raise InvalidInput(
                    f"{path} is a {type(one).__name__} that ranks cannot run apart from each "
                    "other: across ranks, use plain BatchNorm and dense gradients."
                )
        self.module = module
        self.device, self._groups = device, groups
        self.uses_nccl = _uses_nccl(device, len(ranks))
        self.timeout_seconds = _torch.timeout_of(groups[0]).total_seconds()
        self._watchdog = Watchdog(self._all_groups(), device)
        with self._watchdog.guard("The first all-reduce"):
            self._sum_on_device(chance := torch.tensor(secrets.randbits(32), device=device))
        _teams[members := tuple(ranks)] += 1  # for the dry-run GPU, which sums nothing
        name = f"vramgov-{hash(members)}-{_teams[members]}-{0 if dryrun.active() else int(chance)}"
        self.channel = Channel(ranks, groups[0], name)
        self._watchdog.key = f"{name}-failure"
        self._stop_watchdog = weakref.finalize(self, self._watchdog.close)
        self._warm: set[Hashable] = set()
        self._is_warm = False
        #: For memory, while the other ranks went on.
        self.waited_seconds = 0.0
        #: Whether the other ranks take part in the call that is running.
        self.is_joint = False
        #: Whether losses are weighed by counts. Otherwise the ranks' gradients are averaged.
        self.weighs = True
        #: Whether gradients may stay this rank's own, until `average`.
        self.defers = False
        self.weighing: Weighing | None = None  # within a step
        #: How often every rank runs the function in this try of a step, if that must be the same.
        self.passes = 0
        #: Whether the backward pass under way is to add nothing.
        self.is_muted = False

    def start(
        self,
        device: torch.device,
        trained: list[Tensor],
        lift_limit: Callable[[], None],
        release_cache: Callable[[], None],
    ) -> None:
        self.device, self._lift_limit, self._release_cache = device, lift_limit, release_cache
        self.rescan(trained)
        if self.uses_nccl:
            self._watchdog.start_polling()
        with self._sharing_failure():
            self._warm_up()

    def close(self) -> None:
        self._stop_watchdog()
        self.channel.close()

    def run(self, attempt: Callable[[], T], trains: bool, finish: Callable[[T], T] = as_is) -> T:
        """`attempt` makes tries, and the last one concludes. `finish` may make more collectives.
        If either raises, so do the other ranks."""
        self._watchdog.check()
        self.is_joint, self.waited_seconds = True, 0.0
        with self._sharing_failure():
            self._warm_up()
            result = finish(self._run(attempt, trains))
            if trains:
                self._watchdog.check()
                self.channel.meet(Topic.commit)
        return result

    @abc.abstractmethod
    def _run(self, attempt: Callable[[], T], trains: bool) -> T: ...

    @contextmanager
    def _sharing_failure(self) -> Iterator[None]:
        """The inner watch frees the others for the meeting, and the outer explains its ruling."""
        with self._watchdog.watching(), self.channel.sharing_failure(), self._watchdog.watching():
            yield

    @abc.abstractmethod
    def hold_others(self) -> None:
        """Call it again and again while this rank waits for memory, in a joint call."""

    def clip(self, clip: Callable[[], T]) -> T:
        """Runs what unscales and clips the summed gradients."""
        return clip()

    def fail(self, error: Exception, trains: bool) -> None:
        """In place of `run`."""

        def attempt() -> None:
            raise error

        self.run(attempt, trains)

    @abc.abstractmethod
    def apart(self) -> AbstractContextManager[None]:
        """The model is called without any collective."""

    @abc.abstractmethod
    def guard(self, function: Callable[[Any], T], trains: bool) -> Callable[[Any], T]:
        """What the tries call in the function's place."""

    @abc.abstractmethod
    def exchange(self, index: int, numbers: list[float]) -> list[list[float]]:
        """A row of numbers from each rank."""

    def rescan(self, trained: list[Tensor]) -> None:
        """These are trained from now on. Other ranks may learn that later, as after a `map`."""
        self._is_warm = False

    @abc.abstractmethod
    def conclude(self) -> None:
        """Afterwards all ranks have their gradients, and none may repeat its try."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """The try has ended without concluding."""

    @property
    def is_asked_to_sync(self) -> bool:
        return True

    @property
    def loss_factor(self) -> float:
        return 1.0

    def open(self, plan: _core.Plan, work: _core.Work, controller: _core.Controller) -> _core.Plan:
        """Before a try that is no check. Returns the plan to follow."""
        return plan

    def leaves(self, parameters: list[Tensor]) -> list[Tensor]:
        """What the function computes with."""
        return parameters

    def expect_exchanges(self, count: int) -> None:  # noqa: B027
        """So many in this step, as far as is known."""

    def forget_exchanges(self) -> None:  # noqa: B027
        """All ranks do so at the same one, and begin again with the first."""

    def before_last_backward(self, is_safe: bool) -> None:  # noqa: B027
        """`is_safe` says that nothing changes a gradient after this pass has."""

    def settle(self) -> None:  # noqa: B027
        """Puts the model's own parameters in place, after any call of it outside a step."""

    def average(self) -> None:  # noqa: B027
        """Of the gradients that were deferred."""

    def sum(self, tensors: list[Tensor]) -> None:
        """In place. Nothing waits for a card."""
        tensors = [torch.view_as_real(one) if one.is_complex() else one for one in tensors]
        are_few = len(tensors) <= _core.MOST_NUMBERS and all(one.numel() == 1 for one in tensors)
        if self.device.type == "cpu" and are_few:
            self.channel.meet(Topic.sum, len(tensors), [*map(float, tensors)])
            for one, *parts in zip(tensors, *self.channel.heard(len(tensors)), strict=True):
                one.fill_(sum(parts) if one.is_floating_point() else round(sum(parts)))
            return
        with self._watchdog.guard("The all-reduce of the loss"):
            parts = [one.to(self.device, torch.float64).flatten() for one in tensors]
            parts.append(parts[0].new_empty(-sum(map(len, parts)) % _SUM_ELEMENTS))
            flat = torch.cat(parts)
            for chunk in flat.split(_SUM_ELEMENTS):
                self._sum_on_device(chunk)
        for one, total in zip(tensors, flat.split([*map(len, parts)]), strict=False):
            one.copy_((total if one.is_floating_point() else total.round()).view(one.shape))

    @property
    def _trade(self) -> Trade | None:
        return self.channel.trade if self.device.type == "cpu" and self.channel.is_linked else None

    def _all_groups(self) -> Sequence[Any]:
        return self._groups

    def _warm_ups(self) -> WarmUps:
        def prepare() -> Callable[[], None]:
            zeros = torch.zeros(_SUM_ELEMENTS, dtype=torch.float64, device=self.device)
            return partial(self._sum_on_device, zeros)

        return {"loss": prepare}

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
        with self._watchdog.guard("The warm-up of the collectives"):
            call()
        self.channel.meet(Topic.set_up, detail)
        return True

    def _sum_on_device(self, tensor: Tensor) -> None:
        for group in self._groups:
            dist.all_reduce(tensor, group=group)

    def _alone(self, function: Callable[[Any], T], piece: Any) -> T:
        groups = *self._groups, dist.group.WORLD
        before = list(map(_torch.count_of_collectives, groups))
        output = function(piece)
        if list(map(_torch.count_of_collectives, groups)) != before:
            raise InvalidInput(
                "The function makes a collective call, but each rank runs it as often as its own "
                "memory requires. Return the value, and gather it after the step. For a second "
                "sharded model, such as a teacher, give the governor both in an nn.ModuleList."
            )
        return output
