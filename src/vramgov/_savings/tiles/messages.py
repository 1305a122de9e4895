"""Message passing a few features at a time: a gather, pointwise functions, and a scattered sum.

A graph's messages are many times its nodes' size, and no module's input has a row for each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _core, _torch
from ..._batch.tree import map_tensors, tensors_in
from ..heads.lazy import LazyTensor
from ..heads.logits import METADATA, name_of
from ..heads.operators import Call, Step, pointwise, pointwise_rule
from .operator_tiles import OperatorTiles, is_plain
from .run import TileFunction, Tiling, run_in_tiles

_GATHERS = {torch.index_select, Tensor.index_select, Tensor.__getitem__}
_SUMS = {"scatter_add", "scatter_add_", "index_add", "index_add_"}
_INDEX_TYPES = torch.int64, torch.int32
_FACTORIES = "new_zeros", "new_ones", "new_full", "new_empty"
#: Messages are at least so many times as large as each real tensor that they come from.
_LEAST_GROWTH = 4
_MOST_DEPTH = 32


@dataclass(eq=False, frozen=True)
class _Formula(TileFunction):
    """It holds for any slice of the last dimension. Its tensors are copies that nothing changes."""

    step: Callable[..., Tensor]
    inputs: tuple["_Formula | Tensor", ...]
    depth: int = 0

    def tensors(self) -> list[Tensor]:
        return [node for node in self._nodes({}).values() if isinstance(node, Tensor)]

    def _nodes(self, found: dict[int, "_Formula | Tensor"]) -> dict[int, "_Formula | Tensor"]:
        """Each after its inputs."""
        for node in (node for node in self.inputs if id(node) not in found):
            found |= node._nodes(found) if isinstance(node, _Formula) else {id(node): node}
        found[id(self)] = self
        return found

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        given, values = iter(tensors), dict[int, Tensor]()
        for key, node in self._nodes({}).items():
            if isinstance(node, Tensor):
                values[key] = next(given)
            else:
                values[key] = node.step(*(values[id(source)] for source in node.inputs))
        return [values[id(self)]]


def has_edges(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call has a list of indices that is much longer than its rows of features."""
    tensors = [tensor for tensor in tensors_in((args, kwargs)) if is_plain(tensor) and tensor.ndim]
    rows = [it.shape[:-1].numel() for it in tensors if it.is_floating_point() and it.ndim in (2, 3)]
    lengths = [max(it.shape) for it in tensors if it.dtype in _INDEX_TYPES and it.ndim <= 2]
    return bool(rows and lengths) and max(lengths) >= _LEAST_GROWTH * min(rows)


class MessageTiles(OperatorTiles):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gather = _gather_of(func, args) if func in _GATHERS and not kwargs else None
        if gather is None or not self.applies():
            return func(*args, **kwargs or {})
        nodes, dim, index = gather
        size_bytes = nodes.nbytes // nodes.shape[dim] * len(index)
        # The gathered and the weighted ones, and their gradients.
        if not (tiles := self.count_tiles(4 * size_bytes, 6 * nodes.nbytes)):
            return func(*args)
        step = Step(Call(func, "", args, {}), nodes.device)
        formula = _Formula(step, (nodes.clone(), index.clone()))
        return Messages.of(formula, nodes.shape[-1], tiles, self)

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _real(super().call(forward, *args, **kwargs))


def _gather_of(func: Any, args: Any) -> tuple[Tensor, int, Tensor] | None:
    nodes, dim, index = (args[0], 0, args[1]) if func is Tensor.__getitem__ else args
    if not (is_plain(nodes) and is_plain(index) and type(dim) is int and nodes.numel()):
        return None
    is_usual = nodes.is_floating_point() and index.dtype in _INDEX_TYPES
    if not (is_usual and index.ndim == 1 and _is_before_last(dim, nodes.ndim)):
        return None
    is_long = len(index) >= _LEAST_GROWTH * nodes.shape[dim]
    return (nodes, dim, index) if is_long and nodes.shape[-1] >= 2 * _LEAST_GROWTH else None


def _is_before_last(dim: int, ndim: int) -> bool:
    return -ndim <= dim < ndim - 1 and dim != -1


class Messages(LazyTensor):
    """They are worked out whole only for a function that is neither pointwise nor their sum."""

    _formula: _Formula
    _tiles: int
    _mode: MessageTiles
    _real: Tensor | None
    _has_graph: bool

    @staticmethod
    def of(formula: _Formula, features: int, tiles: int, mode: MessageTiles) -> Tensor:
        tensors = formula.tensors()
        with torch.no_grad():
            (empty,) = formula([it[..., :0] if _has_features(it) else it for it in tensors])
        like = torch.empty(*empty.shape[:-1], features, dtype=empty.dtype, device="meta")
        messages = _torch.wrapper_tensor(Messages, like, empty.device)
        messages._formula, messages._tiles, messages._mode = formula, tiles, mode
        messages._real, messages._has_graph = None, torch.is_grad_enabled()
        if not (messages._has_graph and like.is_floating_point()):
            return messages
        with _torch.without_subclasses():
            linked: Tensor = _Link.apply(messages, formula, *tensors)
        return linked

    def real_values(self) -> Tensor:
        if self._real is None:
            with torch.set_grad_enabled(self._has_graph):
                (self._real,) = self._formula(self._formula.tensors())
        return self._real

    @classmethod
    @_torch.not_compiled(recursive=True)
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, name_of(func), args, kwargs or {})
        lazy = [value for value in call.values if isinstance(value, Messages)]
        if lazy and all(it._real is None for it in lazy):
            with _torch.without_subclasses():
                if call.name in METADATA:
                    return func(*args, **call.kwargs)
                if len(lazy) == 1 and _takes_only_shape(call):
                    like = torch.empty((), dtype=lazy[0].dtype, device=lazy[0].device)
                    shaped = like.expand(lazy[0].shape)
                    args, kwargs = map_tensors(Messages, lambda _: shaped, (args, call.kwargs))
                    return func(*args, **kwargs)
                rule = _sum if call.name in _SUMS else _pointwise
                if lazy[0]._mode.applies() and (result := rule(call, lazy[0])) is not None:
                    return result
        args, kwargs = _real((args, call.kwargs))
        return func(*args, **kwargs)


def _real(value: Any) -> Any:
    return map_tensors(Messages, Messages.real_values, value)


def _takes_only_shape(call: Call) -> bool:
    is_first = bool(call.args) and isinstance(call.args[0], Messages)
    return call.name in (_FACTORIES if is_first else ("expand_as", "view_as", "type_as"))


def _has_features(tensor: Tensor) -> bool:
    """Of a formula's tensors. The others are indices, or the same for all features."""
    return tensor.is_floating_point() and tensor.ndim > 0 and tensor.shape[-1] > 1


def _pointwise(call: Call, first: Messages) -> Tensor | None:
    if pointwise_rule(call.name) is not pointwise or "out" in call.kwargs:
        return None
    tensors = [value for value in call.values if isinstance(value, Tensor)]
    if call.kwargs.get("inplace") or not all(_can_join(tensor, first) for tensor in tensors):
        return None
    inputs = tuple(it._formula if isinstance(it, Messages) else it.clone() for it in tensors)
    depth = 1 + max(node.depth for node in inputs if isinstance(node, _Formula))
    formula = _Formula(Step(call, first.device), inputs, depth)
    if depth > _MOST_DEPTH:
        return None
    return Messages.of(formula, first.shape[-1], first._tiles, first._mode)


def _can_join(tensor: Tensor, messages: Messages) -> bool:
    if isinstance(tensor, Messages):
        return tensor.shape == messages.shape
    if not is_plain(tensor) or _LEAST_GROWTH * tensor.numel() > messages.numel():
        return False
    features = tensor.shape[-1] if tensor.ndim else 1
    return features == 1 or (features == messages.shape[-1] and tensor.is_floating_point())


def _sum(call: Call, messages: Messages) -> Tensor | None:
    if call.kwargs or len(call.args) != 4 or call.args[3] is not messages:
        return None
    totals, dim, index, _ = call.args
    if not (is_plain(totals) and is_plain(index) and type(dim) is int):
        return None
    features, is_spread = messages.shape[-1], call.name.startswith("scatter")
    is_alike = (totals.dtype, totals.shape[-1:]) == (messages.dtype, (features,))
    if not (is_alike and totals.is_floating_point() and _is_before_last(dim, messages.ndim)):
        return None
    if is_spread and (index.shape != messages.shape or index.stride(-1)):
        return None
    if is_spread:  # without the dimensions along which it is only expanded
        index = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    step = partial(_scatter, totals.shape[:-1], dim, is_spread)
    formula = _Formula(step, (messages._formula, index.clone()))
    tensors = formula.tensors()
    axes = [it.ndim - 1 if _has_features(it) else None for it in tensors]
    sizes = _core.tile_sizes(features, -(-features // messages._tiles))
    (sums,) = run_in_tiles(formula, tensors, Tiling(sizes, axes, [totals.ndim - 1]))
    added: Tensor = totals.add_(sums) if call.name.endswith("_") else totals + sums
    return added


def _scatter(shape: torch.Size, dim: int, is_spread: bool, tile: Tensor, index: Tensor) -> Tensor:
    totals = tile.new_zeros(*shape, tile.shape[-1])
    if is_spread:
        return totals.scatter_add_(dim, index.expand_as(tile), tile)
    return totals.index_add_(dim, index, tile)


class _Link(torch.autograd.Function):
    """Gives messages a gradient where torch does not ask them, as in another Function."""

    @staticmethod
    def forward(context: Any, messages: Tensor, formula: _Formula, *tensors: Tensor) -> Tensor:
        context.formula = formula
        context.mark_dirty(messages)
        return messages

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        is_differentiable = torch.is_grad_enabled()
        with torch.enable_grad():  # along the direct paths only
            aliases = [tensor.view_as(tensor) for tensor in context.formula.tensors()]
            values = context.formula(aliases)
        wanted = [alias for alias in aliases if alias.requires_grad]
        found = iter(
            torch.autograd.grad(
                values, wanted, gradient, create_graph=is_differentiable, allow_unused=True
            )
        )
        return None, None, *(next(found) if alias.requires_grad else None for alias in aliases)
