"""One rank's side of the steps that all ranks take together."""

import abc
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _core, _torch, dryrun
from .._core import InvalidInput
from .._torch.in_place import Trade
from .channel import Channel
from .weighing import Weighing

T = TypeVar("T")
_teams: Counter[tuple[int, ...]] = Counter()  # so far, by their ranks


class Team(abc.ABC):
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
        self._sum_on_device(chance := torch.tensor(secrets.randbits(32), device=device))
        _teams[members := tuple(ranks)] += 1  # for the dry-run GPU, which sums nothing
        name = f"vramgov-{hash(members)}-{_teams[members]}-{0 if dryrun.active() else int(chance)}"
        self.channel = Channel(ranks, groups[0], name)
        #: Whether losses are weighed by counts. Otherwise the ranks' gradients are averaged.
        self.weighs = True
        #: Whether gradients may stay this rank's own, until `average`.
        self.defers = False
        self.weighing: Weighing | None = None  # within a step
        #: How often every rank runs the function in this try of a step, if that must be the same.
        self.passes = 0
        #: Whether the backward pass under way is to add nothing.
        self.is_muted = False

    def start(self, device: torch.device, lift_limit: Callable[[], None]) -> None:
        self.device, self._lift_limit = device, lift_limit

    def close(self) -> None:
        self.channel.close()

    @abc.abstractmethod
    def run(self, attempt: Callable[[], T], trains: bool) -> T:
        """`attempt` makes tries, and the last one concludes. If it raises, so do other ranks'."""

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

    @abc.abstractmethod
    def rescan(self, trained: list[Tensor]) -> None:
        """These are trained from now on."""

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
            self.channel.meet(_core.Topic.sum, len(tensors), [*map(float, tensors)])
            for one, *parts in zip(tensors, *self.channel.heard(len(tensors)), strict=True):
                one.fill_(sum(parts) if one.is_floating_point() else round(sum(parts)))
            return
        flat = torch.cat([one.to(self.device, torch.float64).flatten() for one in tensors])
        self._sum_on_device(flat)
        for one, total in zip(tensors, flat.split([one.numel() for one in tensors]), strict=True):
            one.copy_((total if one.is_floating_point() else total.round()).view(one.shape))

    @property
    def _trade(self) -> Trade | None:
        return self.channel.trade if self.device.type == "cpu" and self.channel.is_linked else None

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
