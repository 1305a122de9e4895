"""Proves that a function gives the same results when its batch's padding is trimmed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._batch.batch import Batch, Cut
from .._batch.padding import Axis
from .._core import LeafFacts, LeafKind
from .._trace.calls import OperatorCall, View
from .._trace.trace import Trace

# Few models have a dimension of this size, which could be taken for the samples'.
_SAMPLES = 7
_NARROWEST = 4
_SIZE_ARGUMENTS = {"size", "stride", "repeats"}


def obstacle_to_trimming(record: Callable[[Batch], Trace], batch: Batch, axes: list[Axis]) -> str:
    """What the function does to prevent it, or "" if it is proved.

    The proof holds for every batch whose axes are of the same kinds and no wider, on which the
    function runs the same operators with the same numbers. `record` runs it without values.
    """
    row = max(
        range(batch.samples), key=lambda i: min(axis.width - axis.lengths[i] for axis in axes)
    )
    described = []
    for widths in _widths_to_trace(axes, row):
        by_leaf = {i: width for axis, width in zip(axes, widths, strict=True) for i in axis.leaves}
        with _same_attention_at_all_widths():
            trace = record(batch.part(Cut([row] * _SAMPLES, by_leaf)))
        calls = [trace.calls[index] for index in trace.operator_calls]
        described.append(_core.WidthTrace(widths, trace.for_core(), list(map(_literals, calls))))
    leaves = [_leaf_facts(i, axes) for view, i in trace.leaves.items() if view.sizes]
    verdict = _core.prove_trimming(described, leaves)
    if verdict.culprit < 0:
        return verdict.obstacle and f"the function {verdict.obstacle}"
    return f"the function's {calls[verdict.culprit].schema.name} {verdict.obstacle}"


@contextmanager
def _same_attention_at_all_widths() -> Iterator[None]:
    """CUDA's memory-efficient attention pads its mask unless the width is a multiple of 8. Another
    kernel computes the same, so its proof holds for both."""
    was_enabled = torch.backends.cuda.mem_efficient_sdp_enabled()
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_mem_efficient_sdp(was_enabled)


def _widths_to_trace(axes: list[Axis], row: int) -> list[list[int]]:
    """Narrow ones, then each axis one wider, then the batch's own."""
    narrow = [max(min(axis.lengths[row] + 1, axis.width - 2), _NARROWEST) for axis in axes]
    wider = [[width + (i == grown) for i, width in enumerate(narrow)] for grown in range(len(axes))]
    return [narrow, *wider, [axis.width for axis in axes]]


def _leaf_facts(leaf: int, axes: list[Axis]) -> LeafFacts:
    for index, axis in enumerate(axes):
        if leaf in axis.leaves:
            place = axis.leaves.index(leaf)
            return LeafFacts(axis.leaf_kinds[place], index, axis.fills[place])
        if leaf in axis.length_leaves:
            return LeafFacts(LeafKind.LENGTHS, index, 0)
    return LeafFacts(LeafKind.DATA, 0, 0)


def _literals(call: OperatorCall) -> _core.Literals:
    given = {name: value for name, value in call.arguments.items() if name not in _SIZE_ARGUMENTS}
    if call.schema.name == "arange":
        del given["end"]
    elif call.schema.name == "lift_fresh":
        # The numbers of a long literal are not kept, so it may differ in every trace.
        literal = given["self"]
        given["self"] = literal.tolist() if isinstance(literal, Tensor) else str(id(call))
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    others = [_without_tensors(value) for name, value in given.items() if name not in numbers]
    return _core.Literals({name: float(value) for name, value in numbers.items()}, repr(others))


def _without_tensors(value: Any) -> Any:
    if isinstance(value, Tensor | View):
        return Tensor
    return list(map(_without_tensors, value)) if isinstance(value, list | tuple) else value
