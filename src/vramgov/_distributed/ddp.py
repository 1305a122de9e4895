"""DistributedDataParallel: each rank makes its gradients as it can, and they are summed once."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _core, _torch
from .._core import DoesNotFit, Error, InvalidInput, Standing, Topic
from .._memory.oom import is_collective_failure
from .channel import Restart
from .data_parallel import DataParallel, WarmUps, as_is
from .reducer import Reducer
from .weighing import Weighing

T = TypeVar("T")
_MOST_ROUNDS = 8
_open: "weakref.WeakSet[Ddp]" = weakref.WeakSet()  # one's loss may call another's model


class Again(Exception):
    """A rank has had to take back what it had sent."""


class Ddp(DataParallel):
    """In each round every rank makes the same collectives, whatever befalls it: any exchanges, the
    buckets, and one verdict. While one waits for memory, all are held at an opening instead."""

    def __init__(self, model: DistributedDataParallel) -> None:
        group = model.process_group
        super().__init__(model.module, model.device, dist.get_process_group_ranks(group), [group])
        self._model = model
        self._is_open = False
        self._answers: list[tuple[list[float], list[list[float]]]] = []
        self._exchanges = 0
        self._is_held = False

    def start(
        self,
        device: torch.device,
        trained: list[Tensor],
        lift_limit: Callable[[], None],
        release_cache: Callable[[], None],
    ) -> None:
        super().start(device, trained, lift_limit, release_cache)
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        self._reducer.close()
        super().close()

    def rescan(self, trained: list[Tensor]) -> None:
        super().rescan(trained)
        names = _torch.ignored_by_ddp(self._model)
        ignored = {one for name, one in self.module.named_parameters() if name in names}
        summed = [one for one in trained if one not in ignored]
        self._reducer = Reducer(summed, self.device, self._groups[0], self._trade, self._watchdog)

    def _warm_ups(self) -> WarmUps:
        def prepare(flat: Tensor) -> Callable[[], object]:
            return partial(dist.all_reduce, flat, group=self._groups[0])

        buckets = {k: partial(prepare, v) for k, v in self._reducer.distinct_buckets().items()}
        broadcast = partial(_torch.broadcast_buffers, self._model)
        return super()._warm_ups() | buckets | {"buffers": lambda: broadcast}

    @property
    def is_asked_to_sync(self) -> bool:
        return bool(self._model.require_backward_grad_sync)

    def apart(self) -> AbstractContextManager[None]:
        return _torch.bypassed([one._model for one in _open], _call_ungoverned)

    def guard(self, function: Callable[[Any], T], trains: bool) -> Callable[[Any], T]:
        return partial(self._alone, function) if trains else function

    def run(self, attempt: Callable[[], T], trains: bool, finish: Callable[[T], T] = as_is) -> T:
        if trains and not self.defers:
            return super().run(attempt, trains, finish)
        self.is_joint, self.weighing = False, None
        if trains:
            self._watchdog.check()
        else:
            self.waited_seconds = 0.0
        try:
            with self.apart():
                return finish(attempt())
        except DoesNotFit as error:
            if trains and _core.endangers_collective(self.waited_seconds, self.timeout_seconds):
                # The others may be anywhere in their framework, so no meeting would reach them.
                self._watchdog.report(DoesNotFit(f"On rank {dist.get_rank()}: {error}"))
                self.channel.close()
            raise

    def _run(self, attempt: Callable[[], T], trains: bool) -> T:
        with self.apart():
            result = self._rounds(attempt)
        with self._watchdog.guard("The broadcast of the buffers"):
            _torch.broadcast_buffers(self._model)  # as DDP would before the next forward pass
        return result

    def average(self) -> None:
        self.defers = False
        self.run(self.conclude, trains=True)

    def _rounds(self, attempt: Callable[[], T]) -> T:
        for round_ in range(_MOST_ROUNDS):
            self.weighing = Weighing(self) if self.weighs else None
            self._begin_round(is_first=round_ == 0, is_held=False)
            try:
                return attempt()
            except Again:
                continue
            except BaseException as error:
                if not (self.channel.others_know or is_collective_failure(error)):
                    self._send_in_vain()
                raise
            finally:
                self._is_open = False
                self.abandon()
        raise Error(f"The ranks could not agree on a step in {_MOST_ROUNDS} rounds.")

    def _begin_round(self, is_first: bool, is_held: bool) -> None:
        self._answers, self._exchanges = [], int(self.weighs)
        self._is_open, self._is_held = True, is_held
        if self.weighing:
            self.weighing.reset()
        self._reducer.begin(1 if self.weighs else 1 / self.channel.size, is_first)

    def _send_in_vain(self) -> None:
        """Lets the other ranks reach their next meeting."""
        self._lift_limit()
        if self._is_open and not self._is_held and len(self._answers) >= self._exchanges:
            self._reducer.finish(is_in_vain=True)

    def hold_others(self) -> None:
        self._send_in_vain()
        self._begin_round(is_first=False, is_held=True)
        self.channel.say_waiting(True)

    @contextmanager
    def _unless_one_waits(self) -> Iterator[None]:
        try:
            yield
        except Restart:
            self._begin_round(is_first=False, is_held=True)
            raise

    def open(self, plan: _core.Plan, work: _core.Work, controller: _core.Controller) -> _core.Plan:
        if self._is_open and self._is_held:
            self.channel.meet(Topic.opening, True)
            self._is_held = False
        return plan

    def before_last_backward(self, is_safe: bool) -> None:
        if self._is_open:
            self._reducer.overlap(is_safe)

    def abandon(self) -> None:
        self._reducer.buckets.stop_sending_early()

    def expect_exchanges(self, count: int) -> None:
        self._exchanges = count

    def forget_exchanges(self) -> None:
        self._answers = []

    def exchange(self, index: int, numbers: list[float]) -> list[list[float]]:
        """A try that is repeated gets the same again."""
        buckets = self._reducer.buckets
        if index < len(self._answers):
            sent, rows = self._answers[index]
            buckets.is_spoiled |= len(sent) != len(numbers) or not all(map(_same, sent, numbers))
            return rows
        if index >= self._exchanges:  # it now counts in another way than the ranks have agreed on
            buckets.is_spoiled = True
            return [numbers]
        with self._unless_one_waits():
            self.channel.meet(Topic.counts, index, numbers)
        self._answers.append((numbers, self.channel.heard()))
        return self._answers[-1][1]

    def conclude(self) -> None:
        """Until its first collective, it may run out of memory like the rest of a try."""
        if not self._is_open:
            return
        parameters, buckets = self._reducer.parameters, self._reducer.buckets
        used = [one.grad is not None for one in parameters]
        for one in () if all(used) else parameters:
            if one.grad is None:
                one.grad = torch.zeros_like(one)
        while len(self._answers) < self._exchanges:
            self.exchange(len(self._answers), [])
            buckets.is_spoiled = True
        self._is_open = False
        self._lift_limit()  # nothing may fail from here on
        self._reducer.finish()
        standing = Standing.spoiled if buckets.is_spoiled else Standing.fine
        with self._unless_one_waits():
            used = self.channel.any_of(Topic.verdict, 0, used, standing)
        buckets.end_round(self.channel.was_spoiled)
        if self.channel.was_spoiled:
            raise Again
        for one, is_used in () if all(used) else zip(parameters, used, strict=True):
            if not is_used:
                one.grad = None


def _call_ungoverned(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and any(one.requires_grad for one in model.parameters()):
        raise InvalidInput(
            "The function calls another DistributedDataParallel model, whose collectives would "
            "come once for each piece. Give it a governor too, or call it under no_grad."
        )
    return model.module(*args, **kwargs)


def _same(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=1e-12) or (math.isnan(left) and math.isnan(right))
