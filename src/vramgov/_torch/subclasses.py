"""Tensor subclasses: those that add attributes to a tensor, and wrappers around other tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .modes import Schema, unobserved
from .tensors import set_data


def is_wrapper(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def unwrap_tensor(wrapper: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Tensor]]:
    """Its inner tensors by name, and what makes a wrapper like it around others."""
    names, context = wrapper.__tensor_flatten__()
    with unobserved():
        kind, shape, stride = type(wrapper), wrapper.shape, wrapper.stride()

    def rewrap(inner: dict[str, Any]) -> Tensor:
        made: Tensor = kind.__tensor_unflatten__(inner, context, shape, stride)
        return made

    return {name: getattr(wrapper, name) for name in names}, rewrap


def dispatch_to(wrapper: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
    """Whatever the classes of the other operands."""
    return type(wrapper).__torch_dispatch__(schema.op, (type(wrapper),), args, kwargs)


def set_wrapper_device(wrapper: Tensor, device: torch.device) -> None:
    """Where it says that it is. Its inner tensors stay."""
    with unobserved():
        like = Tensor._make_wrapper_subclass(
            type(wrapper), wrapper.shape, wrapper.stride(), dtype=wrapper.dtype, device=device
        )
        set_data(wrapper, like)


def as_subclass(kind: type[Tensor], tensor: Tensor, attributes: dict[str, Any]) -> Tensor:
    """An alias that needs no gradient. No code of the class runs."""
    alias = Tensor._make_subclass(kind, tensor, False)
    alias.__dict__ = attributes
    return alias
