"""An `autograd.Function` may keep tensors as attributes of its context, where no saved-tensor hook
sees them. This saves them as `save_for_backward` would, and has them back for its `backward`."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .parts import take_apart
from .storage import can_move, is_weight_copy


def save_attributes(context: Any, weights: Container[int]) -> None:
    """Its weights, wherever it has them, and its large activations. `weights` are the storages of
    those that are on the device and may leave it."""
    hooks = _torch.saved_tensor_hooks()
    pack, unpack = hooks or (lambda tensor: tensor,) * 2
    activations = {id(tensor) for tensor in _activations_on(context)} if hooks else set()

    def is_wanted(tensor: Tensor) -> bool:
        if is_weight_copy(tensor) or _torch.memory_id(tensor) in weights:
            return not tensor.requires_grad
        return id(tensor) in activations

    holding = {name: it for name, it in vars(context).items() if take_apart(it, is_wanted)[0]}
    if not holding:
        return
    tensors, build = take_apart(holding, is_wanted)
    histories = [None if tensor.grad_fn is None else _Zeros.apply(tensor) for tensor in tensors]
    packed = [pack(_alias_of(tensor, _torch.memory_id(tensor) in weights)) for tensor in tensors]
    # The hook may keep a checkpoint's inputs alive, so it must go with what it has packed.
    saved: list[Callable[[], Tensor]] = [partial(unpack, item) for item in packed]
    for name in holding:
        delattr(context, name)
    _torch.around_function_backward(context, _restorer(saved, histories, build))


def _activations_on(context: Any) -> Iterator[Tensor]:
    for value in vars(context).values():
        for item in value if type(value) in (tuple, list) else (value,):
            if type(item) is Tensor and can_move(item, item.device):
                yield item


def _alias_of(tensor: Tensor, stays: bool) -> Tensor:
    """With a version of its own, since autograd would not have noticed a write."""
    with _torch.unobserved():
        alias = _torch.data_of(tensor)
        if stays:  # hooks leave a parameter where it is, and it does not follow the weight
            alias = nn.Parameter(alias, requires_grad=False)
            alias.vramgov_is_internal = True  # type: ignore[attr-defined]
    return alias


def _restorer(
    saved: list[Callable[[], Tensor]],
    histories: list[Tensor | None],
    build: Callable[[list[Tensor]], dict[str, Any]],
) -> Callable[[Any], Any]:
    @contextmanager
    def restored(context: Any) -> Iterator[None]:
        if not saved:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True the first time."
            )
        attributes = build(
            [
                unpack() + zeros if zeros is not None and torch.is_grad_enabled() else unpack()
                for unpack, zeros in zip(saved, histories, strict=True)
            ]
        )
        vars(context).update(attributes)
        try:
            yield
        finally:
            for name in attributes:
                vars(context).pop(name, None)
            if not _torch.keeps_graph():
                saved.clear()

    return restored


class _Zeros(torch.autograd.Function):
    """They take no memory, and keep a tensor's place in the graph for a second derivative."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        with _torch.unobserved():
            return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient
