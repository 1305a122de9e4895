"""FSDP2: the ranks run the same passes, and meet before each collective.

So a rank may give up its try anywhere, and the others learn of it where they would have waited.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _core, _torch
from .._core import InvalidInput, Topic
from .channel import RankMismatch, Restart
from .data_parallel import DataParallel, WarmUps
from .weighing import Weighing

T = TypeVar("T")
_NOISE = 0.01


class Fsdp(DataParallel):
    """Outside an open try, as in a check, a rank makes up the other ranks' weights."""

    is_sharded = True

    def __init__(self, model: nn.Module) -> None:
        self._sharded = sharded = _torch.Sharded(model)
        mesh = sharded.mesh
        self._lone_group = dist.new_subgroups(1)[0] if mesh.ndim > 1 else None
        super().__init__(model, sharded.device, mesh.mesh.flatten().tolist(), mesh.get_all_groups())
        self._is_open = False
        self._trains = False
        self._fills_gradients = False
        self._last_call: Callable[[], object] | None = None  # of a map

    def rescan(self, trained: list[Tensor]) -> None:
        super().rescan(trained)
        for one in itertools.filterfalse(_torch.is_shard, trained):
            names = (name for name, other in self.module.named_parameters() if other is one)
            raise InvalidInput(
                f"{next(names, 'A parameter outside the model')} is trained but not sharded, so "
                "FSDP would not sum its gradient. Apply fully_shard to a model that has them all."
            )

    def _all_groups(self) -> Sequence[Any]:
        return list(dict.fromkeys([*self._groups, *self._sharded.groups()]))

    def _warm_ups(self) -> WarmUps:
        return super()._warm_ups() | self._sharded.warm_ups(self._lone_group)

    def settle(self) -> None:
        self._sharded.settle()

    @property
    def loss_factor(self) -> float:
        return self._sharded.divisor

    def leaves(self, parameters: list[Tensor]) -> list[Tensor]:
        return [one for one in self._sharded.gathered() if one.requires_grad]

    @contextmanager
    def apart(self) -> Iterator[None]:
        with self._sharded.communicating(
            self._gather, self._before_reduce, self._reduce, self._trade, self._watchdog.guard
        ):
            self._sharded.sum_replicas_in(self._lone_group)
            yield

    def guard(self, function: Callable[[Any], T], trains: bool) -> Callable[[Any], T]:
        return partial(self._call, function)

    def _call(self, function: Callable[[Any], T], piece: Any) -> T:
        self._sharded.settle()
        if not self._is_open:
            return self._alone(function, piece)
        if not self._trains:
            self._last_call = partial(function, piece)
            self._any_has_a_pass(True)
        return function(piece)

    def _any_has_a_pass(self, has_one: bool) -> bool:
        """In a map, where each rank needs as many as its own pieces and counts do."""
        return self.channel.any_of(Topic.counts, -1, [has_one])[0]

    def _run(self, attempt: Callable[[], T], trains: bool) -> T:
        self._trains = trains
        self.weighing = Weighing(self) if trains else None
        with self.apart():
            try:
                return attempt()
            except BaseException:
                self._lift_limit()
                self.abandon()
                raise

    def hold_others(self) -> None:
        self.channel.say_waiting(self._trains)

    def clip(self, clip: Callable[[], T]) -> T:
        self.channel.meet(Topic.sum, -1)  # a hook may have raised on one rank
        with self._watchdog.guard("The all-reduce of the gradients' norm or overflow"):
            return clip()

    def open(self, plan: _core.Plan, work: _core.Work, controller: _core.Controller) -> _core.Plan:
        self.channel.meet(Topic.opening, self._trains, [len(plan.pieces)])
        pieces = int(max(self.channel.heard(1))[0])
        self.passes = pieces * self._trains
        self._is_open = True
        self._sharded.sum_replicas_in(None)
        return controller.spread(plan, work, pieces)

    def abandon(self) -> None:
        self._is_open = self.is_muted = False
        self._last_call = None
        self._sharded.reset()
        self._sharded.sum_replicas_in(self._lone_group)

    def exchange(self, index: int, numbers: list[float]) -> list[list[float]]:
        self._meet(Topic.counts, index, numbers)
        return self.channel.heard()

    def conclude(self) -> None:
        while self._last_call and self._any_has_a_pass(False):
            self._sharded.settle()
            self._last_call()
        self._last_call = None
        self._lift_limit()  # nothing may fail from here on
        self._sharded.settle()
        self._meet(Topic.verdict, 0)
        self._is_open = False

    def _meet(self, topic: Topic, detail: int, numbers: Sequence[float] = ()) -> None:
        try:
            self.channel.meet(topic, detail, numbers)
        except RankMismatch as error:
            if self._fills_gradients or not (error.is_within_step and self._trains):
                raise
            # Perhaps their pieces have only used different parameters.
            self._fills_gradients = True
            self.channel.begin()
            raise Restart from None

    def _gather(self, unit: int, rows: Tensor, rank: int) -> bool:
        if self._is_open:
            self._meet(Topic.gather, hash((unit, rows.nbytes)))
            return True
        generator = torch.Generator(rows.device).manual_seed(unit)
        for row in (one for index, one in enumerate(rows) if index != rank):
            if row.is_floating_point() and row.itemsize > 1:
                # Zeros, such as an empty shard's padding, could hide what a check looks for.
                row.uniform_(-_NOISE, _NOISE, generator=generator).add_(rows[rank])
            else:
                row.copy_(rows[rank])
        return False

    def _before_reduce(self, unit: int, parameters: list[Tensor]) -> None:
        used = [one.grad is not None for one in parameters]
        if self._is_open and self._fills_gradients:
            wanted = [one and not self.is_muted for one in used]
            used = self.channel.any_of(Topic.used, unit, wanted)
            for one, is_used in zip(parameters, used, strict=True):
                if is_used != (one.grad is not None):
                    one.grad = _torch.zero_gradient(one) if is_used else None
        self._reducing = hash((unit, *used))

    def _reduce(self, rows: Tensor, total: Tensor) -> bool:
        if not self._is_open:
            torch.sum(rows, 0, out=total)
            return False
        if self.is_muted:
            rows.zero_()
        self._meet(Topic.reduce, self._reducing)
        return True
