"""The operators that run in host memory on offloaded tensors: those of clipping, of a scaler and of
loading weights. Each takes less time there than the bus would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from . import host_queue
from .fetching import before_write, call_on_device, in_host_memory

Function = Callable[..., Any]

_IN_PLACE = {"zero_", "fill_", "mul_", "div_", "add_", "sub_", "clamp_", "lerp_"}
_FOR_ONE_TENSOR: dict[str, Function] = {
    "norm": torch.linalg.vector_norm,
    **{name: getattr(Tensor, name) for name in ("copy_", *_IN_PLACE)},
}
# The CPU adds squares up one after another, which loses digits in long rows.
_ROW_ELEMENTS = 1024
_ROWS_AT_ONCE = 4096


def route_for(func: Function) -> Function | None:
    name = getattr(func, "__name__", "")
    if name.startswith("_foreach_"):
        return _for_each
    return _in_place if name in _IN_PLACE else _OTHERS.get(name)


def _in_place(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    others = [value for value in (*args[1:], *kwargs.values()) if isinstance(value, Tensor)]
    are_near = all(
        _torch.is_offloaded(other) or not (other.ndim or other.requires_grad) for other in others
    )
    if not (args and _torch.is_offloaded(args[0]) and are_near):
        return call_on_device(func, args, kwargs)

    def on_host(value: Any) -> Any:
        if _torch.is_offloaded(value):
            host_queue.wait_for(value)
            return value
        return value.cpu() if isinstance(value, Tensor) else value

    target, rest = args[0], [*map(on_host, args[1:])]
    options = {key: on_host(value) for key, value in kwargs.items()}
    # As a clip is, below its threshold.
    if func.__name__ == "mul_" and not target.requires_grad and _is_one(rest):
        return target
    before_write(target)
    with _torch.without_subclasses():
        return func(target, *rest, **options)


def _is_one(operands: list[Any]) -> bool:
    return len(operands) == 1 and not getattr(operands[0], "ndim", 0) and bool(operands[0] == 1)


def _copy(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """It has arrived when this returns, since the host may use it next."""
    target, source = args[0], args[1] if len(args) > 1 else kwargs["src"]
    if not (_torch.has_plain_dispatch(target) and _torch.has_plain_dispatch(source)):
        return call_on_device(func, args, kwargs)
    host_queue.wait_for(source)
    before_write(target)
    with _torch.without_subclasses():
        return func(target, source)


def _norm(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("x", "ord"), args, strict=False)) | kwargs
    tensor, order, dtype = given.pop("x", None), given.pop("ord", 2), given.pop("dtype", None)
    is_usual = len(args) <= 2 and not given and order != 0 and _torch.is_offloaded(tensor)
    if not (is_usual and tensor.is_floating_point() and _torch.is_dense(tensor) and tensor.numel()):
        return call_on_device(func, args, kwargs)
    if tensor.requires_grad and torch.is_grad_enabled():
        return call_on_device(func, args, kwargs)
    values, norm = in_host_memory(tensor), torch.linalg.vector_norm
    flat = values.permute(_torch.memory_order(values)).flatten()
    whole = len(flat) - len(flat) % _ROW_ELEMENTS
    parts = *flat[:whole].view(-1, _ROW_ELEMENTS).split(_ROWS_AT_ONCE), flat[None, whole:]
    wide = torch.promote_types(dtype or values.dtype, torch.float32)
    rows = torch.cat([norm(part, order, dim=1, dtype=wide) for part in parts if part.numel()])
    return norm(rows.double(), order).to(tensor.reported_device, dtype or values.dtype)


def _unscale(func: Function, args: Any, kwargs: dict[str, Any]) -> None:
    gradients, found_inf, inverse_scale = args
    away = [*filter(_torch.is_offloaded, gradients)]
    if here := [gradient for gradient in gradients if not _torch.is_offloaded(gradient)]:
        func(here, found_inf, inverse_scale)
    for gradient in away:
        before_write(gradient)
    found_on_host = torch.zeros_like(found_inf, device="cpu")
    with _torch.without_subclasses():
        func(away, found_on_host, inverse_scale.cpu())
    if found_on_host.item():
        found_inf.fill_(1)


def _for_each(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Offloaded tensors go one at a time, so that they are never all on the device."""
    if not args or type(args[0]) not in (list, tuple):
        return call_on_device(func, args, kwargs)
    name, count = func.__name__.removeprefix("_foreach_"), len(args[0])
    alone = _FOR_ONE_TENSOR.get(name)

    def is_listed(value: Any) -> bool:
        return type(value) in (list, tuple) or (
            isinstance(value, Tensor) and value.shape == (count,) and name.startswith("addc")
        )

    def picked(places: list[int]) -> list[Any]:
        return [
            (value[places] if isinstance(value, Tensor) else [value[at] for at in places])
            if is_listed(value)
            else value
            for value in args
        ]

    lists = [value for value in args if type(value) in (list, tuple)]
    is_away = [any(map(_torch.is_offloaded, row)) for row in zip(*lists, strict=True)]
    results: dict[int, Any] = {}
    if here := [at for at in range(count) if not is_away[at]]:
        results.update(zip(here, call_on_device(func, picked(here), kwargs) or (), strict=False))
    for at in filter(is_away.__getitem__, range(count)):
        if alone:
            results[at] = alone(*(it[at] if is_listed(it) else it for it in args), **kwargs)
        else:
            results[at] = (call_on_device(func, picked([at]), kwargs) or (None,))[0]
    return args[0] if name.endswith("_") else tuple(results[at] for at in range(count))


_OTHERS: dict[str, Function] = {
    "copy_": _copy,
    "linalg_vector_norm": _norm,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
