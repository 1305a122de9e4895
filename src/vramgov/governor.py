"""Training steps that fit the memory that is there."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import _arguments, _torch
from ._batch.batch import Batch
from ._checkpoint.arguments import open_store, read_cadence
from ._checkpoint.contents import CheckpointContents
from ._checkpoint.distributed_manager import DistributedCheckpointManager
from ._checkpoint.generators import run_generators
from ._checkpoint.manager import CheckpointManager
from ._checkpoint.position import Position
from ._checkpoint.save_group import Ranks, SaveGroup
from ._core import CheckpointError, Error, FolderInUse, InvalidInput, format_size
from ._distributed.choice import data_parallel_of
from ._engine.engine import GradientEngine
from ._engine.options import read_options
from ._engine.retry_loop import Outcome
from ._engine.update import HalfUpdated, Update
from ._memory.oom import is_out_of_memory
from ._savings.summary import Plan, list_savings
from ._text import Block, Displayed, fact_table
from .policy import Always, Policy, Size, SplitFunction, read_folder

T = TypeVar("T")
_UNSAVED = nullcontext()
# By process and run folder.
_owners: weakref.WeakValueDictionary[tuple[int, str], "Governor"] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class StepResult(Displayed):
    loss: Tensor  # of the whole batch; reading its value waits for the GPU
    pieces: list[int]  # the samples in each micro-batch
    retries: int  # attempts that ran out of memory
    peak_bytes: int  # the most that tensors took on the device
    extras: Any  # what the loss function returned beside the loss, for the whole batch
    grad_norm: Tensor | None  # before clipping, if `max_grad_norm` is set
    note: str  # how the batch was run, and why it was not split if it could not be
    spilled_bytes: int = 0  # the most that had spilled to host memory

    def _blocks(self) -> list[Block]:
        sizes = (f"{len([*alike])} of {size}" for size, alike in groupby(self.pieces))
        facts: dict[str, object] = {
            "loss": f"{self.loss.item():.6g}",
            "micro-batches": ", ".join(sizes),
            "retries": self.retries,
            "peak": format_size(self.peak_bytes),
            "spilled": format_size(self.spilled_bytes) if self.spilled_bytes else None,
            "gradient norm": None if self.grad_norm is None else f"{self.grad_norm.item():.6g}",
            "extras": None if self.extras is None else repr(self.extras),
            "note": self.note or None,
        }
        return [fact_table(facts)]


class Governor(Displayed):
    """Runs each batch as one optimizer update, in as many micro-batches as memory requires.

    See docs/governor.md for the arguments. It serves one thread at a time, though any thread may
    set `budget`.
    """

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
        self._lost_folder: str | None = None
        # Read first, so that a typing error does not close the folder's governor.
        options = read_options(budget, host_budget, spill_dir, policy, split, savings)
        cadence = read_cadence(checkpoint_every)
        folder = None if run_dir is None else os.path.realpath(read_folder(run_dir, "run_dir"))
        if folder is not None and (owner := _owners.get((os.getpid(), folder))):
            owner._give_up(folder)
        parallel = data_parallel_of(model)
        model = parallel.module
        _arguments.check_training(
            model, optimizer, scheduler, scaler, max_grad_norm, parallel.is_sharded
        )
        is_shared = parallel.is_distributed and run_dir is not None
        save_group = Ranks(parallel) if is_shared else SaveGroup()
        store = open_store(run_dir, checkpoint_every, keep_checkpoints, save_group)
        self._engine = engine = GradientEngine(parallel, optimizer, scaler, options, device)
        self._update = engine.new_update(optimizer, max_grad_norm) if optimizer else None
        scaler = scaler if scaler and scaler.is_enabled() else None
        if self._update and self._update.needs_closure and scaler:
            raise InvalidInput("A GradScaler cannot drive an optimizer that needs a closure.")
        self._scheduler = scheduler
        parts = {"scheduler": scheduler, "scaler": scaler}
        self._contents = CheckpointContents(
            model, optimizer, {name: part for name, part in parts.items() if part is not None}
        )
        self._position = Position(run_generators(model, engine.device), save_group.size)
        self._checkpoints: CheckpointManager | None = None
        engine.telemetry.open(run_dir, engine.device)
        if store is not None:
            run = engine.device, engine.limit, engine.placement, self._contents, self._position
            self._checkpoints = (DistributedCheckpointManager if is_shared else CheckpointManager)(
                *run, save_group, store, cadence, engine.telemetry.note_checkpoint
            )
            engine.await_save = self._checkpoints.await_copy
        if folder is not None:
            _owners[os.getpid(), folder] = self

    @property
    def plan(self) -> Plan | None:
        """The savings in use; nothing while splitting is enough."""
        return self._engine.plan

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self._engine.device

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
        return self._engine.budget.value

    @budget.setter
    def budget(self, value: Size | None) -> None:
        self._engine.set_budget(value)

    def step(self, batch: Any, loss_function: Callable[[Any], Any]) -> StepResult:
        """One update from the whole of `batch`.

        `loss_function` gets the batch on the model's device, and returns its loss or
        `(loss, extras)`. It gets micro-batches instead only where that cannot be told apart.
        """
        engine, update, checkpoints = self._engine, self._update, self._checkpoints
        if update is None:
            raise InvalidInput("This governor has no optimizer, so it can only map().")
        self._require_ready()
        with checkpoints.around(trains=True) if checkpoints else _UNSAVED:
            with engine.step(batch, loss_function, self.steps + 1, trains=True) as parts:
                if update.needs_closure:
                    outcome = self._apply_with_closure(update, parts, loss_function)
                else:
                    outcome = self._apply(update, engine.compute(parts, loss_function, update))
                self._position.stepped(is_saved=checkpoints is not None)
                if self._scheduler is not None:
                    self._scheduler.step()
                outcome = engine.end_step(outcome, parts)
            if checkpoints:
                checkpoints.stepped(outcome.peak_bytes, loss_function)
        assert outcome.loss is not None
        return StepResult(
            outcome.loss,
            outcome.pieces,
            outcome.retries,
            outcome.peak_bytes,
            outcome.value,
            outcome.grad_norm,
            outcome.note,
            outcome.spilled_bytes,
        )

    def map(self, batch: Any, function: Callable[[Any], T]) -> T:
        """What `function(batch)` returns under `no_grad`, computed in micro-batches if need be."""
        engine, checkpoints = self._engine, self._checkpoints
        self._require_ready()
        with torch.no_grad(), checkpoints.around(trains=False) if checkpoints else _UNSAVED:
            with engine.step(batch, function, self.steps, trains=False) as parts:
                output: T = engine.end_step(engine.compute(parts, function), parts).value
        return output

    def batches(self, loader: Iterable[T], epochs: float | None = None) -> Iterator[T]:
        """The loader's batches from where the run stands, until it has done `epochs` in all.

        Without `epochs`, to the end of one epoch.
        """
        self._require_idle()
        return self._position.batches(loader, epochs)

    def register(self, **objects: Any) -> None:
        """Adds objects to every checkpoint, under these names. Call it before `resume`."""
        for name, part in objects.items():
            if self._checkpoints and name in self._checkpoints.unclaimed:
                raise InvalidInput(f"Register {name!r} before resume(), which has left it out.")
            self._contents.register(name, part)
            if self._checkpoints and isinstance(part, nn.Module):
                self._checkpoints.watch(f"objects.{name}", part)

    def save(self, wait: bool = False) -> None:
        """Saves the run as it is now. Unless it is to `wait`, the disk's part is done meanwhile."""
        checkpoints = self._require_checkpoints("save")
        self._require_ready()
        checkpoints.save(wait)

    def resume(self, source: str | os.PathLike[str] | None = None) -> int:
        """Restores the run's last whole checkpoint, and returns its step; 0 if there is none.

        `source` is another run's folder, or one checkpoint's.
        """
        checkpoints = self._require_checkpoints("resume")
        return checkpoints.resume(None if source is None else Path(read_folder(source, "source")))

    def close(self) -> None:
        """Waits for a save, lifts the budget and stops the sensors. Closing twice is harmless."""
        if self._engine.limit.in_step:
            raise Error("A governor cannot be closed within its own step.")
        try:
            if self._checkpoints:
                self._checkpoints.close()
        finally:
            self._engine.close()
            self._position.close()

    def __enter__(self) -> "Governor":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._engine.telemetry.note_failure(error)
        self.close()

    def _give_up(self, folder: str) -> None:
        """To a new governor, as when a notebook's cell is run again."""
        if self._checkpoints is None or self._checkpoints.is_closed:
            return
        if self._engine.limit.in_step:
            raise FolderInUse(
                f"A governor of this process is in a step with {folder}. Give another run_dir."
            )
        self._lost_folder = folder
        with suppress(CheckpointError):  # which is logged
            self.close()

    def _require_idle(self) -> None:
        if self._lost_folder is not None:
            raise Error(
                f"This governor was closed when a new Governor took over its run_dir, "
                f"{self._lost_folder}. Use the new one, or give each a folder of its own."
            )
        self._engine.require_idle()

    def _blocks(self) -> list[Block]:
        budget, engine = self.budget, self._engine
        facts: dict[str, object] = {
            "model": type(engine.model).__name__,
            "device": self.device,
            "budget": format_size(budget) if isinstance(budget, int) else budget or "what is free",
            "allocated": format_size(engine.memory.usage().allocated_bytes),
            "steps": self.steps,
            "epochs": self.epoch or None,
            "savings": list_savings(self.plan) or None,
            "state": "open" if engine.is_open else "closed",
        }
        return [fact_table(facts)]

    def _require_ready(self) -> None:
        self._require_idle()
        if not self._contents.is_whole:
            raise self._half_updated()

    def _require_checkpoints(self, what: str) -> CheckpointManager:
        self._require_idle()
        if self._checkpoints is None:
            raise InvalidInput(f"To {what}, the governor needs a folder: Governor(run_dir=...).")
        return self._checkpoints

    def _apply(self, update: Update, outcome: Outcome) -> Outcome:
        with self._updating([outcome]), _torch.without_autocast():
            peak_bytes = update.apply()
        return outcome._replace(peak_bytes=max(peak_bytes, outcome.peak_bytes))

    def _apply_with_closure(
        self, update: Update, batch: Batch, loss_function: Callable[[Any], Any]
    ) -> Outcome:
        outcomes: list[Outcome] = []

        def closure() -> Any:
            with self._engine.limit.lifted():
                outcomes.append(self._engine.compute(batch, loss_function, update))
            return outcomes[-1].loss

        with self._updating(outcomes):
            update.apply_with(closure)
        return outcomes[0]._replace(
            retries=sum(outcome.retries for outcome in outcomes),
            peak_bytes=max(outcome.peak_bytes for outcome in outcomes),
            spilled_bytes=max(outcome.spilled_bytes for outcome in outcomes),
        )

    @contextmanager
    def _updating(self, outcomes: list[Outcome]) -> Iterator[None]:
        """The weights may change as soon as there is an outcome."""
        if self._checkpoints:
            self._checkpoints.writer.settle()
        self._contents.is_whole = False
        try:
            with self._engine.limit.scope(self._engine.update_limit_bytes):
                yield
        except BaseException as error:
            self._contents.is_whole = not outcomes
            if outcomes and is_out_of_memory(error, refused=False):
                raise self._half_updated() from error
            raise
        self._contents.steps += 1
        self._contents.is_whole = True

    def _half_updated(self) -> HalfUpdated:
        return HalfUpdated(
            f"The optimizer failed in the middle of step {self.steps + 1}, so some weights may be "
            "updated and others not. Do not save this state: call resume(), or load your last "
            "checkpoint and make a new Governor."
        )
