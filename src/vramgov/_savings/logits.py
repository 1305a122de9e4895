"""An output layer's result that is worked out only if something other than its loss needs it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _torch
from .._batch.tree import map_tensors
from .chunked_loss import can_be_eager, chunked_cross_entropy, plain_gradients

_LEAST_CLASSES = 1024
_METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_leaf"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "size", "dim", "numel", "__len__"),
    *("is_floating_point", "is_complex", "element_size", "_version", "_base"),
}
_RESHAPES = {"view", "reshape", "flatten", "contiguous"}
_CASTS = {"float", "double", "to"}
_POINTWISE = {*_CASTS, "tanh", "div", "mul", "__truediv__", "__mul__", "__rmul__"}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


def output_layers(model: nn.Module) -> set[nn.Module]:
    """Wide linear layers, less those that a later one seems to go on from."""
    found, later_widths = set[nn.Module](), set()
    for layer in reversed([*model.modules()]):
        if type(layer) is nn.Linear:
            is_wide = layer.out_features >= max(_LEAST_CLASSES, 2 * layer.in_features)
            if is_wide and layer.out_features not in later_widths:
                found.add(layer)
            later_widths.add(layer.in_features)
    return found


class Head:
    """One call of an output layer, which all the `Logits` that come of it share."""

    def __init__(self, layer: nn.Module, fetch: Callable[[Any], Any], hidden: Tensor) -> None:
        self.weights: list[Any] = [
            dict.get(_torch.tensor_tables(layer)[0], key) for key in ("weight", "bias")
        ]
        self.fetch = fetch
        self.device_type = hidden.device.type
        self.dtype = hidden.dtype
        if torch.is_autocast_enabled(self.device_type) and hidden.dtype != torch.float64:
            self.dtype = torch.get_autocast_dtype(self.device_type)
        self.is_read = False
        self.is_spent = False  # a backward pass has freed its graph
        self.loss_bytes = 0  # what the whole loss would have taken
        self.is_eager = False
        self.eager_weight_bytes = self.eager_row_bytes = 0  # of an eager loss's gradients
        self.is_widened = False  # for the loss
        self.on_result: Callable[[Tensor], None] = lambda result: None
        self._versions = self._read_versions()
        self._kept: list[Any] | None = None

    def _read_versions(self) -> list[int]:
        return [_torch.version(weight) for weight in self.weights if weight is not None]

    @property
    def has_graph(self) -> bool:
        return not self.is_spent and self._read_versions() == self._versions

    def outlive_the_step(self, keep: Callable[[Tensor], Tensor]) -> None:
        """Logits that are read after the optimizer's step must come from the weights before it."""
        self._kept = [
            keep(weight) if weight.requires_grad else weight
            for weight in self.weights
            if weight is not None
        ]

    def compute(self, hidden: Tensor) -> Tensor:
        is_live = self.has_graph or (self._kept is None and self.is_spent)
        if not is_live and self._kept is None:
            raise RuntimeError(
                "The output layer's weights changed before its logits were read, and vramgov works "
                "logits out only when they are. Read them first, for example with .clone()."
            )
        sources = [
            weight
            for weight in (self.weights if is_live else self._kept or ())
            if weight is not None
        ]
        weights = [self.fetch(weight).to(self.dtype) for weight in sources]
        with torch.autocast(self.device_type, enabled=False):
            logits = F.linear(hidden.to(self.dtype), *weights)
        self.on_result(logits)
        return logits


class Logits(Tensor):
    """Reshapes and casts stay lazy, and cross-entropy runs in chunks. All else gets real values."""

    _head: Head
    _hidden: Tensor  # with the same rows
    _pointwise: tuple[Callable[[Tensor], Tensor], ...]
    _is_transposed: bool  # it has its classes second, as cross-entropy takes them
    _make: Callable[[], Tensor]
    _real: Tensor | None

    @staticmethod
    def of(head: Head, hidden: Tensor) -> Tensor:
        like = torch.empty(
            *hidden.shape[:-1], len(head.weights[0]), dtype=head.dtype, device="meta"
        )
        return _lazy(head, hidden, (), False, like, lambda: head.compute(hidden))

    def real_values(self) -> Tensor:
        if self._real is None:
            self._head.is_read = True
            with torch.inference_mode(False), torch.set_grad_enabled(self._head.has_graph):
                self._real = self._make()
        return self._real

    @classmethod
    @_torch.not_compiled(recursive=True)
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        with _torch.without_subclasses():
            if (func.__self__.__name__ if name == "__get__" else name) in _METADATA:
                return func(*args, **kwargs)
            first = args[0] if args else None
            if isinstance(first, Logits) and not first._head.is_read and first._head.has_graph:
                result = (
                    first._lazily(name, func, args[1:], kwargs) if torch.is_grad_enabled() else None
                )
                if result is not None:
                    return result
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

    def _lazily(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func is F.cross_entropy:
            return self._loss(_CROSS_ENTROPY.bind(self, *args, **kwargs).arguments)
        has_tensors = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        hidden, pointwise, is_transposed = self._hidden, self._pointwise, self._is_transposed
        like = torch.empty(self.shape, dtype=self.dtype, device="meta")

        def apply(tensor: Tensor) -> Any:
            return func(tensor, *args, **kwargs)

        if name in _POINTWISE and not has_tensors:
            sample = apply(torch.empty(0, dtype=self.dtype, device=self.device))
            if sample.device != self.device or not sample.is_floating_point():
                return None
            if name in _CASTS and sample.dtype == self.dtype:
                return self
            apply.saves_result = name == "tanh"  # type: ignore[attr-defined]
            like, pointwise = like.to(sample.dtype), (*pointwise, apply)
        elif name in ("add", "__add__") and self._is_bias(args, kwargs):
            bias = args[0].flatten().clone()
            like = like.to(torch.promote_types(self.dtype, bias.dtype))
            pointwise = (*pointwise, lambda logits: logits + bias)
        elif name in ("transpose", "permute") and self.ndim == 3 and not is_transposed:
            if apply(torch.empty(0, 1, 2)).shape != (0, 2, 1):
                return None
            like, is_transposed = apply(like), True
        elif is_transposed:
            return None
        elif name in _RESHAPES and (like := apply(like)).dtype == self.dtype:
            if like.shape[-1] != self.shape[-1]:
                return None
            hidden = hidden.reshape(*like.shape[:-1], hidden.shape[-1])
        elif name == "__getitem__" and _spares_classes(args[0], self.ndim):
            hidden = apply(hidden)
            like = like.new_empty(*hidden.shape[:-1], self.shape[-1])
        else:
            return None
        head, is_copy = self._head, name in _POINTWISE or has_tensors

        def make() -> Any:
            """A view follows writes to its parent, and a copy must not."""
            if not is_copy:
                return apply(self.real_values())
            logits = _finish(pointwise, head.compute(hidden))
            return logits.mT if is_transposed else logits

        return _lazy(head, hidden, pointwise, is_transposed, like, make)

    def _is_bias(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """A fixed one, as BART adds."""
        if kwargs or self._is_transposed or len(args) != 1 or type(args[0]) is not Tensor:
            return False
        bias = args[0]
        is_row = 0 < bias.ndim <= self.ndim and bias.numel() == bias.shape[-1] == self.shape[-1]
        is_fixed = bias.is_floating_point() and not bias.requires_grad
        return bool(is_row and is_fixed and bias.device == self.device)

    def _loss(self, arguments: dict[str, Any]) -> Tensor | None:
        del arguments["input"]
        target = arguments.pop("target")
        is_legacy = any(arguments.pop(key, None) is not None for key in ("size_average", "reduce"))
        has_classes_second = self._is_transposed or self.ndim == 2
        if is_legacy or not has_classes_second or target.shape != self._hidden.shape[:-1]:
            return None
        if arguments.get("reduction", "mean") not in ("mean", "sum", "none") or not target.numel():
            return None
        head, finish = self._head, partial(_finish, self._pointwise)
        weight, bias = map(head.fetch, head.weights)
        if is_eager := can_be_eager(head.dtype, arguments):
            trained_elements = weight.numel() * weight.requires_grad
            head.eager_weight_bytes += trained_elements * max(weight.itemsize, 4)
            head.eager_row_bytes += self._hidden.nbytes
        is_eager &= head.is_eager
        loss = chunked_cross_entropy(
            self._hidden, weight, bias, head.dtype, finish, target, arguments, is_eager
        )
        # Its logarithms, their gradient and that of the logits, and what `tanh` saves.
        tensors = 2 + sum(getattr(step, "saves_result", False) for step in self._pointwise)
        # On a GPU, autocast widens the logarithms and not the logits.
        last_bytes = (self if self.is_cuda else loss).element_size()
        head.loss_bytes += (tensors * loss.element_size() + last_bytes) * self.numel()
        head.is_widened |= loss.dtype != head.dtype
        head.on_result(loss)
        return loss


def _spares_classes(index: Any, dimensions: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, list | bool) for part in parts) or parts[-1] is None:
        return False
    is_mask = [
        isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) for part in parts
    ]
    used = sum(
        part.ndim if mask else part is not None for part, mask in zip(parts, is_mask, strict=True)
    )
    if used < dimensions and not any(part is Ellipsis for part in parts):
        return True
    return isinstance(parts[-1], slice) and parts[-1] == slice(None)


def _lazy(
    head: Head, hidden: Tensor, pointwise: Any, is_transposed: bool, like: Tensor, make: Any
) -> Tensor:
    logits = _torch.wrapper_tensor(Logits, like.shape, like.dtype, hidden.device)
    logits._head, logits._hidden, logits._pointwise = head, hidden, pointwise
    logits._is_transposed, logits._make, logits._real = is_transposed, make, None
    sources = hidden, *head.weights
    result: Tensor = _Link.apply(lambda: logits, head, pointwise, is_transposed, *sources)
    return result


def _finish(pointwise: Any, logits: Tensor) -> Tensor:
    for step in pointwise:
        logits = step(logits)
    return logits


class _Link(torch.autograd.Function):
    """Gives lazy logits a gradient where torch does not ask them, as in another Function."""

    @staticmethod
    def forward(context: Any, logits: Any, head: Head, *rest: Any) -> Any:
        context.parts = head.dtype, *rest
        return logits()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        dtype, pointwise, is_transposed, *sources = context.parts

        def logits_of(*tensors: Tensor) -> Tensor:
            logits = F.linear(*(tensor.to(gradient.device, dtype) for tensor in tensors))
            return _finish(pointwise, logits.mT if is_transposed else logits)

        return *[None] * 4, *plain_gradients(logits_of, sources, gradient)
