"""Tries a job as the controller says, until a try succeeds."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _core, _torch
from .._batch.batch import Batch
from .._batch.padding import Axis, find_axes
from .._distributed.channel import Restart
from .._memory.oom import is_out_of_memory, release_frames
from .._signals import interruptible
from .._split.check import CheckDoesNotFit
from .._split.pieces import Run, Stale, Unchecked, run_whole
from .._split.recipe import Refusal
from .._split.splitter import Splitter, cuts_of
from .job import Job
from .update import Lack

log = logging.getLogger("vramgov")


class Shortage(Exception):
    """No split fits, or a wait is over. The savings should be planned again."""

    def __init__(self, retries: int, refusal: _core.DoesNotFit | None = None) -> None:
        super().__init__()
        self.retries, self.refusal = retries, refusal


@dataclass(slots=True)
class Terms:
    """What the engine asks of one run of a step."""

    read_room: Callable[[], _core.Room]
    smallest: bool
    obstacle: str  # to splitting
    reports_shortage: bool
    reports_relief: bool  # the end of a wait, after which there may be a better plan


class Outcome(NamedTuple):
    output: Any
    pieces: list[int]
    retries: int
    peak_bytes: int
    note: str
    finished: Any  # what `finish` returned
    spilled_bytes: int
    is_split: bool  # or trimmed
    obstacle: str  # to splitting


class Step:
    def __init__(
        self,
        terms: Terms,
        job: Job,
        splitter: Splitter,
        batch: Batch,
        finish: Callable[[int], Any] | None,
    ) -> None:
        self._terms = terms
        self._job = job
        self._splitter = splitter
        self._batch = batch
        self._finish = finish
        self._parallel = job.rig.gradients.parallel
        self._retries = 0
        self._spilled_before_bytes = 0
        self._unchecked: Unchecked | None = None
        self._padding: list[Axis] | None = None
        self._waiting = False
        self._waited_seconds = 0.0
        self._saved = False
        self._resorted = False
        self._freed_cuda_graphs = False
        self._met_limit = False
        self._first_step = job.habits.draws_outside_torch is None

    def run(self) -> Outcome:
        job, rig = self._job, self._job.rig
        job.controller.begin_step(self._terms.smallest)
        self._splitter.begin_step()
        rig.memory.restart_peak()
        while True:
            room = self._terms.read_room()
            obstacle = self._obstacle()
            axes = [] if obstacle else self._axes()
            usage = rig.memory.usage()
            if usage.reserved_bytes > room.now_bytes and self._may_free_cuda_graphs():
                rig.memory.release_cache()  # a replay allocates nothing, so no limit would stop it
                if rig.memory.usage().reserved_bytes > room.now_bytes:
                    self._free_cuda_graphs()
                usage = rig.memory.usage()
            held_bytes, self._spilled_before_bytes = usage.allocated_bytes, usage.spilled_bytes
            work = self._work(axes, not obstacle)
            try:
                decision = job.controller.decide(work, room, held_bytes, time.monotonic(), obstacle)
            except _core.DoesNotFit as refusal:
                if self._last_resort(held_bytes):
                    continue
                if self._terms.reports_shortage:
                    raise Shortage(self._retries, refusal) from None
                raise
            plan = decision.plan
            if decision.reason and self._terms.reports_shortage:
                raise Shortage(self._retries)
            if decision.reason:
                self._wait(decision, room)
                continue
            if self._waiting:
                rig.telemetry.note("relief", "There is room again, and the step goes on.")
            if self._waiting and self._terms.reports_relief:
                raise Shortage(self._retries)
            self._waiting = False
            if executor := rig.savings.executor:
                executor.expect_pieces(not plan.is_whole)
            rig.limit.set(room.on_device_bytes)
            retries = self._retries
            outcome = self._try(plan, work, axes if plan.order else [], room.now_bytes)
            if outcome is not None:
                rig.state.learn()
                if self._first_step:
                    job.habits.draws_outside_torch = rig.state.random.foreign_has_moved()
                return outcome
            rig.limit.set(_core.UNLIMITED)
            self._undo()
            job.check_batch_is_intact()
            if self._retries > retries and rig.memory.usage().allocated_bytes > held_bytes:
                gc.collect()  # something in the user's code holds activations in a cycle

    def _last_resort(self, held_bytes: int) -> bool:
        """Does without what we or the collector hold needlessly, and says whether there was any."""
        job = self._job
        gc.collect()
        freed = held_bytes - job.rig.memory.usage().allocated_bytes > held_bytes // 100
        on_device = any(one.device == job.rig.device for one in self._batch.tensor_leaves)
        copies_batch = self._first_step and on_device and not job.habits.writes_batch
        if self._resorted or not (freed or (copies_batch and self._met_limit)):
            return False
        self._resorted = True
        job.habits.writes_batch = bool(job.habits.writes_batch)
        job.controller.forget_shortfall()
        return True

    def _undo(self) -> None:
        if self._saved:
            self._saved = False
            self._job.undo()

    def _obstacle(self) -> str:
        return self._terms.obstacle or self._batch.obstacle or self._splitter.obstacle

    def _run_whole(self) -> Any:
        job = self._job

        def backward(loss: Any, weight: Any) -> None:
            if self._parallel:
                is_safe = not (job.rig.savings.executor or _torch.has_cuda_graphs())
                self._parallel.before_last_backward(is_safe)
            job.backward(loss, weight)

        # Savings move the weights, whose addresses a graph has recorded.
        may_use_cuda_graphs = (
            self._splitter.may_use_cuda_graphs and job.rig.savings.executor is None
        )
        return run_whole(job, self._batch, backward if job.training else None, may_use_cuda_graphs)

    def _axes(self) -> list[Axis]:
        if self._batch.custom or not self._splitter.may_trim:
            return []
        if self._padding is None:
            try:
                self._padding = find_axes(self._batch)
            except RuntimeError as error:
                if not is_out_of_memory(error, refused=False):
                    raise
                return []
        return self._padding

    def _work(self, axes: list[Axis], may_split: bool) -> _core.Work:
        work, recipe = _core.Work(), self._splitter.recipe
        work.samples = self._batch.samples
        work.elements_per_sample = self._batch.elements_per_sample
        work.axes = [
            _core.PaddedAxis(one.width, one.elements_per_position, one.lengths) for one in axes
        ]
        work.may_split = may_split
        work.fewest_samples = recipe.fewest_samples if recipe else 1
        work.even_pieces = self._batch.custom
        work.on_gpu = self._job.rig.on_card
        self._job.rig.gradients.describe(work, self._job.training)
        return work

    def _wait(self, decision: _core.Decision, room: _core.Room) -> None:
        rig = self._job.rig
        if not self._waiting:
            self._waiting = True
            rig.telemetry.note("wait", f"Waiting for memory: {decision.reason}.", logging.WARNING)
            rig.memory.release_cache()
        rig.telemetry.wait(room)
        self._mind_other_ranks(decision.wait_seconds)
        with interruptible():
            time.sleep(decision.wait_seconds)

    def _mind_other_ranks(self, wait_seconds: float) -> None:
        """Those that cannot be held at a meeting may be in a collective, which times out."""
        parallel, controller = self._parallel, self._job.controller
        if parallel:
            parallel.while_waiting(controller, wait_seconds)
        elif timeout_seconds := _torch.world_timeout_seconds():
            self._waited_seconds += wait_seconds
            controller.holds_up_collective(self._waited_seconds, timeout_seconds)

    def _try(
        self, plan: _core.Plan, work: _core.Work, axes: list[Axis], limit_bytes: int
    ) -> Outcome | None:
        """None if the try failed, or was spent on a check."""
        job, splitter = self._job, self._splitter
        try:
            job.enter("start of the step")
            checks = not plan.is_whole and self._needs_check(axes)
            foreign_random = bool(job.habits.draws_outside_torch)
            made_copies = job.rig.state.save(checks or self._first_step, foreign_random)
            self._saved = True
            if made_copies:
                return None  # the plan did not allow for them
            if self._parallel and not checks:
                plan = self._parallel.open(plan, work, job.controller)
            if plan.is_whole:
                return self._conclude(self._run_whole(), [self._batch.samples], limit_bytes)
            if splitter.recipe is None or self._needs_check(axes):
                self._check(plan, axes)
            else:
                cuts = cuts_of(plan, axes)
                output = Run(
                    job,
                    splitter.recipe,
                    self._batch,
                    cuts,
                    backward=job.backward if job.training else None,
                )()
                return self._conclude(
                    output, [len(cut.rows) for cut in cuts], limit_bytes, bool(axes)
                )
        except Unchecked as seen:
            release_frames(seen)
            self._unchecked = seen
        except (Stale, Restart):
            pass
        except Refusal as refusal:
            splitter.refuse(refusal, self._batch, trimmed=bool(axes))
        except CheckDoesNotFit as lack:
            if self._may_free_cuda_graphs():
                self._free_cuda_graphs()
            elif axes:
                splitter.may_trim = False
            else:
                job.enter("check that the batch may be split")
                job.rig.oom_reporter.examine(None, job.phase)
                job.controller.failed(job.shape, lack.usage, job.phase)
        except Lack as lack:
            job.phase = lack.phase
            self._note_retry(None)
            job.controller.lacks(lack.needed_bytes, lack.phase)
        except BaseException as error:
            if not self._note_out_of_memory(error):
                job.rig.limit.set(_core.UNLIMITED)
                with suppress(Exception):  # after a device fault, nothing works on that device
                    self._undo()
                raise
            release_frames(error)
        return None

    def _needs_check(self, axes: list[Axis]) -> bool:
        return bool(self._unchecked) or not self._splitter.is_ready(axes)

    def _check(self, plan: _core.Plan, axes: list[Axis]) -> None:
        if self._parallel:
            self._parallel.abandon()
        seen, self._unchecked = self._unchecked, None
        if seen is not None:
            self._splitter.reconsider(self._job, self._batch, seen)
        else:
            self._splitter.prepare(self._job, self._batch, axes)

    def _note_out_of_memory(self, error: BaseException) -> bool:
        job = self._job
        usage = job.rig.memory.usage()
        if not is_out_of_memory(error, refused=usage.refused_bytes > 0):
            return False
        self._note_retry(error)
        self._met_limit |= usage.refused_bytes > 0
        self._splitter.memory_ran_out()
        if not job.training and job.rig.gradients.release():
            return True
        if self._may_free_cuda_graphs():
            release_frames(error)
            self._free_cuda_graphs()
            return True
        job.controller.failed(job.shape, usage, job.phase)
        if job.rig.on_card:
            release_frames(error)
            self._undo()
            job.rig.memory.release_cache()  # blocks of other sizes would fragment the next try
        return True

    def _may_free_cuda_graphs(self) -> bool:
        return not self._freed_cuda_graphs and _torch.has_cuda_graphs()

    def _free_cuda_graphs(self) -> None:
        """Their pool keeps all that it has ever taken, and only they can use it."""
        rig = self._job.rig
        self._undo()
        rig.gradients.release()
        _torch.free_cuda_graphs()
        gc.collect()
        rig.memory.release_cache()
        self._freed_cuda_graphs, self._splitter.may_use_cuda_graphs = True, False
        log.warning("Memory is short, so torch.compile starts again, without CUDA graphs.")

    def _note_retry(self, error: BaseException | None) -> None:
        job = self._job
        self._retries += 1
        samples = 0 if error is None else job.samples
        job.rig.oom_reporter.examine(error, job.phase, samples)
        of_samples = f" of {samples} sample{'s' * (samples > 1)}" if samples else ""
        text = f"Out of memory in the {job.phase}{of_samples}; trying again."
        job.rig.telemetry.note("retry", text, phase=job.phase, samples=samples or None)

    def _conclude(
        self, output: Any, pieces: list[int], limit_bytes: int, trimmed: bool = False
    ) -> Outcome:
        job, finished = self._job, None
        if self._finish is not None:
            if job.rig.on_card and max(pieces) > 1:
                job.phase = "optimizer step"  # smaller pieces may leave it fewer fragments
                job.restart_peak()
            else:
                job.enter("optimizer step")
            finished = self._finish(limit_bytes)
        if self._parallel:
            self._parallel.conclude()
        job.restart_peak()
        if job.peak_spilled_bytes > self._spilled_before_bytes:
            job.controller.spilled(job.peak_bytes)
        note = self._note(pieces, trimmed)
        return Outcome(
            output,
            pieces,
            self._retries,
            job.peak_bytes,
            note,
            finished,
            job.peak_spilled_bytes,
            trimmed or len(pieces) > 1,
            self._obstacle(),
        )

    def _note(self, pieces: list[int], trimmed: bool) -> str:
        recipe = self._splitter.recipe
        if recipe is None or (len(pieces) == 1 and not trimmed):
            return f"whole: {self._obstacle()}" if self._obstacle() else "whole"
        how = "split and trimmed" if trimmed else "split"
        if recipe.confirmed:
            return f"{how}, confirmed numerically"
        return f"{how}, approximately" if recipe.approximate else f"{how}, values unverified"
