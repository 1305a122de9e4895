"""One call of `step` or `map`, and the running of one piece of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core, _torch
from .._batch.tree import Tree
from .._core import Error, InvalidInput
from .._memory import Memory
from .._memory.limit import Limit
from .._memory.transfers import to_device
from .._savings.manager import SavingsManager
from .._signals import interruptible
from .._state.forward_state import ForwardState
from .._telemetry.oom_report.reporter import OomReporter
from .._telemetry.telemetry import Telemetry
from .gradients import Gradients

_AS_IT_IS = nullcontext()
_NO_SHAPE = _core.Shape(0, 0, False)


@dataclass(frozen=True)
class Rig:
    """What a governor runs its jobs on."""

    model: nn.Module
    device: torch.device
    memory: Memory
    limit: Limit
    state: ForwardState
    gradients: Gradients
    scaler: torch.amp.GradScaler | None
    savings: SavingsManager
    telemetry: Telemetry
    oom_reporter: OomReporter

    @cached_property
    def on_card(self) -> bool:
        """torch makes a device's `type` anew each time, and slowly."""
        return self.device.type == "cuda"

    def place(self, leaves: Sequence[Any], copy: bool) -> list[Any]:
        return [
            to_device(leaf, self.device, copy) if isinstance(leaf, Tensor) else leaf
            for leaf in leaves
        ]

    def without_autocast(self) -> AbstractContextManager[Any]:
        kind = "cuda" if self.on_card else "cpu"
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _AS_IT_IS


@dataclass
class Habits:
    """What has been seen of one function."""

    writes_batch: bool | None = None  # unknown until it has run
    draws_outside_torch: bool | None = None  # from Python's or numpy's generator
    leaves_known: bool = False


@dataclass(slots=True)
class Job:
    rig: Rig
    function: Callable[[Any], Any]
    training: bool
    controller: _core.Controller
    habits: Habits
    peak_bytes: int = 0
    peak_spilled_bytes: int = 0
    # Where the job is, in case it runs out of memory there.
    phase: str = "forward pass"
    samples: int = 0
    shape: _core.Shape = _NO_SHAPE
    spoiled_batch: bool = False

    def enter(
        self, phase: str, samples: int = 0, elements: int = 0, accumulating: bool = False
    ) -> None:
        self.phase, self.samples = phase, samples
        self.shape = _core.Shape(samples, elements, accumulating and self.training)
        self.restart_peak()

    def measure(self) -> None:
        """Teaches the controller what the piece that has just run needed."""
        peak_bytes = self.rig.memory.usage().peak_bytes
        self.controller.succeeded(self.shape, peak_bytes - self.rig.gradients.widened_bytes)

    def restart_peak(self) -> None:
        memory = self.rig.memory
        usage = memory.usage()
        self.peak_bytes = max(self.peak_bytes, usage.peak_bytes)
        self.peak_spilled_bytes = max(self.peak_spilled_bytes, usage.peak_spilled_bytes)
        memory.restart_peak()

    def forward(
        self,
        tree: Tree,
        leaves: Sequence[Any],
        within: Callable[[Sequence[Any]], AbstractContextManager[Any]] | None = None,
    ) -> Any:
        """In training, returns the loss and the extra values."""
        habits = self.habits
        placed = self.rig.place(leaves, copy=habits.writes_batch is not False)
        versions = [(one, _torch.version(one)) for one in placed if isinstance(one, Tensor)]
        try:
            with within(placed) if within else _AS_IT_IS, interruptible():
                output = self.function(tree.build(placed))
        finally:
            for one, version in versions:
                if _torch.version(one) != version:
                    habits.writes_batch = True
                    self.spoiled_batch |= any(one is leaf for leaf in leaves)
            torch.clear_autocast_cache()  # it holds casts of the weights, and their graph
        habits.writes_batch = bool(habits.writes_batch)
        return read_loss(output) if self.training else output

    def backward(self, loss: Tensor, weight: float | Tensor = 1.0, scaled: bool = True) -> None:
        self.phase = "backward pass"
        if not self.habits.leaves_known:
            self.rig.gradients.find_foreign(loss)
            self.habits.leaves_known = True
        if scaled and self.rig.scaler is not None:
            is_whole = not isinstance(weight, Tensor) and weight == 1
            loss, weight = self.rig.scaler.scale(loss if is_whole else loss * weight), 1.0
        # The host waits for offloaded gradients, and must not keep kernels from being launched.
        executor = self.rig.savings.executor
        with_threads = self.rig.on_card and executor is not None and executor.has_weights_away
        with self.rig.without_autocast(), interruptible():
            _torch.weighted_backward(loss, weight, with_threads)

    def undo(self) -> None:
        if parallel := self.rig.gradients.parallel:
            parallel.abandon()
        if self.training:
            self.rig.gradients.clear()
        self.rig.state.restore()

    def check_batch_is_intact(self) -> None:
        if self.spoiled_batch:
            raise Error(
                "The function changed the batch in place for the first time, in a try that must be "
                "run again. Nothing was learned from the batch; later ones are copied first."
            )


def read_loss(output: Any) -> tuple[Tensor, Any]:
    loss, extras = output, None
    if isinstance(output, (tuple, list)) and len(output) > 1:
        loss, extras = output[0], output[1] if len(output) == 2 else tuple(output[1:])
    if not isinstance(loss, Tensor):
        hint = " Did you leave out the labels?" if loss is None else ""
        raise InvalidInput(
            "The loss function must return a scalar tensor, or (loss, extras), but its loss is of "
            f"type {type(loss).__name__}.{hint}"
        )
    if loss.numel() != 1:
        raise InvalidInput(
            f"The loss must be a scalar, but it has shape {tuple(loss.shape)}. Reduce it with "
            ".mean() or .sum()."
        )
    if not loss.requires_grad:
        raise InvalidInput(
            "The loss does not depend on any trainable parameter: it was detached, was computed "
            "under no_grad, or the model is frozen."
        )
    if extras is not None:
        _require_tensors(Tree(extras, "extras"))
    return loss, extras


def _require_tensors(extras: Tree) -> None:
    """Better now than at the first split, which may come hours into the run."""
    for i, leaf in enumerate(extras.leaves):
        if isinstance(leaf, (int, float, list, tuple)):
            raise InvalidInput(
                f"The loss function's {extras.name(i)} is a {type(leaf).__name__}. Return the "
                "tensor itself, without .item() or .tolist(), so that pieces can be combined."
            )
