"""Charges the CPU's work on large offloaded tensors without doing it.

Their values mean nothing on the dry-run GPU, and the pages would take RAM that this machine may not
have. Kernels are replaced, since autograd adds up gradients beneath every mode.
"""

import ctypes
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _core

LARGEST_REAL_BYTES = 1 << 20  # as for copies
_IN_PLACE = (
    *("zero_", "fill_.Scalar", "clamp_", "clamp_min_", "clamp_max_", "nan_to_num_"),
    *("lerp_.Scalar", "normal_", "uniform_"),
)
# Their kernels cannot be called with a Python number, but their forms with `out` can.
_ARITHMETIC = ("add", "sub", "mul", "div")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
Kernel = Callable[..., Any]


@cache
def install() -> torch.library.Library:
    kernels: dict[str, Kernel] = {name: _around(name, _write) for name in _IN_PLACE}
    for name in _ARITHMETIC:
        kernels[f"{name}_.Tensor"] = partial(_call, _write, partial(_in_place, name))
    kernels["add.Tensor"] = partial(_call, _add, _add_out_of_place)
    kernels["linalg_vector_norm"] = _around("linalg_vector_norm", _norm)
    kernels[_UNSCALE] = _around(_UNSCALE, _unscale)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is overridden
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU", with_keyset=True)
    return library


def copy(target: Tensor, source: Tensor) -> Tensor:
    """Used instead of `copy_`, whose kernel torch calls too often for it to be replaced."""
    result: Tensor = _write(Tensor.copy_, target, source)
    return result


def _around(name: str, kernel: Kernel) -> Kernel:
    real = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    return lambda keys, *args, **kwargs: kernel(partial(real, keys), *args, **kwargs)


def _call(kernel: Kernel, real: Kernel, _keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(real, *args, **kwargs)


def _in_place(name: str, target: Tensor, other: Any, **kwargs: Any) -> Any:
    return getattr(torch.ops.aten, name).out(target, other, out=target, **kwargs)


def _add_out_of_place(first: Any, second: Any, **kwargs: Any) -> Any:
    out = torch.empty(0, dtype=torch.result_type(first, second), device="cpu")
    return torch.ops.aten.add.out(first, second, out=out, **kwargs)


def _is_skipped(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and value.nbytes > LARGEST_REAL_BYTES
        and _core.LowerTier.beneath(gpu=True).contains(value.data_ptr())
    )


def _charge(*operands: Any, written: Tensor | None = None) -> None:
    for tensor in filter(_is_skipped, operands):
        start, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        _host_work()(start, size, tensor is written)


@cache
def _host_work() -> Kernel:
    return ctypes.CDLL(None).vramgov_dryrun_host_work


def _write(real: Kernel, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_skipped(target):
        return real(target, *args, **kwargs)
    _charge(target, *args, written=target)
    return target


def _add(real: Kernel, first: Any, second: Any, /, **kwargs: Any) -> Any:
    """Autograd's sum of a tied weight's gradients."""
    if not (_is_skipped(first) and _is_skipped(second) and first.shape == second.shape):
        return real(first, second, **kwargs)
    _charge(first, second)
    buffer = _core.LowerTier.beneath(gpu=True).take(first.nbytes, 0, False, 0)
    if buffer is None:
        return torch.empty_like(first)
    return torch.from_numpy(buffer).view(first.dtype).as_strided(first.shape, first.stride())


def _norm(real: Kernel, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_skipped(tensor):
        return real(tensor, *args, **kwargs)
    _charge(tensor)
    like = torch.linalg.vector_norm(torch.empty_like(tensor, device="meta"), *args, **kwargs)
    return torch.zeros_like(like, device="cpu")


def _unscale(real: Kernel, gradients: list[Tensor], /, *args: Any) -> None:
    for gradient in gradients:
        _charge(gradient, written=gradient)
    real([gradient for gradient in gradients if not _is_skipped(gradient)], *args)
