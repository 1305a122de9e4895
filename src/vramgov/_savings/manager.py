"""A governor's use of savings: they come when splitting is not enough, and go when it is."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _core
from .._core import Aim, Demand
from .._memory import Memory
from .._memory.oom import is_out_of_memory, release_frames
from .executor import Saver, saver_of
from .iteration import Visit
from .summary import summarise

log = logging.getLogger("vramgov")


@dataclass
class Course:
    """What the savings know of one function on one kind of batch."""

    planner: _core.Planner | None = None
    visits: list[Visit] = field(default_factory=list)
    yardstick: _core.Yardstick = field(default_factory=_core.Yardstick)
    plan: _core.SavingsPlan | None = None  # the last one followed

    @property
    def piece_samples(self) -> int:
        return self.plan.piece_samples if self.plan else 0


class Steering:
    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, device: torch.device, memory: Memory
    ) -> None:
        self._parts = model, optimizer, device, memory
        self._saver: Saver | None = None
        self.is_stranded = False  # with weights away that must be on the device

    @property
    def saver(self) -> Saver | None:
        """Nothing while the model is as the user made it."""
        saver = self._saver
        return saver if saver and saver_of(saver.model) is saver else None

    def engage(self) -> Saver:
        if self.saver is None:
            self._saver = self._saver or Saver(*self._parts)
            self._saver.install()
        assert self._saver is not None
        return self._saver

    def require_room(self, room_bytes: int) -> None:
        """Raises `DoesNotFit`, before anything has moved, if the host is too small to help."""
        self._saver = self._saver or Saver(*self._parts)
        self._saver.sizes.require_room(room_bytes)

    def disengage(self) -> bool:
        """False if the weights do not fit the device, and so stay where they are."""
        saver = self.saver
        return saver is None or (not self.is_stranded and _fits(saver.remove))

    def forget(self) -> None:
        """The model's parameters have changed. A new saver takes over the weights that are away."""
        saver = None if self.disengage() else self.saver
        self._saver = None
        if saver is not None:
            saver.abandon()
            self.is_stranded = not _fits(self.engage().arrive)
        if self.is_stranded:
            raise _core.DoesNotFit(
                "The model's parameters have changed, and those that must now stay on the device "
                "do not fit it. Train fewer, or give them all to one of torch's own optimizers."
            )

    def survey(self, course: Course, demand: Demand, aim: Aim, run: Callable[[int], bool]) -> None:
        """`run` tries so many samples, undoes them, and says whether they fitted."""
        measure = partial(self._measure, course, demand, run)
        if any(map(measure, course.yardstick.begin_survey(demand))):
            piece_samples = self._best_plan(course, demand, aim).piece_samples
            course.plan = None
            if samples := course.yardstick.second_survey(demand, piece_samples):
                measure(samples)

    def _measure(
        self, course: Course, demand: Demand, run: Callable[[int], bool], samples: int
    ) -> bool:
        saver = self.engage()
        saver.room_bytes = demand.room_bytes
        saver.survey()
        try:
            blocks = len(saver.passes.blocks)
            fits = run(samples)
            if fits and len(saver.passes.blocks) > blocks:
                fits = run(samples)
        finally:
            saver.leave_device()
        if fits:
            course.planner, course.visits = saver.planner, saver.visits
            course.yardstick.surveyed(samples, demand.elements_per_sample)
        return fits and course.planner is not None

    def _best_plan(self, course: Course, demand: Demand, aim: Aim) -> _core.SavingsPlan:
        assert course.planner is not None
        situation = self.engage().situation(demand.room_bytes)
        return course.planner.follow(course.yardstick.sized(situation, demand), aim)

    def follow(self, course: Course, demand: Demand, aim: Aim) -> bool:
        """Puts the best plan into effect, and says whether that is a new one."""
        plan, saver = self._best_plan(course, demand, aim), self.engage()
        is_new = course.plan is None or not plan.does_the_same_as(course.plan)
        course.plan = plan
        if saver.visits is not course.visits:
            saver.visits, saver.plan = course.visits, None
        is_plain = plan.fits and plan.saves_nothing and self.disengage()
        # A neighbour may be quicker than the weights.
        if not (is_plain or (plan.fits and _fits(partial(saver.follow, plan)))):
            saver.leave_device()
        if is_new:
            log.debug("New plan:\n%s", summarise(saver) or "No savings.")
        return is_new


def _fits(move: Callable[[], object]) -> bool:
    try:
        move()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error, refused=False):
            raise
        release_frames(error)
        return False
    return True
