"""An output layer's result, which is worked out whole only if nothing less will do."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._batch.tree import map_tensors
from ..._core import Error
from ..._trace.callers import own_operators
from .evaluation import link, whole
from .head import Head, Product
from .losses import LOSSES
from .operators import Call, Unknown, pointwise_rule
from .reductions import REDUCTIONS
from .rows import ROWS
from .terms import Formula

_RULES = ROWS | REDUCTIONS
_METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_leaf"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "size", "dim", "numel", "__len__"),
    *("is_floating_point", "is_complex", "element_size", "_version", "_base", "stride", "nbytes"),
    *("is_contiguous", "itemsize", "nelement", "ndimension", "is_inference", "is_quantized"),
}


class _Values:
    """Those of lazy logits and of all their views. Once they are real, they may be written to."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self.real: Tensor | None = None
        self._node: Any = None

    def __call__(self) -> Tensor:
        if self.real is None:
            formula = self._formula
            with _outside_inference(has_graph=True), own_operators():
                self.real = whole(formula)
            self._node = self.real.grad_fn
            for head, _ in formula.term.heads():
                head.tally.is_read |= 2 * formula.like.numel() > head.elements
        return self.real

    def require_unwritten(self) -> None:
        if self.real is not None and self.real.grad_fn is not self._node:
            raise Error(
                "Logits were changed in place and given to an autograd.Function, which vramgov's "
                "chunked loss cannot follow. Give it the result of the change, or a .clone()."
            )


class Logits(Tensor):
    """What keeps its rows apart stays lazy, and what reduces its classes runs in tiles."""

    _formula: Formula
    _values: _Values
    _make: Callable[[], Tensor]

    @staticmethod
    def of(head: Head, product: Product) -> Tensor:
        with _outside_inference(torch.is_grad_enabled()):
            formula = Formula.of(head, product)
        return _lazy(formula)

    def real_values(self) -> Tensor:
        return self._make()

    @classmethod
    @_torch.not_compiled(recursive=True)
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        with _torch.without_subclasses():
            is_real = (
                bool(args) and isinstance(args[0], Logits) and args[0]._values.real is not None
            )
            if name in _METADATA and not is_real:
                return func(*args, **kwargs)
            try:
                return _lazily(Call(func, name, args, kwargs))
            except Unknown:
                pass
        args, kwargs = map_tensors(Logits, Logits.real_values, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @_torch.not_compiled(recursive=True)
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(
            Logits, lambda logits: logits.real_values().detach(), (args, kwargs)
        )
        return func(*args, **kwargs or {})


@contextmanager
def _outside_inference(has_graph: bool) -> Iterator[None]:
    """A formula may outlive the mode, and its tensors then be saved for a backward pass."""
    with torch.inference_mode(False), torch.set_grad_enabled(has_graph):
        yield


def _lazily(call: Call) -> Any:
    rule = LOSSES.get(call.function) or _RULES.get(call.name) or pointwise_rule(call.name)
    lazy = [value for value in call.values if isinstance(value, Logits)]
    is_known = rule and lazy and "out" not in call.kwargs and not _torch.in_autograd_function()
    if not is_known or _torch.is_transformed() or any(it._values.real is not None for it in lazy):
        raise Unknown

    def formula_of(value: Any) -> Any:
        return value._formula if isinstance(value, Logits) else value

    assert rule is not None
    kwargs = {name: formula_of(value) for name, value in call.kwargs.items()}
    with _outside_inference(torch.is_grad_enabled()), own_operators():
        result = rule(call._replace(args=tuple(map(formula_of, call.args)), kwargs=kwargs))
    if type(result) not in (Formula, tuple):
        return result
    first, has_graph = lazy[0], torch.is_grad_enabled()
    rest = call._replace(args=(None, *call.args[1:]))

    @cache
    def real_views(make: Callable[[], Tensor]) -> Any:
        with _outside_inference(has_graph):
            return rest.on(make())

    def wrap(part: Any, index: int | None = None) -> Any:
        if not isinstance(part, Formula):
            return part
        if same := [logits for logits in lazy if logits._formula is part]:
            return same[0]
        if _torch.storage_id(part.like) != _torch.storage_id(first._formula.like):
            return _lazy(part)
        # A view follows writes to its parent, and a copy must not.
        return _lazy(part, first._values, partial(_part, real_views, first._make, index))

    if isinstance(result, Formula):
        return wrap(result)
    return tuple(wrap(part, index) for index, part in enumerate(result))


def _part(views: Callable[[Any], Any], make: Callable[[], Tensor], index: int | None) -> Any:
    return views(make) if index is None else views(make)[index]


def _lazy(formula: Formula, values: _Values | None = None, make: Any = None) -> Tensor:
    logits = _torch.wrapper_tensor(Logits, formula.like, formula.device)
    logits._formula, logits._values = formula, values or _Values(formula)
    logits._make = make or logits._values
    return link(formula, logits, partial(_check, weakref.ref(logits._values)))


def _check(values: "weakref.ref[_Values]") -> None:
    if alive := values():
        alive.require_unwritten()
