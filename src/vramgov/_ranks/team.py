"""One rank's side of a step that all ranks take together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _core, _torch
from .._core import DoesNotFit, Error, InvalidInput, Standing
from .._oom import is_out_of_memory
from .reducer import Reducer
from .weighing import Weighing

T = TypeVar("T")
_MOST_ROUNDS = 8
# After so many in a row, sending early is given up.
_MOST_SPOILED_STEPS = 3


class Again(Exception):
    """A rank has had to take back what it had sent."""


class RankFailed(Error):
    """Another rank could not take the step, so no rank has."""


def find_ddp(model: Any) -> DistributedDataParallel | None:
    """Also beneath `torch.compile`."""
    ddp = _torch.beneath_compile(model)
    if not isinstance(ddp, DistributedDataParallel):
        return None
    for name, module in ddp.module.named_modules():
        if isinstance(module, nn.SyncBatchNorm) or getattr(module, "sparse", False) is True:
            raise InvalidInput(
                f"{name} is a {type(module).__name__} that ranks cannot run apart from each other: "
                "under DistributedDataParallel, use plain BatchNorm and dense gradients."
            )
    return ddp


class Team:
    """In each round every rank makes the same collectives, whatever befalls it: any exchanges, the
    buckets, and one verdict."""

    def __init__(
        self, model: DistributedDataParallel, device: torch.device, lift_limit: Callable[[], None]
    ) -> None:
        self._model, self._device, self._lift_limit = model, device, lift_limit
        #: Whether losses are weighed by counts. Otherwise the ranks' gradients are averaged.
        self.weighs = True
        #: Whether gradients stay this rank's own, until `average`.
        self.defers = False
        self.weighing: Weighing | None = None  # within a round
        self._group = group = model.process_group
        self._control: Any = group
        if dist.get_backend(group) != "gloo":  # so that agreeing does not wait for the card
            ranks = dist.get_process_group_ranks(group)
            self._control = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._ignored = _torch.ignored_by_ddp(model)
        self.reducer = Reducer(self._trained(), device, group)
        self._spoiled_steps = 0  # in a row
        self._overlaps = False
        self._is_open = False
        self._answers: list[tuple[Tensor, Tensor]] = []
        self._exchanges = 0  # that this round has, as far as is known

    @property
    def is_asked_to_sync(self) -> bool:
        return bool(self._model.require_backward_grad_sync)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """The model is called without any collective."""
        with _torch.bypassed(self._model):
            yield

    def guard(self, function: Callable[[Any], T], piece: Any) -> T:
        before = _torch.count_of_collectives(self._group)
        output = function(piece)
        if _torch.count_of_collectives(self._group) != before:
            raise InvalidInput(
                "The function makes a collective call, but each rank runs it as often as its own "
                "memory requires. Return the value, and gather it after the step."
            )
        return output

    def _trained(self) -> list[Tensor]:
        named = self._model.module.named_parameters()
        return [one for name, one in named if one.requires_grad and name not in self._ignored]

    def rescan(self) -> None:
        self.reducer = Reducer(self._trained(), self._device, self._group)

    def run(self, attempt: Callable[[], T]) -> T:
        """`attempt` ends with `conclude`. If it raises, so do the other ranks'."""
        if self.defers:
            return attempt()
        result = self._rounds(attempt)
        _torch.broadcast_buffers(self._model)  # as DDP would before the next forward pass
        return result

    def average(self) -> None:
        self.defers = False
        self.run(self.conclude)

    def _rounds(self, attempt: Callable[[], T]) -> T:
        for round_ in range(_MOST_ROUNDS):
            self._overlaps = round_ == 0 and self._spoiled_steps < _MOST_SPOILED_STEPS
            self._answers, self._exchanges, self._is_open = [], int(self.weighs), True
            self.weighing = Weighing(self) if self.weighs else None
            self.reducer.begin(1 if self.weighs else 1 / self.size)
            try:
                return attempt()
            except Again:
                continue
            except Exception as error:
                if self._is_open and not isinstance(error, dist.DistError):
                    self._lift_limit()
                    lacks = isinstance(error, DoesNotFit) or is_out_of_memory(error, refused=False)
                    self._give_up(Standing.does_not_fit if lacks else Standing.failed)
                raise
            finally:
                self._is_open = False
                self.reducer.stop_overlapping()
        raise Error(f"The ranks could not agree on a step in {_MOST_ROUNDS} rounds.")

    def before_last_backward(self, is_safe: bool) -> None:
        if self._is_open:
            self.reducer.overlap(is_safe and self._overlaps)

    def exchange(self, index: int, numbers: Tensor) -> Tensor:
        """Gives a row of numbers from each rank. A try that is repeated gets the same again."""
        numbers = nn.functional.pad(numbers, (1, _core.EXCHANGED_NUMBERS - len(numbers)))
        if index < len(self._answers):
            sent, rows = self._answers[index]
            self.reducer.is_spoiled |= not torch.allclose(sent, numbers, 1e-12, 0, equal_nan=True)
            return rows
        if index >= self._exchanges:  # it now counts in another way than the ranks have agreed on
            self.reducer.is_spoiled = True
            return numbers[None, 1:]
        rows = self._gather(numbers)
        self._answers.append((numbers, rows))
        return rows

    def expect_exchanges(self, count: int) -> None:
        self._exchanges = count

    def _gather(self, numbers: Tensor) -> Tensor:
        rows = numbers.new_zeros(self.size, len(numbers))
        rows[self.rank] = numbers
        self._reduce(rows, dist.ReduceOp.SUM)
        self._judge(rows[:, 0].long().tolist())
        return rows[:, 1:]

    def _reduce(self, tensor: Tensor, how: Any) -> None:
        try:
            dist.all_reduce(tensor, how, self._control)
        except BaseException:
            self._is_open = False
            raise

    def _judge(self, standings: list[int]) -> Standing:
        worst = Standing(max(standings))
        self._is_open &= worst.value < Standing.does_not_fit.value
        rank = standings.index(worst.value)
        if worst is Standing.does_not_fit:
            raise DoesNotFit(f"The step does not fit on rank {rank}, whose error says why.")
        if worst is Standing.failed:
            raise RankFailed(f"The step has failed on rank {rank}, whose error says why.")
        return worst

    def conclude(self) -> None:
        """Sums the gradients. Until its first collective, it may run out of memory like a try."""
        if not self._is_open:
            return
        parameters = self.reducer.parameters
        unused = [one for one in parameters if one.grad is None]
        used = torch.tensor([one.grad is not None for one in parameters], device="cpu")
        for one in unused:
            one.grad = torch.zeros_like(one)
        while len(self._answers) < self._exchanges:
            self.exchange(len(self._answers), torch.zeros(0, dtype=torch.float64, device="cpu"))
            self.reducer.is_spoiled = True
        self._is_open = False
        self._lift_limit()  # nothing may fail from here on
        self.reducer.finish()
        verdict, used = self._vote(
            Standing.spoiled if self.reducer.is_spoiled else Standing.fine, used
        )
        if self._overlaps:
            self._spoiled_steps = (self._spoiled_steps + 1) * (verdict is Standing.spoiled)
        if verdict is Standing.spoiled:
            raise Again
        for one, is_used in zip(parameters, used.tolist(), strict=True) if unused else ():
            if not is_used:
                one.grad = None

    def _vote(self, standing: Standing, used: Tensor) -> tuple[Standing, Tensor]:
        flags = nn.functional.pad(used.byte(), (self.size, 0))
        flags[self.rank] = standing.value
        self._reduce(flags, dist.ReduceOp.MAX)
        return self._judge(flags[: self.size].tolist()), flags[self.size :]

    def _give_up(self, standing: Standing) -> None:
        with suppress(DoesNotFit, RankFailed):  # this rank has an error of its own
            if len(self._answers) < self._exchanges:
                numbers = [standing.value] + [0] * _core.EXCHANGED_NUMBERS
                self._gather(torch.tensor(numbers, dtype=torch.float64, device="cpu"))
            else:
                self.reducer.finish(is_in_vain=True)
                self._vote(standing, torch.zeros(len(self.reducer.parameters), device="cpu"))

    def sum(self, tensors: list[Tensor]) -> None:
        """In place, and on the device."""
        flat = torch.cat([one.to(self._device, torch.float64).flatten() for one in tensors])
        dist.all_reduce(flat, group=self._group)
        for one, total in zip(tensors, flat.split([one.numel() for one in tensors]), strict=True):
            one.copy_((total if one.is_floating_point() else total.round()).view(one.shape))
