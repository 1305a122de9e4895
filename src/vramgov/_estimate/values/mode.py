"""Tracks a job's tensors. Where values are unknown, it takes the path with more memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._dryrun.values.calls import DeferredCall
from ..._dryrun.values.contents import (
    DROPPED,
    MOST_ELEMENTS,
    Doubt,
    is_on_device,
    is_real,
    remember,
    set_contents,
)
from ..._dryrun.values.mode import Values, any_unknown, starts_unknown
from ..._dryrun.values.rules import Rule
from .reads import EstimatedReads

_LEAST_UNFILLED = 1 << 15


class EstimatedValues(Values):
    reads: EstimatedReads

    def __init__(self) -> None:
        super().__init__(EstimatedReads())
        self.on_convolution: Callable[[int], None] = lambda size_bytes: None
        self.fills_downloads = True  # with stand-ins, which would make a checkpoint take RAM

    def _special(self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        reads = self.reads
        if rule is Rule.INTEGER and is_on_device(args[0]):
            return reads.integer(func, args[0])
        if rule is Rule.SUPPRESSION and is_on_device(args[0]):
            reads.doubt(Doubt.COMPARED)
            kept = torch.arange(len(args[0]), device=args[0].device)
            remember(kept, partial(torch.arange, len(kept)), Doubt.COMPARED)
            return kept
        if rule is Rule.GATHER and isinstance(args[0], Tensor):  # the fake group goes by shapes
            args = (args[0].view(-1), args[1].reshape(-1), *args[2:])
        elif rule is Rule.EMBEDDING and func is torch.nn.functional.embedding:
            reads.check_indices(args[0], len(args[1]))

        result = super()._special(rule, func, args, kwargs)
        if rule is Rule.GATHER and is_on_device(args[1]) and args[1].numel():
            whole, own = args[:2]
            parts = whole if isinstance(whole, list) else [whole.view(-1, *own.shape)]
            for part in parts:
                self._write(Tensor.copy_, (part, own), {}, Rule.COPY)
        elif rule is Rule.CONVOLUTION and result.is_cuda:
            operands = filter(is_on_device, (*args[:2], *kwargs.values(), result))
            self.on_convolution(
                sum(operand.numel() for operand in operands) * result.element_size()
            )
        return result

    def _has_room_for(self, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
        if not is_real(tensor.dtype) or tensor.numel() <= MOST_ELEMENTS:
            return True
        if not any_unknown(args, kwargs):
            set_contents(tensor, DROPPED)
        return False

    def _remember(self, tensor: Tensor, call: DeferredCall, part: int | None, rule: Rule) -> None:
        if rule is Rule.COMPARE and tensor.numel() > 1 and call.reads_unknown_reals:
            remember(tensor, partial(torch.ones, ()), Doubt.COMPARED)
        else:
            super()._remember(tensor, call, part, rule)

    def _write_to_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        DeferredCall(func, (None, *args[1:]), kwargs, self.reads).run(args[0])

    def _download(self, result: Tensor, source: Tensor) -> None:
        if (
            not self.fills_downloads
            and source.numel() > _LEAST_UNFILLED
            and starts_unknown([source])
        ):
            return
        if source.numel() <= MOST_ELEMENTS:
            result.data.copy_(self.reads.read(torch.as_tensor, source))
        elif not starts_unknown([source]):
            self.reads.branch(Doubt.UNKNOWN)
