"""A loss whose gradients have been made already, and are handed over in its backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core import InvalidInput

#: Gets what the loss has been multiplied by.
Deliver = Callable[[Tensor | float], None]


@dataclass(slots=True)
class _Debt:
    deliver: Deliver | None
    needs_autograd: bool = False  # something may have hooked into the graph

    def pay(self, factor: Tensor | float) -> None:
        deliver, self.deliver = self.deliver, None
        if deliver is None:
            raise InvalidInput("A governed loss allows one backward pass.")
        deliver(factor)


class _Delivery(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, debt: _Debt) -> Tensor:
        context.debt = debt
        return loss.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[None, None]:
        context.debt.pay(factor.reshape(()))
        return None, None


class Loss(Tensor):
    """It follows Python numbers that it is multiplied or divided by. Autograd would give their
    product on the card, where a factor of 1 cannot be told without waiting, and so costs a pass
    over all gradients. Any other operation gives a plain tensor, and leaves it to autograd."""

    __torch_function__ = _torch.no_torch_function
    _debt: _Debt
    _factor: float

    def __mul__(self, other: Any) -> Tensor:
        product = super().__mul__(other)
        return _marked(product, self._debt, self._factor * other) if self._keeps(other) else product

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Tensor:
        part = super().__truediv__(other)
        return _marked(part, self._debt, self._factor / other) if self._keeps(other) else part

    def _keeps(self, other: Any) -> bool:
        return type(other) in (int, float) and other != 0 and self._is_untouched()

    def _is_untouched(self) -> bool:
        return self.requires_grad and not _torch.version(self)  # `detach_` changes no version

    def backward(self, *args: Any, **kwargs: Any) -> None:
        if args or kwargs or self._debt.needs_autograd or not self._is_untouched():
            super().backward(*args, **kwargs)  # type: ignore[no-untyped-call]
        else:
            self._debt.pay(self._factor)

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        self._debt.needs_autograd = True
        return super().grad_fn

    def retain_grad(self) -> None:
        self._debt.needs_autograd = True
        super().retain_grad()

    # torch does these in another way for a subclass.
    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


# wandb and tensorboardX know a tensor by the name of its type.
Loss.__module__, Loss.__name__, Loss.__qualname__ = "torch", "Tensor", "Tensor"


def _marked(tensor: Any, debt: _Debt, factor: float) -> Tensor:
    if type(tensor) is Tensor and tensor.requires_grad:
        tensor.__class__ = Loss
        vars(tensor).update(_debt=debt, _factor=factor)
    marked: Tensor = tensor
    return marked


def owing(loss: Tensor, deliver: Deliver) -> Tensor:
    debt = _Debt(deliver)
    return _marked(_Delivery.apply(loss.detach().requires_grad_(), debt), debt, 1.0)
