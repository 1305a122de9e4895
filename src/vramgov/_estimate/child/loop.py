"""The steps of a job, as a plain loop runs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _torch, dryrun
from ..._core import JobOptions
from .batches import ModelInputs
from .generation import generate
from .recorder import AllocationRecorder
from .setup import DTYPES

# From the second batch on, the gradients are there already and every batch is the same.
_ACCUMULATED = 2


class TrainingLoop:
    def __init__(
        self, recorder: AllocationRecorder, model: nn.Module, job: JobOptions, batch: ModelInputs
    ) -> None:
        self._recorder = recorder
        self._model = model
        self._job = job
        self._batch = batch
        self._pass_seconds = 0.0  # the last one's
        self._scaler = torch.amp.GradScaler(
            enabled=job.autocast == "fp16" and job.dtype in ("", "fp32")
        )

    def train(self, optimizer: Optimizer | None, loss_of: Callable[[Any], Tensor]) -> None:
        for _ in range(min(self._job.accumulation, _ACCUMULATED)):
            began = _simulated_seconds()
            self._recorder.begin_pass()
            with self._autocast():
                outputs = self._model(*self._batch.args, **self._batch.kwargs)
                loss = loss_of(outputs)
            self._recorder.let_go_of(outputs)
            del outputs
            self._scaler.scale(loss).backward()
            del loss
            self._pass_seconds = _simulated_seconds() - began
        self._recorder.before_update(self._model.parameters())
        if optimizer is not None:
            if self._scaler.is_enabled():
                self._scaler.unscale_(optimizer)
            with _torch.without_function_modes():  # its values are not worth tracking
                self._scaler.step(optimizer)
            self._scaler.update()
            self._recorder.after_update(optimizer)
        self._model.zero_grad()

    def loss_on(self, loss_of: Callable[[Any], Tensor], inputs: tuple[Any, Any]) -> Tensor:
        """For a governor, which may pass a part of the batch."""
        with self._autocast():
            return loss_of(self._model(*inputs[0], **inputs[1]))

    @property
    def left_out_seconds(self) -> float:
        """The simulated time of the accumulated batches that `train` does not run."""
        return max(self._job.accumulation - _ACCUMULATED, 0) * self._pass_seconds

    def infer(self, new_tokens: int) -> None:
        self._recorder.begin_pass()
        with torch.no_grad(), self._autocast():
            if new_tokens:
                outputs = generate(self._model, self._batch, new_tokens)
            else:
                outputs = self._model(*self._batch.args, **self._batch.kwargs)
        self._recorder.let_go_of(outputs)

    def _autocast(self) -> torch.autocast:
        dtype = DTYPES.get(self._job.autocast)
        return torch.autocast("cuda", dtype, enabled=dtype is not None)


def _simulated_seconds() -> float:
    return dryrun.counters().simulated_seconds if dryrun.active() else 0.0
