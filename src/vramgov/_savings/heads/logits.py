"""An output layer's result, which is worked out whole only if nothing less will do."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._batch.tree import map_tensors
from .evaluation import link, reduce
from .head import Head, Product
from .lazy import LazyTensor
from .losses import LOSSES
from .operators import Call, Unknown, only_reads, pointwise_rule, require, write_rule
from .reductions import REDUCTIONS
from .rows import ROWS
from .terms import Formula
from .values import Values, own_work

_RULES = ROWS | REDUCTIONS
METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_leaf"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "size", "dim", "numel", "__len__"),
    *("is_floating_point", "is_complex", "element_size", "_version", "_base", "stride", "nbytes"),
    *("is_contiguous", "itemsize", "nelement", "ndimension", "is_inference", "is_quantized"),
    *("get_device", "is_xpu", "is_mps", "is_xla", "is_mkldnn", "is_conj", "is_neg", "is_signed"),
}


class Logits(LazyTensor):
    """What keeps its rows apart stays lazy, and what reduces its classes runs in tiles."""

    _formula: Formula
    _values: Values
    _values_version: int  # for which the formula holds
    _make: Callable[[], Tensor]

    @staticmethod
    def of(head: Head, product: Product) -> Tensor:
        with own_work(torch.is_grad_enabled()):
            formula = Formula.of(head, product)
        with _torch.without_subclasses():
            return _lazy(formula)

    def real_values(self) -> Tensor:
        return self._make()

    @property
    def _is_lazy(self) -> bool:
        return self._values.real is None and self._values_version == self._values.version

    def _values_to_read(self) -> Tensor:
        """A small view does not need the rest."""
        elements = max(head.elements for head, _ in self._formula.term.heads())
        if not self._is_lazy or not 0 < 2 * self._formula.like.numel() <= elements:
            return self.real_values()
        with own_work(torch.is_grad_enabled()):
            values: Tensor = reduce(self._formula)
        return values

    def _write(self, formula: Formula) -> None:
        """Not one that autograd does not see, which would leave the gradient as it was."""
        has_graph = self._values.formula.term.needs_gradient
        require(has_graph == formula.term.needs_gradient and not self._values.origin())
        self._values.write(formula)
        self._follow(formula)

    def _follow(self, formula: Formula) -> None:
        self._formula, self._values_version = formula, self._values.version
        link(formula, self, partial(_check, weakref.ref(self._values), self._values_version))

    @classmethod
    @_torch.not_compiled(recursive=True)
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        with _torch.without_subclasses():
            is_real = (
                bool(args) and isinstance(args[0], Logits) and args[0]._values.real is not None
            )
            if name in METADATA and not is_real:
                return func(*args, **kwargs)
            call = Call(func, name, args, kwargs)
            may_be_lazy = not (_torch.in_autograd_function() or _torch.is_transformed())
            with suppress(Unknown):
                require(may_be_lazy)
                return _lazily(call)
            values_of = (
                Logits._values_to_read if may_be_lazy and only_reads(call) else Logits.real_values
            )
        args, kwargs = map_tensors(Logits, values_of, (args, kwargs))
        return func(*args, **kwargs)


def name_of(function: Any) -> str:
    """Or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _lazily(call: Call) -> Any:
    write = write_rule(call.name)
    rule = write or LOSSES.get(call.function) or _RULES.get(call.name) or pointwise_rule(call.name)
    lazy = [value for value in call.values if isinstance(value, Logits)]
    require(rule and lazy and "out" not in call.kwargs)
    require(all(it._is_lazy and it._formula.axis < it.ndim for it in lazy))

    def formula_of(value: Any) -> Any:
        return value._formula if isinstance(value, Logits) else value

    assert rule is not None
    kwargs = {"dim" if key == "axis" else key: formula_of(it) for key, it in call.kwargs.items()}
    with own_work(torch.is_grad_enabled()):
        result = rule(call._replace(args=tuple(map(formula_of, call.args)), kwargs=kwargs))
    if write:
        lazy[0]._write(result)
        return None if call.name == "__setitem__" else lazy[0]
    if type(result) not in (Formula, tuple):
        return result
    first, has_graph = lazy[0], torch.is_grad_enabled()
    rest = call._replace(args=(None, *call.args[1:]))

    @cache
    def real_views(make: Callable[[], Tensor]) -> Any:
        with own_work(has_graph):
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


def _lazy(formula: Formula, values: Values | None = None, make: Any = None) -> Tensor:
    heads = [head for head, _ in formula.term.heads() if not head.is_detached]
    if heads and not formula.term.needs_gradient:
        # It takes a copy of the weights, which must be smaller than the logits.
        require(all(head.rows >= head.width for head in heads))
        with own_work(has_graph=False):
            formula = formula.without_graph()
        values, make = Values(formula, values), None
    logits = _torch.wrapper_tensor(Logits, formula.like, formula.device)
    logits._values = values or Values(formula)
    logits._make = make or logits._values
    logits._follow(formula)
    return logits


def _check(values: "weakref.ref[Values]", version: int) -> None:
    if alive := values():
        alive.require_unwritten(version)
