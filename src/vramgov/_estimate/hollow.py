"""Builds a model on the CPU without the RAM or the time that its weights would take."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import InvalidInput

# Smaller tensors are real, since a model may compute tables from them or branch on them.
LEAST_HOLLOW_ELEMENTS = 1 << 15
MOST_MODULES = 200_000
_MAP_NORESERVE = 0x4000  # or the kernel refuses a tensor that is larger than RAM
_MAKERS = {"empty", "zeros", "ones", "rand", "randn"}
_COPIERS = {"clone", "to", "float", "half", "bfloat16", "empty_like", "zeros_like"}
_FILLS = {
    *("normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_", "copy_"),
    *("mul_", "div_", "add_", "sub_", "clamp_", "erfinv_"),
}
_SCALINGS = {"mul", "div", "__mul__", "__rmul__", "__truediv__"}


def hollow(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take no RAM until they are written."""
    elements = torch.Size(shape).numel()
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    pages = mmap.mmap(-1, max(elements, 1) * dtype.itemsize, flags)
    return torch.frombuffer(pages, dtype=dtype)[:elements].view(shape).detach()


def is_large(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and value.numel() >= LEAST_HOLLOW_ELEMENTS
        and value.is_floating_point()
        and value.layout is torch.strided
    )


class _HollowMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _MAKERS:
            shape = kwargs.get("size", args[0] if len(args) == 1 else args)
            shape = torch.Size(shape if isinstance(shape, Sequence) else [shape])
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            if not isinstance(dtype, torch.dtype):  # Python's own, such as bool
                dtype = torch.empty(0, dtype=dtype).dtype
            on_cpu = torch.device(kwargs.get("device") or "cpu").type == "cpu"
            if on_cpu and dtype.is_floating_point and shape.numel() >= LEAST_HOLLOW_ELEMENTS:
                return hollow(shape, dtype).requires_grad_(kwargs.get("requires_grad", False))
        elif name in _FILLS or name in _COPIERS or name in _SCALINGS:
            first = args[0] if args else kwargs.get("tensor")
            if first is not None and is_large(first) and first.is_cpu:
                if name in _FILLS:
                    return first
                if name in _COPIERS or isinstance(args[-1], int | float):
                    return _same_shape(func, first, args[1:], kwargs)
        return func(*args, **kwargs)


def _same_shape(func: Any, source: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
    small = source.new_empty([1] * source.dim())
    sample = func(small, *args, **kwargs)
    if sample is small:
        return source
    return hollow(source.shape, sample.dtype) if sample.is_cpu else func(source, *args, **kwargs)


@contextmanager
def building() -> Iterator[None]:
    modules = 0

    def count(*_: object) -> None:
        nonlocal modules
        if (modules := modules + 1) > MOST_MODULES:
            raise InvalidInput(f"the model has over {MOST_MODULES:,} modules. Check its config.")

    def leave(tensor: Tensor, *_: object, **__: object) -> Tensor:
        return tensor

    # These two would read what they have just written, or make a matrix of their own.
    with (
        mock.patch.object(nn.init, "orthogonal_", leave),
        mock.patch.object(nn.init, _torch.TRUNCATED_NORMAL, leave),
        nn.modules.module.register_module_module_registration_hook(count),
        _HollowMode(),
    ):
        yield
