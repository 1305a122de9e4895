"""A governor in a loop that a framework owns: it makes the gradients, and the framework does the
rest."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._arguments import read_policy, read_split
from .._batch.batch import Batch, Cut
from .._core import InvalidInput, Parking
from .._engine.step import Outcome
from .._engine.stepper import StepResult
from .._engine.update import Update
from .._savings.host_budget import read_host_budget
from ..governor import Governor
from ..policy import Policy, read_budget
from .accumulated import Accumulated, deliver
from .loss import owing

OPTIONS = ("budget", "host_budget", "spill_dir", "policy", "split", "savings", "run_dir")


def check_options(options: dict[str, Any]) -> None:
    """Now, and not when training begins."""
    if unknown := sorted(options.keys() - OPTIONS):
        raise InvalidInput(
            f"{unknown[0]} is not an option here: there are {', '.join(OPTIONS)}. The framework "
            "keeps its own schedule, clipping and checkpoints."
        )
    read_budget(options.get("budget"))
    read_host_budget(options.get("host_budget"), options.get("spill_dir"))
    read_policy(options.get("policy") or Policy())
    read_split(options.get("split", "auto"))


def unsupported(engine: str) -> InvalidInput:
    return InvalidInput(
        f"vramgov's adapters do not support {engine}. They work on one device, and with "
        "DistributedDataParallel under torchrun; vramgov.Governor also takes FSDP2 in a loop of "
        "your own. `vramgov run` can still cap such a job's memory."
    )


class _Lent(Update):
    """It secures the memory for a step that the framework takes."""

    def watch(self) -> list[Any]:
        self.needs_closure = False
        states = [0]

        def before(optimizer: Optimizer, *_: object) -> None:
            states[0] = len(optimizer.state)
            self._rig.memory.restart_peak()

        def after(*_: object) -> None:
            self.learn(states[0])

        return [
            self._optimizer.register_step_pre_hook(before),
            self._optimizer.register_step_post_hook(after),
        ]

    def apply(self) -> int:
        return 0


class Guest(Governor):
    _keeps_checkpoints = False  # those and the signals are the framework's

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        scaler: torch.amp.GradScaler | None,
        options: dict[str, Any],
        is_opaque: bool = False,
    ) -> None:
        self._hooks: list[Any] = []
        if isinstance(model, nn.DataParallel):
            raise unsupported("DataParallel")
        if any(map(_torch.is_fully_sharded, model.modules())):
            raise unsupported("FSDP")
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # beneath a framework's wrapper
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        super().__init__(model, optimizer, scaler=scaler, **options)
        self._rig.gradients.are_lent = True
        if optimizer is not None:
            self._update = _Lent(self._rig, optimizer, None)
            self._hooks = self._update.watch()
        watch = weakref.WeakMethod(self._watch)  # so that one that is dropped lifts its limit
        self._stepper.watch = lambda *run: cast(Any, watch())(*run)
        self._is_opaque = is_opaque
        self._accumulated = Accumulated(self._engine)
        self._cuts: Callable[[], list[Cut]] = list
        # Since the figures were last asked for: micro-batches, pieces and whether with savings.
        self._seen: set[tuple[int, int, bool]] = set()
        self._peak_bytes = 0
        # Of the last batch:
        self.rows: list[Sequence[int]] = []  # in each piece
        self.is_split = False
        self.obstacle = ""

    @property
    def pieces_begun(self) -> int:
        """In the try that is running."""
        return len(self._cuts())

    def loss(self, batch: Any, function: Callable[[Any], Any]) -> tuple[Tensor, Any]:
        """The batch's loss and extras. The gradients are made now, and the loss's backward pass
        adds them to those that are there, times whatever the loss has been multiplied by."""
        parallel = self._rig.gradients.parallel
        earlier = self._accumulated.take()
        syncs = parallel is not None and parallel.is_asked_to_sync
        if parallel is not None:
            parallel.defers = not syncs or bool(earlier)
        must_reduce = syncs and bool(earlier)
        result, fresh = self._accumulated.beside(earlier, partial(self.step, batch, function))
        self._count(result)
        scaler = self._rig.scaler
        scale = scaler.scale(torch.ones((), device=self.device)) if scaler else None

        def hand_over(factor: Tensor | float) -> None:
            deliver(fresh, factor if scale is None else factor / scale)
            if parallel is not None and must_reduce:
                parallel.average()

        return owing(result.loss, hand_over), result.extras

    def _watch(self, run: Callable[[], Outcome], batch: Batch) -> Outcome:
        batch.is_opaque, self._cuts = self._is_opaque, lambda: batch.handed_out
        try:
            outcome = run()
        finally:
            self._cuts = list
        self.is_split, self.obstacle = outcome.is_split, outcome.obstacle
        self.rows = (
            [cut.rows for cut in batch.handed_out] if self.is_split else [range(batch.samples)]
        )
        return outcome

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        """For a call that is to leave no gradient, and no change in buffers or generators."""
        rig = self._rig
        with (
            torch.no_grad(),
            rig.gradients.parallel.apart() if rig.gradients.parallel else nullcontext(),
        ):
            rig.state.save()
            try:
                yield
            finally:
                rig.state.restore()

    @property
    def allocated_bytes(self) -> int:
        return self._rig.memory.usage().allocated_bytes

    def is_crowded(self, first_bytes: int) -> bool:
        """By the outputs of an evaluation that began with so many allocated."""
        return Parking.outputs_must_leave(self.allocated_bytes, first_bytes, self._engine.room)

    def drop_gradients(self) -> None:
        self._rig.gradients.clear()

    def _count(self, result: StepResult) -> None:
        self._seen.add((max(result.pieces), len(result.pieces), bool(self._rig.savings.executor)))
        self._peak_bytes = max(self._peak_bytes, result.peak_bytes)

    def figures(self) -> dict[str, float]:
        """For a framework's loggers: the extremes since it last asked, and all events so far."""
        figures: dict[str, float] = {}
        if self._seen:
            sizes, pieces, savings = zip(*self._seen, strict=True)
            figures = {
                "vramgov/micro_batch": min(sizes),
                "vramgov/pieces": max(pieces),
                "vramgov/savings": int(any(savings)),
                "vramgov/peak_gib": round(self._peak_bytes / 2**30, 3),
            }
        self._seen, self._peak_bytes = set(), 0
        events = self._rig.telemetry.events
        return figures | {"vramgov/retries": events["retry"], "vramgov/waits": events["wait"]}

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().close()
