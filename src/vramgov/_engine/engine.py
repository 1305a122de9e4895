"""Runs each job with the savings that it needs, and remembers what it has learned of it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from .. import _core, _torch
from .._batch.batch import Batch, Cut
from .._core import Aim, Move, Planned
from .._memory.oom import is_device_fault, is_out_of_memory, release_frames
from .._savings.manager import SavingsState
from .._split.pieces import run_whole
from .._split.splitter import Splitter
from .job import Habits, Job, Rig
from .step import Outcome, Shortage, Step, Terms

_WORKLOADS_KEPT = 64


@dataclass
class _Way:
    """What has been learned of a function with its savings, or without any."""

    controller: _core.Controller
    splitter: Splitter


@dataclass
class _Workload:
    """One function on one kind of batch."""

    plain: _Way
    saving: _Way
    habits: Habits = field(default_factory=Habits)
    savings_state: SavingsState = field(default_factory=SavingsState)


class Engine:
    def __init__(self, rig: Rig, policy: _core.Policy, split: str, may_save: bool) -> None:
        self.rig = rig
        self.policy = policy
        self.split = split
        self.may_save = may_save
        self.budget_bytes: int = _core.UNLIMITED
        self.smallest = False
        self._gauge = _core.RoomGauge(policy)
        if rig.gradients.parallel and rig.gradients.parallel.uses_nccl:
            self._gauge.leave_room_for_nccl()
        self._workloads: dict[Hashable, _Workload] = {}
        rig.memory.supply()  # what others saw before is not our concern
        self.read_room(new_step=False)

    @property
    def cap_bytes(self) -> int:
        """What the budget leaves for tensors."""
        return self._gauge.cap(self.budget_bytes)

    def read_room(self, new_step: bool) -> _core.Room:
        self.room = self.rig.limit.read_room(self._gauge, self.budget_bytes, new_step)
        return self.room

    def run(
        self,
        batch: Batch,
        function: Callable[[Any], Any],
        finish: Callable[[int], Any] | None,
    ) -> Outcome:
        """Trains if there is a `finish`, which gets the limit and may still make the try fail."""
        if self.rig.savings.is_stranded:
            self.forget_savings()
        inner = getattr(function, "func", function)  # a partial is made anew for each step
        identity: Any = getattr(inner, "__code__", type(inner))
        key: Hashable = identity, finish is None, self.rig.model.training, batch.tree.structure
        workload = self._workloads.pop(key, None) or _Workload(self._new_way(), self._new_way())
        self._workloads[key] = workload
        if len(self._workloads) > _WORKLOADS_KEPT:
            del self._workloads[next(iter(self._workloads))]
        if parallel := self.rig.gradients.parallel:
            function = parallel.guard(function, finish is not None)
        return _Run(self, workload, batch, function, finish)()

    def set_policy(self, policy: _core.Policy) -> None:
        self.policy = policy
        self._gauge.set_policy(policy)
        for workload in self._workloads.values():
            for way in workload.plain, workload.saving:
                way.controller.set_policy(policy)

    def forget_savings(self) -> None:
        for workload in self._workloads.values():
            workload.savings_state = SavingsState()
        self.rig.savings.forget()

    def _new_way(self) -> _Way:
        return _Way(_core.Controller(self.policy), Splitter(approximate=self.split == "always"))


class _Run:
    """One call: steps under ever leaner plans, until one ends or none is left."""

    def __init__(
        self,
        engine: Engine,
        workload: _Workload,
        batch: Batch,
        function: Callable[[Any], Any],
        finish: Callable[[int], Any] | None,
    ) -> None:
        self._engine = engine
        self._rig = engine.rig
        self._savings = engine.rig.savings
        self._workload = workload
        self._batch = batch
        self._function = function
        self._finish = finish
        self._is_first_reading = True
        self._escalation = _core.Escalation(engine.may_save, finish is not None)

    def __call__(self) -> Outcome:
        engine, savings_state, escalation = (
            self._engine,
            self._workload.savings_state,
            self._escalation,
        )
        is_plain = savings_state.plan is not None and savings_state.plan.saves_nothing
        wants_least = engine.smallest and engine.may_save and not is_plain
        move = escalation.begin(wants_least or self._savings.executor is not None)
        retries, refusal = 0, None
        try:
            while move is not Move.refuse:
                if move is Move.plan:
                    move = escalation.planned(self._plan())
                elif move is Move.tighten:
                    move = escalation.tightened(
                        bool(savings_state.planner and savings_state.planner.failed())
                    )
                elif move is Move.leave:
                    self._leave()
                    move = escalation.left()
                else:
                    try:
                        outcome = self._step().run()
                    except Shortage as shortage:
                        retries, refusal = retries + shortage.retries, shortage.refusal
                        move = escalation.fell_short(refusal is not None)
                    else:
                        return (
                            outcome._replace(retries=outcome.retries + retries)
                            if retries
                            else outcome
                        )
            assert refusal is not None
            raise refusal
        except _core.DoesNotFit as error:
            if executor := self._savings.executor:
                executor.add_host_figures(error)
            self._rig.limit.set(_core.UNLIMITED)
            self._savings.disengage()
            raise
        finally:
            refusal = None  # whose traceback holds this frame

    def _step(self) -> Step:
        engine, workload, executor = self._engine, self._workload, self._savings.executor
        way = workload.saving if executor else workload.plain
        is_whole = bool(
            self._finish and executor and executor.plan and not executor.plan.piece_samples
        )
        obstacle = self._obstacle() if executor or engine.split == "never" else ""
        if is_whole and not engine.policy.max_micro_batch:
            obstacle = obstacle or "savings are faster than pieces."
        reports = self._escalation.reports_shortage, self._escalation.reports_relief
        terms = Terms(self._read_room, engine.smallest, obstacle, *reports)
        return Step(terms, self._job(way.controller), way.splitter, self._batch, self._finish)

    def _job(self, controller: _core.Controller) -> Job:
        trains = self._finish is not None
        return Job(self._rig, self._function, trains, controller, self._workload.habits)

    def _read_room(self) -> _core.Room:
        room = self._engine.read_room(self._is_first_reading)
        self._is_first_reading = False
        return room

    def _obstacle(self) -> str:
        ways = self._workload.plain, self._workload.saving
        never = 'the governor has split="never".' if self._engine.split == "never" else ""
        return (
            never or self._batch.obstacle or ways[0].splitter.obstacle or ways[1].splitter.obstacle
        )

    def _demand(self) -> _core.Demand:
        recipe = self._workload.plain.splitter.recipe
        fewest = max(recipe.fewest_samples if recipe else 1, self._engine.policy.min_micro_batch)
        return _core.Demand(
            self._batch.samples,
            self._batch.elements_per_sample,
            0 if self._obstacle() else fewest,
            self._read_room().calm_bytes,
        )

    def _leave(self) -> None:
        self._rig.limit.set(_core.UNLIMITED)
        self._savings.engage().leave_device()
        self._workload.savings_state.plan = None
        self._restart_controller(int(self._finish is not None))

    def _restart_controller(self, most_samples: int) -> None:
        controller = self._workload.saving.controller = _core.Controller(self._engine.policy)
        if most_samples:
            controller.limit_samples(most_samples)

    def _plan(self) -> Planned:
        """Follows the best plan for the room there is now."""
        savings_state, savings = self._workload.savings_state, self._savings
        before, was_engaged = savings_state.plan, savings.executor is not None
        self._rig.limit.set(_core.UNLIMITED)
        self._rig.gradients.clear()
        demand, aim = self._demand(), Aim.least if self._engine.smallest else Aim.fit
        is_due = savings_state.planner is None or savings_state.profile_scaler.wants_survey(
            demand, savings_state.piece_samples
        )
        if is_due and self._escalation.claim_survey():
            savings.require_room(self._engine.room.ceiling_bytes)
            savings.survey(savings_state, demand, aim, self._try_samples)
            demand = self._demand()  # a survey is long enough for a neighbour to come
        if savings_state.planner is None:
            return Planned.nothing
        if savings.follow(savings_state, demand, aim):
            self._restart_controller(savings_state.piece_samples)
        if not (savings_state.plan and savings_state.plan.fits):
            return Planned.no_fit
        is_same = before is not None and before.does_the_same_as(savings_state.plan)
        return Planned.same if is_same and was_engaged == bool(savings.executor) else Planned.other

    def _try_samples(self, samples: int) -> bool:
        rig, batch = self._rig, self._batch
        if samples < batch.samples and batch.obstacle:
            return False
        job = self._job(_core.Controller(self._engine.policy))
        rig.state.save()
        try:
            rig.limit.set(self._read_room().now_bytes)
            part = batch if samples == batch.samples else batch.part(Cut(range(samples), {}))
            with _torch.suspended_hooks(rig.gradients.parameters):
                run_whole(job, part, job.backward)
        except Exception as error:
            lacks = is_out_of_memory(error, refused=rig.memory.usage().refused_bytes > 0)
            # A function may fail on a part of its batch, as one that pairs the rows does.
            if not lacks and (samples == batch.samples or is_device_fault(error)):
                raise
            release_frames(error)
            return False
        finally:
            rig.limit.set(_core.UNLIMITED)
            job.undo()
        job.check_batch_is_intact()
        return True
