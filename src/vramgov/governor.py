"""Training steps that fit the memory that is there."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import _arguments, _core, _memory
from ._batch.batch import Batch, CustomBatch
from ._checkpoint.arguments import open_store, read_cadence
from ._checkpoint.contents import Contents
from ._checkpoint.distributed_manager import DistributedCheckpointManager
from ._checkpoint.generators import run_generators
from ._checkpoint.manager import CheckpointManager
from ._checkpoint.position import Position
from ._checkpoint.save_group import Ranks, SaveGroup
from ._core import Error, InvalidInput
from ._distributed.choice import data_parallel_of
from ._engine.engine import Engine
from ._engine.gradients import Gradients
from ._engine.job import Rig
from ._engine.placement import Placement
from ._engine.spill import lasting_tensors
from ._engine.stepper import HalfUpdated, Stepper, StepResult
from ._engine.update import Update
from ._memory.limit import Limit
from ._memory.transfers import finish_uploads
from ._savings.executor import take_over
from ._savings.host_budget import HostBudget, read_host_budget
from ._savings.manager import SavingsManager
from ._savings.summary import Plan, summarise
from ._state.forward_state import ForwardState
from ._telemetry.oom_report.reporter import OomReporter
from ._telemetry.telemetry import Telemetry
from .policy import Always, Policy, Size, SplitFunction, read_budget, read_folder

T = TypeVar("T")
Action = Callable[[Batch, Any], Any]


class Governor:
    """Runs each batch as one optimizer update, in as many pieces as memory requires.

    See docs/governor.md for the arguments. It serves one thread at a time, though any thread may
    set `budget`.
    """

    _keeps_checkpoints = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        budget: Size | None = None,
        host_budget: Size | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        scheduler: LRScheduler | None = None,
        scaler: torch.amp.GradScaler | None = None,
        max_grad_norm: float | None = None,
        policy: Policy | None = None,
        split: str | bool | SplitFunction | Always = "auto",
        device: torch.device | str | None = None,
        savings: bool = True,
        run_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | str | timedelta | None = None,
        keep_checkpoints: int | None = 3,
    ) -> None:
        parallel = data_parallel_of(model)
        model, is_sharded = parallel.module, parallel.is_sharded
        _arguments.check_training(model, optimizer, scheduler, scaler, max_grad_norm, is_sharded)
        mode, self._split_function = _arguments.read_split(split)
        core_policy = _arguments.read_policy(policy)
        self._budget = read_budget(budget)
        host = read_host_budget(host_budget, spill_dir)
        cadence = read_cadence(checkpoint_every)
        saves_in = run_dir if self._keeps_checkpoints else None
        save_group = (
            Ranks(parallel) if parallel.is_distributed and saves_in is not None else SaveGroup()
        )
        store = open_store(saves_in, checkpoint_every, keep_checkpoints, save_group)
        take_over(model)
        if is_sharded and device is not None:
            raise InvalidInput("A sharded model computes on its mesh's device: leave out device=.")
        must_move = device is not None
        device = _arguments.read_device(model, parallel.device if is_sharded else device)

        self._host_budget = HostBudget(device, host)
        memory = _memory.attach(device)
        gradients = Gradients(model, optimizer)
        memory.adopt(lasting_tensors(model, gradients, optimizer))
        limit = Limit(memory, core_policy.keep_free_bytes)
        self._close = weakref.finalize(self, limit.close)
        self._close.atexit = False
        self._parallel = parallel
        gradients.parallel = parallel if parallel.is_distributed else None
        parallel.start(device, gradients.trained, limit.lifted, memory.release_cache)
        manager = SavingsManager(model, optimizer, device, memory)
        state = ForwardState(model, device)
        telemetry = Telemetry(memory, policy or Policy(), self._follow)
        oom_reporter = OomReporter(model, optimizer, device, memory)
        self._rig = Rig(
            model, device, memory, limit, state, gradients, scaler, manager, telemetry, oom_reporter
        )
        may_save = savings and optimizer is not None and memory.exact and not is_sharded
        self._engine = Engine(self._rig, core_policy, mode, may_save)
        self._update = Update(self._rig, optimizer, max_grad_norm) if optimizer else None
        if self._update and self._update.needs_closure and scaler and scaler.is_enabled():
            raise InvalidInput("A GradScaler cannot drive an optimizer that needs a closure.")
        self._placement = Placement(self._engine, optimizer)
        self.budget = budget
        if must_move:
            self._placement.move_in()

        parts = {
            "scheduler": scheduler,
            "scaler": scaler if scaler and scaler.is_enabled() else None,
        }
        self._contents = Contents(
            model, optimizer, {k: v for k, v in parts.items() if v is not None}
        )
        self._position = Position(run_generators(model, device), save_group.size)
        self._stepper = Stepper(self._engine, self._contents, self._position, scheduler)
        self._checkpoints: CheckpointManager | None = None
        telemetry.open(run_dir, device)
        if store is not None:
            run = device, limit, self._placement, self._contents, self._position
            self._checkpoints = (
                DistributedCheckpointManager if parallel.is_distributed else CheckpointManager
            )(*run, save_group, store, cadence, telemetry.note_checkpoint)
            self._stepper.writer = self._checkpoints.writer

    @property
    def plan(self) -> Plan | None:
        """The savings in use; nothing while splitting is enough."""
        executor = self._rig.savings.executor
        return summarise(executor) if executor else None

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self._rig.device

    @property
    def steps(self) -> int:
        """The number of updates so far."""
        return self._contents.steps

    @property
    def epoch(self) -> int:
        """The number of epochs that `batches` has completed."""
        return self._position.epoch

    @property
    def budget(self) -> int | str | None:
        """Bytes, "min" for the smallest pieces, or None to follow what is free."""
        return self._budget

    @budget.setter
    def budget(self, value: Size | None) -> None:
        budget = read_budget(value)
        self._rig.telemetry.set_budget(budget)
        self._set_budget(budget)

    def _follow(self, budget: int | str | None, policy: _core.Policy) -> None:
        """What `vramgov set` has given."""
        self._engine.set_policy(policy)
        self._set_budget(budget)

    def _set_budget(self, budget: int | str | None) -> None:
        self._budget = budget
        self._engine.smallest = budget == "min"
        self._engine.budget_bytes = budget if isinstance(budget, int) else _core.UNLIMITED
        if not self._rig.limit.in_step and self._close.alive:
            self._placement.hold_budget()

    def step(self, batch: Any, loss_function: Callable[[Any], Any]) -> StepResult:
        """One update from the whole of `batch`.

        `loss_function` gets a piece of the batch on the model's device, and returns its loss or
        `(loss, extras)`. It may be called several times, so it should have no side effects.
        """
        update = self._update
        if update is None:
            raise InvalidInput("This governor has no optimizer, so it can only map().")
        train = partial(self._stepper.train, update)
        result: StepResult = self._run(batch, loss_function, train, True)
        return result

    def map(self, batch: Any, function: Callable[[Any], T]) -> T:
        """What `function(batch)` returns under `no_grad`, computed in pieces if need be."""
        with torch.no_grad():
            output: T = self._run(batch, function, self._stepper.evaluate, False)
            return output

    def batches(self, loader: Iterable[T], epochs: float | None = None) -> Iterator[T]:
        """The loader's batches from where the run stands, until it has done `epochs` in all.

        Without `epochs`, to the end of one epoch.
        """
        self._require_idle()
        return self._position.batches(loader, epochs)

    def register(self, **objects: Any) -> None:
        """Adds objects to every checkpoint, under these names. Call it before `resume`."""
        for name, one in objects.items():
            if self._checkpoints and name in self._checkpoints.unclaimed:
                raise InvalidInput(f"Register {name!r} before resume(), which has left it out.")
            self._contents.register(name, one)

    def save(self, wait: bool = False) -> None:
        """Saves the run as it is now. Unless it is to `wait`, the disk's part is done meanwhile."""
        checkpoints = self._require_checkpoints("save")
        self._stepper.require_whole()
        checkpoints.save(wait)

    def resume(self, source: str | os.PathLike[str] | None = None) -> int:
        """Restores the newest whole checkpoint, and returns its step; 0 if there is none.

        `source` is another run's folder, or one checkpoint's.
        """
        checkpoints = self._require_checkpoints("resume")
        return checkpoints.resume(None if source is None else Path(read_folder(source, "source")))

    def close(self) -> None:
        """Waits for a save, lifts the budget and stops the sensors. Closing twice is harmless."""
        if self._rig.limit.in_step:
            raise Error("A governor cannot be closed within its own step.")
        try:
            if self._checkpoints:
                self._checkpoints.close()
        finally:
            self._close()
            self._rig.telemetry.close()
            self._rig.savings.disengage()
            self._host_budget.close()
            self._position.close()
            self._parallel.close()

    def __enter__(self) -> "Governor":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._rig.telemetry.note_failure(error)
        self.close()

    def _require_idle(self) -> None:
        if not self._close.alive:
            raise Error("This governor is closed.")
        if self._rig.limit.in_step:
            raise Error("A governor runs one step() or map() at a time, and one is running.")

    def _require_checkpoints(self, what: str) -> CheckpointManager:
        self._require_idle()
        if self._checkpoints is None:
            raise InvalidInput(f"To {what}, the governor needs a folder: Governor(run_dir=...).")
        return self._checkpoints

    def _run(self, batch: Any, function: Any, action: Action, trains: bool) -> Any:
        self._require_idle()
        self._stepper.require_whole()
        if not callable(function):
            kind = type(function).__name__
            raise InvalidInput(f"Expected a function of the batch after the batch, not a {kind}.")
        govern = partial(self._govern, batch, function, action, trains)
        try:
            return self._checkpoints.run(govern, trains) if self._checkpoints else govern()
        except Exception as error:
            self._rig.oom_reporter.explain(error, batch, self._engine.budget_bytes)
            self._rig.telemetry.note_failure(error)
            raise

    def _read(self, batch: Any, trains: bool) -> Batch:
        split = self._split_function
        try:
            return CustomBatch(batch, split) if split else Batch(batch)
        except Exception as error:
            self._parallel.fail(error, trains)
            raise

    def _govern(self, batch: Any, function: Any, action: Action, trains: bool) -> Any:
        rig = self._rig
        rig.telemetry.begin_step(self.steps + trains)
        rig.oom_reporter.evidence = None
        fits = True
        try:
            with rig.limit.step():
                if rig.gradients.refresh():
                    rig.state.rescan()
                    self._engine.forget_savings()
                return action(self._read(batch, trains), function)
        except (_core.DoesNotFit, HalfUpdated):
            fits = False
            # The other ranks have raised already, so this one cannot try again.
            if (
                not (self._contents.is_whole and rig.telemetry.take_back())
                or self._parallel.is_distributed
            ):
                raise
        finally:
            self._placement.hold_budget(fits)
            with suppress(RuntimeError):  # after a device fault, whose own error says more
                finish_uploads()
        return self._govern(batch, function, action, trains)
