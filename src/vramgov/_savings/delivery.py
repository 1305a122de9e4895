"""Takes the gradients of a weight's copies to the weight, wherever that is."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _torch, dryrun
from .._dryrun import clock
from .._memory import host_queue
from .mover import Mover, Ready

_ADDED_AT_ONCE_BYTES = 4 << 20


class GradientRoute:
    """Serves all copies of one weight in an iteration, so their gradients share one buffer.

    The graph leads from each copy to a node of the host's, and from there to the weight. Autograd
    runs that node on the host's thread, so the GPU's does not wait for the copy.
    """

    def __init__(self, parameter: Tensor, mover: Mover) -> None:
        self._delivery = _Delivery(parameter, mover)
        self._entrance = _Deliver.apply(parameter, self._delivery)

    def attach(
        self,
        fetch: Callable[[], Tensor],
        on_gradient: Callable[[], None] | None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """`fetch` gives the weight, or those `rows`. Their gradient takes this route."""
        self._delivery.copies += not _torch.in_backward()
        copy: Tensor = _Fetch.apply(self._entrance, fetch, self._delivery, on_gradient, [rows])
        return copy


class _Delivery:
    def __init__(self, parameter: Tensor, mover: Mover) -> None:
        self.parameter, self._mover = parameter, mover
        self._device = _torch.true_device(parameter)  # as the graph has it
        self._sent: dict[int, tuple[Tensor, Ready]] = {}  # in each backward pass under way
        self._backlog_bytes = 0
        self.copies = 0  # that forward passes have made

    def send(self, gradient: Tensor) -> Tensor | None:
        """Returns what autograd is to carry itself."""
        if not self._mover.is_lower(self.parameter):
            return gradient.to(self._device)
        backward_pass = _torch.backward_pass_id()
        if backward_pass in self._sent:
            self._sent[backward_pass] = self._add(gradient, *self._sent[backward_pass])
        else:
            lower = self._new_buffer()
            self._sent[backward_pass] = lower, self._mover.send(gradient, lower)
        return None

    def send_rows(self, rows: Tensor, gradient: Tensor) -> None:
        values = gradient.cpu()  # which waits for the last users of a new buffer
        lower, sent = self._sent.get(backward_pass := _torch.backward_pass_id(), (None, None))
        if sent is not None:
            sent.synchronize()
        with _torch.unobserved():
            lower = self._new_buffer().zero_() if lower is None else lower
            self._sent[backward_pass] = lower.index_add_(0, rows, values), sent

    def receive(self, carried: Tensor | None, accumulator: Any) -> Tensor | None:
        parameter, device = self.parameter, _torch.true_device(self.parameter)
        total, ready = self._sent.pop(_torch.backward_pass_id(), (None, None))
        if ready is not None:
            with clock.beside(0) if dryrun.active() else nullcontext():  # the GPU's thread goes on
                ready.synchronize()
        if total is not None:
            self._mover.backlog.add(-self._backlog_bytes)
        if parameter.grad is not None:  # to which autograd is about to add
            host_queue.wait_for(parameter.grad)
        if carried is not None:
            carried = carried.to(device)
            total = carried if total is None else total.to(device) + carried
        if total is None or device == self._device:
            return total
        # The weight has moved since the forward pass, and the graph leads to its old place.
        total = total.to(device)
        torch.autograd.backward(parameter, total, create_graph=total.requires_grad)
        _torch.skip_hooks_of(accumulator, parameter)
        return None

    def _new_buffer(self) -> Tensor:
        mover, parameter = self._mover, self.parameter
        is_extra = mover.on_gpu and parameter.grad is not None
        if is_extra:
            mover.backlog.wait(mover.backlog.window_bytes)
        mover.gradient_room_bytes -= parameter.nbytes * (parameter.grad is None)
        if (
            lower := mover.try_lower_like(parameter, spare_bytes=mover.gradient_room_bytes)
        ) is None:
            mover.backlog.wait(0)
            lower = mover.lower_like(parameter)
        # A tied weight's sum waits for its other gradients, so the host's thread cannot clear it.
        self._backlog_bytes = lower.nbytes * (is_extra and self.copies < 2)
        mover.backlog.add(self._backlog_bytes)
        return lower

    def _add(self, gradient: Tensor, lower: Tensor, sent: Ready) -> tuple[Tensor, Ready]:
        mover, ready = self._mover, None
        with _torch.unobserved():
            if not mover.on_gpu:
                return lower.add_(gradient), None
            # In the order of the buffer, whose parts the host would otherwise gather too early.
            order = _torch.memory_order(lower)
            dense, gradient = _torch.data_of(lower).permute(order), gradient.permute(order)
            rows = max(_ADDED_AT_ONCE_BYTES * len(dense) // dense.nbytes, 1)
            for start in range(0, len(dense), rows):
                part = dense[start : start + rows]
                total, fetched = mover.fetch(part, sent)
                mover.wait(fetched)
                ready = mover.send(total.add_(gradient[start : start + rows]), part)
        return lower, ready


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, delivery: _Delivery) -> Tensor:
        context.delivery = delivery
        context.set_materialize_grads(False)
        with _torch.unobserved():
            return parameter.new_empty_strided(parameter.shape, [0] * parameter.ndim)

    @staticmethod
    def backward(context: Any, carried: Tensor | None) -> Any:
        return context.delivery.receive(carried, context.next_functions[0][0]), None


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, entrance: Tensor, fetch: Any, *parts: Any) -> Any:
        context.device, context.parts = entrance.device, parts
        return fetch()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        delivery, on_gradient, (rows,) = context.parts
        parameter, carried = delivery.parameter, None
        if gradient.requires_grad or gradient.layout is not torch.strided:
            carried = gradient.to(context.device)
        elif rows is None:
            carried = delivery.send(gradient.to(parameter.dtype))
            if on_gradient:
                on_gradient()
        elif _torch.is_offloaded(parameter):
            delivery.send_rows(rows, gradient)
        else:
            carried = gradient.to(context.device)
        if rows is not None and carried is not None:
            carried = carried.new_zeros(parameter.shape).index_add(0, rows, carried)
        return carried, None, None, None, None
