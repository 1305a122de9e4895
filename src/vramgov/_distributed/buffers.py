"""Gives every rank the first rank's buffers wherever plain DDP would."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._core import Topic
from .channel import Channel
from .data_parallel import LiftLimit
from .watchdog import Watchdog


class BufferSync:
    """DDP broadcasts before each forward pass that follows one with synchronised gradients.

    Ranks call the function different numbers of times, so each broadcast of a call is made once,
    and later calls reuse what it brought. An instance serves one run.
    """

    def __init__(self, channel: Channel, watchdog: Watchdog, lift_limit: LiftLimit) -> None:
        self._channel, self._watchdog, self._lift_limit = channel, watchdog, lift_limit
        self._received: dict[tuple[Any, int], list[Tensor]] = {}  # by model and forward pass
        #: The models whose own forward pass would have prepared an all-reduce.
        self.reducing: set[DistributedDataParallel] = set()
        # In the function's latest call:
        self._forwards: Counter[Any] = Counter()
        self._is_due: dict[Any, bool] = {}

    def broadcast_ahead(self, model: DistributedDataParallel) -> None:
        """For a model that the function is expected to call. It needs no copy of the buffers."""
        if model.require_forward_param_sync and (buffers := _torch.synced_buffers(model)):
            self._broadcast(model, buffers)
        self._received[model, 0] = []

    def begin_call(self) -> None:
        self._forwards.clear()
        self._is_due.clear()

    @_torch.not_compiled(recursive=False)
    def forward(self, model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        """In place of the model's own."""
        self._before_forward(model)
        return _torch.forward_locally(model, *args, **kwargs)

    def was_called(self, model: DistributedDataParallel) -> bool:
        return model in self._forwards

    def end(self) -> None:
        """Leaves the models as their own forward passes would have."""
        for model, is_due in self._is_due.items():
            model.require_forward_param_sync = is_due

    @_torch.not_compiled(recursive=True)
    def _before_forward(self, model: DistributedDataParallel) -> None:
        key = model, self._forwards[model]
        is_due = self._is_due.get(model, model.require_forward_param_sync)
        if is_due and self._received.get(key) != [] and (buffers := _torch.synced_buffers(model)):
            with _torch.unobserved():
                if key not in self._received:
                    copies = [buffer.clone() for buffer in buffers]
                    self._broadcast(model, copies)
                    self._received[key] = copies
                for buffer, received in zip(buffers, self._received[key], strict=True):
                    buffer.data.copy_(received)  # an earlier pass may have saved it for backward
        self._forwards[model] += 1
        self._is_due[model] = torch.is_grad_enabled() and model.require_backward_grad_sync
        if self._is_due[model]:
            self.reducing.add(model)

    def _broadcast(self, model: DistributedDataParallel, tensors: list[Tensor]) -> None:
        self._channel.exchange(Topic.buffers)
        with self._watchdog.guard("The broadcast of the buffers"), self._lift_limit():
            _torch.broadcast_like_ddp(model, tensors)
