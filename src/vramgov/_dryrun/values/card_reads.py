"""Answers a job on a `Card`, which waits for each read as on a real GPU."""

from typing import Any

import torch
from torch import Tensor

from ..._torch import modes
from ..._torch.layout import layout_of
from .arrivals import in_stream_order
from .calls import DeferredCall
from .contents import Doubt, Operand, StandIn, contents_of, is_known, is_real, on_the_host
from .reads import SMALL_BYTES, Reads

_MOST_COPIED_BYTES = 256 << 20  # of large integer tensors, which may be quantised weights
_MOST_ZEROS = 1 << 26


class CardReads(Reads):
    def __init__(self) -> None:
        self._real_item = modes.cuda_kernel("aten::_local_scalar_dense")
        self._real_nonzero = modes.cuda_kernel("aten::nonzero")
        super().__init__()

    @property
    def stand_in(self) -> StandIn:
        return _zeros

    def seed(self) -> int:
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        return hash((generator.initial_seed(), generator.get_offset()))

    def snapshot(self, on_host: Tensor) -> Tensor | Operand:
        if on_host.layout is not torch.strided:
            return self._copy(on_host)
        is_kept = on_host.nbytes <= SMALL_BYTES or (
            is_worth_following(on_host) and self._copied_bytes() < _MOST_COPIED_BYTES
        )
        if is_kept and (values := in_stream_order(on_host)) is not None:
            return self._copy(values)
        return Operand(None, layout_of(on_host), _zeros)

    def read(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        with on_the_host():
            call = DeferredCall(func, args, kwargs, self)
            if not call.is_known:
                return result
            result = call.run()
        if isinstance(result, str) and result.startswith("tensor("):
            values, comma, dtype = result[:-1].partition(", dtype=")
            return f"{values}, device='{args[0].device}'{comma}{dtype})"
        return result

    def _item(self, tensor: Tensor) -> Any:
        with modes.without_function_modes():
            number = self._real_item(tensor)
            value = true_value(tensor)
            if value is None:
                return number
            with on_the_host():
                return value.item()

    def _nonzero(self, mask: Tensor) -> Any:
        with modes.without_function_modes():
            if is_known(contents_of(mask)) and mask.numel() <= _MOST_ZEROS:
                return self._sized(torch.nonzero, mask)
            return self._real_nonzero(mask)

    def _counted(self, source: Tensor, doubt: Doubt) -> None:
        if source.numel():
            self._real_item(source.new_empty((), dtype=torch.int32))


def true_value(tensor: Tensor) -> Tensor | None:
    if not is_known(contents := contents_of(tensor)):
        return None
    with on_the_host():
        return Operand(contents, layout_of(tensor), _zeros).value()


def is_worth_following(tensor: Tensor) -> bool:
    """Large tensors of floats or bytes are weights, their state or activations."""
    return tensor.nbytes <= SMALL_BYTES or not (
        is_real(tensor.dtype) or tensor.dtype in (torch.uint8, torch.int8)
    )


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if torch.Size(shape).numel() > _MOST_ZEROS:
        raise RuntimeError(f"a {dtype} tensor of shape {shape} is too large for the dry-run GPU")
    return torch.zeros((), dtype=dtype).expand(shape)
