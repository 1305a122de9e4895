"""What one call of the user's function has done."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _core
from .._batch.tree import Tree
from .calls import OperatorCall, Refusal, View, as_view, counts_up, literal_values, numbers
from .libraries import NARROW_OPERATORS

_SHAPE_OPTIONS = {"size", "stride", "repeats", "N", "dtype", "layout", "memory_format"}
_TF32_EPSILON = 2.0**-10


class Read(NamedTuple):
    """Python has taken a number from a tensor."""

    call: OperatorCall
    after: int  # so many of the trace's calls
    value: Any
    # Whether the value depends on the batch or on a draw. A micro-batch is given the whole's.
    is_forced: bool
    # For an any() or all() of learned values, which are not known: what it was taken over. The
    # value is assumed, and each micro-batch must confirm it.
    vote: View | None = None


class Listing:
    """In a result, it stands for a list of the batch's that the function has handed back."""

    __slots__ = ("leaf",)

    def __init__(self, leaf: int) -> None:
        self.leaf = leaf


class ModuleCall(NamedTuple):
    module: nn.Module
    nth: int  # among this module's returns
    start: int  # so many of the trace's calls came before it
    end: int


@dataclass
class Trace:
    samples: int
    calls: list[OperatorCall] = field(default_factory=list)
    leaves: dict[View, int] = field(default_factory=dict)  # the batch's tensors, by leaf
    trained: set[int] = field(default_factory=set)  # storages
    unknown: set[int] = field(default_factory=set)  # storages that no replay can compute
    reads: list[Read] = field(default_factory=list)
    module_calls: list[ModuleCall] = field(default_factory=list)  # as they returned
    api_calls: list[int] = field(default_factory=list)  # see core/split/outline.h
    api_sizes: list[int] = field(default_factory=list)
    attention_calls: set[int] = field(default_factory=set)  # among those; their draws are dropout
    batch_leaves: list[Any] = field(default_factory=list)
    # Of the result:
    outputs: list[View] = field(default_factory=list)  # in training, the loss comes first
    template: Tree = field(default_factory=lambda: Tree(None, "output"))  # `Tensor` for each
    written_leaves: tuple[int, ...] = ()
    # Of the state that it has changed:
    kept: list[View] = field(default_factory=list)
    changes: dict[str, int] = field(default_factory=dict)

    def for_core(self, axes: Sequence[int | None] | None = None) -> _core.Trace:
        """Its operators are those of `operator_calls`. `axes` says where each leaf has the
        samples, if it has any and that is not its first dimension."""
        placed = {view: axes[leaf] if axes else 0 for view, leaf in self.leaves.items()}
        batch = {view: axis for view, axis in placed.items() if view.sizes and axis is not None}
        return _core.Trace(
            self.samples,
            list(map(_describe, batch)),
            list(self.trained),
            [_describe_call(self.calls[index]) for index in self.operator_calls],
            list(map(_describe, self.outputs)),
            list(map(_describe, self.kept)),
            [_describe(read.vote) for read in self.reads if read.vote],
            list(batch.values()),
        )

    def written(self) -> dict[int, View]:
        """What its operators have written to in place, by storage."""
        return {
            as_view(item).storage: as_view(item)
            for call in self.calls
            if call.schema.written and not call.schema.is_view
            for name, item in call.inputs()
            if name in call.schema.written
        }

    def describe(self, verdict: _core.Separation) -> str:
        """Its obstacle, with the operator."""
        if verdict.culprit < 0:
            return verdict.obstacle
        call = self.calls[self.operator_calls[verdict.culprit]]
        return f"`{call.schema.name}`{call.caller} {verdict.obstacle}"

    @functools.cached_property
    def operator_calls(self) -> list[int]:
        return [index for index, call in enumerate(self.calls) if not call.schema.is_view]

    @functools.cached_property
    def outline(self) -> _core.Outline:
        needed = {view.storage for view in (*self.outputs, *self.kept)}
        found: list[float] = []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.written_storages()):
                needed.update(as_view(item).storage for item in call.sources())
                found += _telling_numbers(call)
        return _core.Outline(self.samples, self.api_calls, self.api_sizes, found)

    @property
    def epsilon(self) -> float:
        """The relative rounding of the coarsest floating-point operator, if 16 bits became 32."""
        coarsest = 0.0
        for call in self.calls:
            if call.schema.name in NARROW_OPERATORS:
                coarsest = max(coarsest, torch.finfo(torch.bfloat16).eps)
            for view in call.outputs if not call.schema.is_view else ():
                if view.dtype == torch.float64:
                    coarsest = max(coarsest, torch.finfo(view.dtype).eps)
                elif view.dtype.is_floating_point:
                    is_tf32 = call.device.type == "cuda" and _may_use_tf32(call.schema.name)
                    coarsest = max(coarsest, _TF32_EPSILON if is_tf32 else 2.0**-23)
        return coarsest


def require_same_outline(
    whole: _core.Outline,
    whole_changes: dict[str, int],
    part: _core.Outline,
    part_changes: dict[str, int],
    powers: Any,
    is_trimmed: bool = False,
) -> None:
    if reason := _core.departure(whole, part, powers, is_trimmed):
        raise Refusal(reason)
    for place in whole_changes | part_changes:
        if whole_changes.get(place) != part_changes.get(place):
            raise Refusal(f"the function sets {place} from the batch")


def _telling_numbers(call: OperatorCall) -> list[float]:
    """Without those that differ between `addmm`, and `mm` with `add`."""
    if call.schema.name == "lift_fresh":
        values = [] if counts_up(call) else literal_values(call) or []
        return [float(abs(value) if type(value) is complex else value) for value in values]
    if call.schema.name == "arange":
        return []
    return [
        float(value)
        for name in call.schema.numbers
        if type(value := call.arguments[name]) in (int, float)
        and not (value == 1 and name in ("alpha", "beta"))
    ]


def _may_use_tf32(name: str) -> bool:
    if name.endswith("mm"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return "convolution" in name or "rnn" in name


def _describe(view: View, needs_gradient: bool = False) -> _core.TensorView:
    number = _core.Number.INTEGER
    if view.dtype.is_floating_point or view.dtype.is_complex:
        number = _core.Number.FLOATING
    elif view.dtype == torch.bool:
        number = _core.Number.BOOL
    return _core.TensorView(*view[:4], view.dtype.itemsize, number, needs_gradient)


def _describe_call(call: OperatorCall) -> _core.Operator:
    schema, given = call.schema, call.arguments
    inputs = []
    for name in schema.tensors if schema.name != "lift_fresh" else ():
        for position, item in enumerate(value if type(value := given[name]) is list else (value,)):
            if isinstance(item, Tensor | View):
                view = as_view(item)
                described = _describe(view, view in call.needs_gradient)
                inputs.append(_core.Argument(name, position, name in schema.written, described))
    options = {
        name: _integers(given[name])
        for name in schema.options
        if name not in _SHAPE_OPTIONS and given[name] is not None
    }
    return _core.Operator(
        schema.name,
        schema.pointwise,
        call.is_draw,
        call.is_grad_enabled,
        counts_up(call),
        inputs,
        list(map(_describe, call.outputs)),
        options,
        [float(call.result)] if type(call.result) in (int, float) else numbers(call),
    )


def _integers(option: Hashable) -> list[int]:
    if isinstance(option, list | tuple):
        return list(map(int, option))
    return [int(option) if isinstance(option, int) else hash(option)]
