"""One update, or one evaluation: the engine's run, and what comes before and after it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from .. import _torch
from .._batch.batch import Batch
from .._checkpoint.contents import Contents
from .._checkpoint.position import Position
from .._checkpoint.writer import Writer
from .._core import Error
from .._distributed.data_parallel import DataParallel
from .._memory.oom import is_out_of_memory
from .engine import Engine
from .spill import Spill
from .step import Outcome
from .update import Update

Function = Callable[[Any], Any]


class HalfUpdated(Error):
    """The optimizer failed during its step, so some weights may be updated and others not."""


@dataclass(slots=True)
class StepResult:
    loss: Tensor  # of the whole batch; reading its value waits for the GPU
    pieces: list[int]  # the samples in each
    retries: int  # tries that ran out of memory
    peak_bytes: int  # the most that tensors took on the device
    extras: Any  # what the loss function returned beside the loss, for the whole batch
    grad_norm: Tensor | None  # before clipping, if `max_grad_norm` is set
    note: str  # how the batch was run, and why it was not split if it could not be
    spilled_bytes: int = 0  # the most that was in the lower tier


class Stepper:
    def __init__(
        self, engine: Engine, contents: Contents, position: Position, scheduler: LRScheduler | None
    ) -> None:
        self._engine, self._rig, self._contents = engine, engine.rig, contents
        self._position, self._scheduler = position, scheduler
        self._spill = Spill(engine.rig, contents.optimizer)
        self.writer: Writer | None = None  # of checkpoints
        #: Around each of the engine's runs.
        self.watch: Callable[[Callable[[], Outcome], Batch], Outcome] = lambda run, _: run()

    def evaluate(self, batch: Batch, function: Function) -> Any:
        def run() -> Outcome:
            return self._engine.run(batch, function, None)

        parallel = self._rig.gradients.parallel
        outcome = self.watch(lambda: parallel.run(run, trains=False) if parallel else run(), batch)
        self._spill.after_step([outcome], self._engine.room)
        return outcome.output

    def train(self, update: Update, batch: Batch, function: Function) -> StepResult:
        outcomes: list[Outcome] = []

        def closure() -> Any:
            outcomes.append(self.watch(lambda: self._accumulate(update, batch, function), batch))
            return outcomes[-1].output[0]

        peak_bytes = 0
        if not update.needs_closure:
            closure()
        if self.writer:
            self.writer.settle()
        self._contents.is_whole = False
        try:
            if update.needs_closure:
                update.apply_with(closure)
            else:
                with self._rig.without_autocast():
                    peak_bytes = update.apply()
        except BaseException as error:
            self._contents.is_whole = not outcomes
            if outcomes and is_out_of_memory(error, refused=False):
                raise self._half_updated() from error
            raise
        self._contents.steps += 1
        self._contents.is_whole = True
        self._position.stepped(is_saved=self.writer is not None)
        if self._scheduler is not None:
            self._scheduler.step()
        return self._report(outcomes, peak_bytes, batch)

    def require_whole(self) -> None:
        if not self._contents.is_whole:
            raise self._half_updated()

    def _accumulate(self, update: Update, batch: Batch, function: Function) -> Outcome:
        engine, gradients = self._engine, self._rig.gradients
        gradients.begin()
        try:
            if (parallel := gradients.parallel) is None:
                outcome = engine.run(batch, function, update.prepare)
            else:
                attempt = partial(engine.run, batch, function, update.secure)
                outcome = self._accumulate_on_ranks(parallel, update, attempt)
        finally:
            gradients.end()
        # A neighbour that comes now must not make us refuse memory to the optimizer. With a spill
        # allowance its room was reckoned with the lower tier, which the step's limit sends it to.
        if not self._rig.memory.native.spill_bytes:
            self._rig.limit.set(engine.cap_bytes)
        return outcome

    def _accumulate_on_ranks(
        self, parallel: DataParallel, update: Update, attempt: Callable[[], Outcome]
    ) -> Outcome:
        """Every collective comes before the ranks commit to the update."""
        rig, optimizer = self._rig, self._contents.optimizer

        def clip() -> Tensor | None:
            norm = update.clip()
            if norm is None and parallel.is_sharded and rig.scaler and optimizer:
                rig.scaler.unscale_(optimizer)
            return norm

        def finish(outcome: Outcome) -> Outcome:
            """Outside the try, which one rank alone must not repeat any more."""
            return outcome._replace(finished=parallel.clip(clip))

        try:
            return parallel.run(attempt, True, finish)
        except BaseException:
            if rig.scaler and optimizer and not rig.gradients.are_lent:
                _torch.forget_unscaling(rig.scaler, optimizer)
            raise

    def _report(self, outcomes: list[Outcome], peak_bytes: int, batch: Batch) -> StepResult:
        (loss, extras), pieces, _, _, note, grad_norm, *_ = outcomes[0]
        retries, room = 0, self._engine.room
        for outcome in outcomes:
            retries += outcome.retries
            peak_bytes = max(peak_bytes, outcome.peak_bytes)
        spilled_bytes = self._spill.after_step(outcomes, room)
        result = StepResult(
            loss, pieces, retries, peak_bytes, extras, grad_norm, note, spilled_bytes
        )
        self._rig.telemetry.end_step(
            loss=loss,
            pieces=pieces,
            retries=retries,
            peak_bytes=peak_bytes,
            spilled_bytes=spilled_bytes,
            elements_per_sample=batch.elements_per_sample,
            is_trimmed="trimmed" in note,
            obstacle=note[7:] if note.startswith("whole: ") else None,
            room=room,
            executor=self._rig.savings.executor,
        )
        return result

    def _half_updated(self) -> HalfUpdated:
        return HalfUpdated(
            f"The optimizer failed in the middle of step {self._contents.steps + 1}, so some "
            "weights may be updated and others not. Do not save this state: call resume(), or load "
            "your last checkpoint and make a new Governor."
        )
