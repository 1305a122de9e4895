"""A governor in a loop that a framework owns: it makes the gradients, and the framework does the
rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._arguments import read_policy, read_split
from .._batch import Batch
from .._core import DoesNotFit, InvalidInput
from .._savings.mover import Mover
from .._update import Update
from ..governor import Governor, StepResult
from ..policy import Policy, read_budget

OPTIONS = ("budget", "policy", "split", "savings", "run_dir")
Gradients = dict[Tensor, Tensor]


def check_options(options: dict[str, Any]) -> None:
    """Now, and not when training begins."""
    if unknown := sorted(options.keys() - OPTIONS):
        raise InvalidInput(
            f"{unknown[0]} is not an option here: there are {', '.join(OPTIONS)}. The framework "
            "keeps its own schedule, clipping and checkpoints."
        )
    read_budget(options.get("budget"))
    read_policy(options.get("policy") or Policy())
    read_split(options.get("split", "auto"))


def unsupported(engine: str) -> InvalidInput:
    return InvalidInput(
        f"vramgov does not support {engine}. It works on one device, and with "
        "DistributedDataParallel under torchrun. `vramgov run` can still cap such a job's memory."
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


class _Delivery(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, deliver: Callable[[Tensor], None]) -> Tensor:
        context.deliver = deliver
        return loss.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[None, None]:
        if (deliver := vars(context).pop("deliver", None)) is None:
            raise InvalidInput("A governed loss allows one backward pass.")
        deliver(factor)
        return None, None


class Guest(Governor):
    _keeps_checkpoints = False  # those and the signals are the framework's

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        scaler: torch.amp.GradScaler | None,
        options: dict[str, Any],
    ) -> None:
        self._hooks: list[Any] = []
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        super().__init__(model, optimizer, scaler=scaler, **options)
        self._rig.gradients.are_lent = True
        if team := self._rig.gradients.team:
            team.weighs = False
        if optimizer is not None:
            self._update = _Lent(self._rig, optimizer, None)
            self._hooks = self._update.watch()
        self.last_run: tuple[list[int], str] = [], ""  # the pieces and the note
        self._work_bytes = 0  # the last peak, without what had accumulated
        self._figures: dict[str, float] = {}
        self._mover: Mover | None = None

    def loss(self, batch: Any, function: Callable[[Any], Any]) -> tuple[Tensor, Any]:
        """The batch's loss and extras. The gradients are made now, and the loss's backward pass
        adds them to those that are there, times whatever the loss has been multiplied by."""
        team = self._rig.gradients.team
        earlier = self._take_gradients()
        syncs = team is not None and team.is_asked_to_sync
        if team is not None:
            team.defers = not syncs or bool(earlier)
        try:
            result = self._step_beside(earlier, batch, function)
            fresh = self._take_gradients()
        finally:
            for one in self._rig.gradients.parameters:
                one.grad = earlier[one].to(one.device) if one in earlier else None
        self._note(result)
        scaler = self._rig.scaler
        scale = scaler.scale(torch.ones((), device=self.device)) if scaler else None
        must_reduce = syncs and bool(earlier)

        def deliver(factor: Tensor) -> None:
            _add(fresh, factor.reshape(()) if scale is None else factor.reshape(()) / scale)
            if team is not None and must_reduce:
                team.average()

        return _Delivery.apply(result.loss.detach().requires_grad_(), deliver), result.extras

    def _map(self, batch: Batch, function: Callable[[Any], Any]) -> Any:
        outcome = self._evaluate(batch, function)
        self.last_run = outcome.pieces, outcome.note
        return outcome.output

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        """For a call that is to leave no gradient, and no change in buffers or generators."""
        rig = self._rig
        with torch.no_grad(), rig.gradients.team.apart() if rig.gradients.team else nullcontext():
            rig.state.save()
            try:
                yield
            finally:
                rig.state.restore()

    def drop_gradients(self) -> None:
        self._rig.gradients.clear()

    def _take_gradients(self) -> Gradients:
        taken = {}
        for one in self._rig.gradients.parameters:
            if (gradient := one.grad) is not None:
                taken[one], one.grad = gradient, None
        return taken

    def _step_beside(self, earlier: Gradients, batch: Any, function: Any) -> StepResult:
        """What has accumulated waits apart, where a try that is undone cannot spoil it."""
        held_bytes = sum(one.nbytes for one in earlier.values() if not one.is_sparse)
        if earlier and self._work_bytes + held_bytes > 0.9 * self._engine.room.calm_bytes:
            held_bytes = self._send_away(earlier)
        try:
            result = self.step(batch, function)
        except DoesNotFit:
            if not held_bytes:
                raise
            held_bytes = self._send_away(earlier)
            result = self.step(batch, function)
        self._work_bytes = result.peak_bytes - held_bytes
        return result

    def _send_away(self, gradients: Gradients) -> int:
        mover = self._mover = self._mover or Mover(self.device)
        for key, one in gradients.items():
            if not (one.is_sparse or mover.is_lower(one)):
                gradients[key] = mover.send(one)[0]
        mover.synchronize()
        return 0

    def _note(self, result: StepResult) -> None:
        self.last_run = result.pieces, result.note
        before = self._figures
        self._figures = {
            "vramgov/micro_batch": max(result.pieces),
            "vramgov/pieces": len(result.pieces),
            "vramgov/retries": before.get("vramgov/retries", 0) + result.retries,
            "vramgov/savings": int(self._rig.steering.saver is not None),
            "vramgov/peak_gib": round(result.peak_bytes / 2**30, 3),
        }

    def figures(self) -> dict[str, float]:
        """For a framework's loggers. Retries count from the start."""
        return dict(self._figures)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().close()


@torch.no_grad()
def _add(fresh: Gradients, factor: Tensor) -> None:
    """The sum lives where the fresh one does, which is where the plan wants it."""
    for device in {one.device for one in fresh.values()}:
        if device.type != "cpu" or float(factor) != 1:
            here = [one for one in fresh.values() if one.device == device]
            _torch.scale_each(here, factor.to(device))
    pairs = [(one, key.grad) for key, one in fresh.items() if key.grad is not None]
    if pairs:
        _torch.add_each(*map(list, zip(*pairs, strict=True)))
    while fresh:
        parameter, total = fresh.popitem()
        parameter.grad = total
