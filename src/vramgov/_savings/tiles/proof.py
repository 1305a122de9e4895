"""Shows from a module's operators that a call of it gives the same in tiles."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _core, _torch
from ..._trace.calls import Refusal, is_dropout
from ..._trace.trace import Trace, require_same_outline
from .call import ModuleCall
from .run import Tiling
from .tracing import CallTrace, trace_call

_MOST_KEPT = 64  # for each module

Answers = list[tuple[Hashable, Any]]  # where Python reads a value, and the whole call's


class Proof(NamedTuple):
    tiling: Tiling  # of the inputs, without the weights
    used_weights: list[int]  # places among the call's
    changes: list[str]  # places in the Python state
    answers: Answers
    saved: set[int]  # the tensors that plain autograd would not let the program overwrite

    @property
    def share(self) -> float:
        """Of the largest tile."""
        return max(self.tiling.sizes) / sum(self.tiling.sizes)


class Prover:
    """What it has shown holds while the state that a module can read is the same."""

    def __init__(self) -> None:
        self._known: dict[nn.Module, dict[Hashable, Proof | str]] = defaultdict(dict)

    def prove(self, call: ModuleCall, tile_elements: int) -> Proof | str:
        """Or says why not. A tile has about so many elements of the largest input."""
        if call.settings.modes:
            return f"it runs under a {type(call.settings.modes[0]).__name__}"
        if _torch.has_users_saving_hook():
            return "a hook sees what autograd saves"
        if _torch.caches_weights_of(call.module):
            return "torch caches its parametrized weights"
        known = self._known[call.module]
        if (verdict := known.get((call.circumstances(), tile_elements))) is not None:
            return verdict
        whole = trace_call(call, call.inputs, _needs(call), 1)
        # A trace adds to the digest what it has seen the module reach.
        key = call.circumstances(), tile_elements, *(read.value for read in whole.trace.reads)
        if key not in known:
            if len(known) == _MOST_KEPT:
                del known[next(iter(known))]
            known[key] = whole.obstacle or _prove(call, whole, tile_elements)
        return known[key]


def largest_input(call: ModuleCall) -> Tensor:
    """A mask may be larger than the activations."""
    return max(call.inputs, key=lambda tensor: (tensor.requires_grad, tensor.numel()))


def _prove(call: ModuleCall, whole: CallTrace, tile_elements: int) -> Proof | str:
    for draw in (operator for operator in whole.trace.calls if operator.is_draw):
        if not (
            is_dropout(draw.schema, draw.caller) or draw.api_call in whole.trace.attention_calls
        ):
            return f"`{draw.schema.name}`{draw.caller} draws random numbers"
    largest = largest_input(call)
    obstacles: dict[int, str] = {}
    for axis, axes in _candidates(call, largest):
        rows = largest.shape[axis]
        if sizes := _core.tile_sizes(rows, tile_elements * rows // largest.numel()):
            try:
                return _prove_along(call, whole, Tiling(sizes, axes, []))
            except Refusal as refusal:
                if obstacles.get(axis, "it fails").startswith("it fails"):
                    obstacles[axis] = str(refusal)
    telling = {axis: it for axis, it in obstacles.items() if not it.startswith("it fails")}
    reasons = sorted((telling or obstacles).items())
    return (
        "; ".join(f"along dimension {axis}, {reason}" for axis, reason in reasons)
        or "no dimension of its input is long enough to cut"
    )


def _candidates(call: ModuleCall, largest: Tensor) -> Iterator[tuple[int, list[int | None]]]:
    """The longest dimension first. Which inputs share it is a guess, which the proof confirms."""
    for axis in sorted(range(max(largest.ndim - 1, 0)), key=lambda dim: -largest.shape[dim]):
        rows, from_end = largest.shape[axis], axis - largest.ndim
        alike: list[int | None] = [
            axis if tensor.shape[: axis + 1] == largest.shape[: axis + 1] else None
            for tensor in call.inputs
        ]
        any_place: list[int | None] = []
        for tensor in call.inputs:
            dims = (axis, tensor.ndim + from_end, *range(tensor.ndim))
            found = (dim for dim in dims if 0 <= dim < tensor.ndim and tensor.shape[dim] == rows)
            any_place.append(next(found, None))
        alone = [axis if tensor is largest else None for tensor in call.inputs]
        for axes in dict.fromkeys(map(tuple, (any_place, alike, alone))):
            yield axis, [*axes]


def _prove_along(call: ModuleCall, whole: CallTrace, tiling: Tiling) -> Proof:
    trace, axes = whole.trace, tiling.input_axes
    trace.samples = sum(tiling.sizes)
    vars(trace).pop("outline", None)
    forced = [read.value for read in trace.reads if read.is_forced]
    output_axes: list[int] = []
    for rows in dict.fromkeys(tiling.sizes):
        inputs = [
            tensor if axis is None else tiling.part(tensor.detach(), axis, (0, rows))
            for tensor, axis in zip(call.inputs, axes, strict=True)
        ]
        traced = trace_call(call, inputs, _needs(call), rows, forced)
        if traced.obstacle:
            raise Refusal(traced.obstacle)
        tile = traced.trace
        verdict = _core.separate_tiles(trace.for_core(axes), tile.for_core(axes))
        if verdict.obstacle:
            raise Refusal(trace.describe(verdict))
        constant = _core.number_powers(trace.outline, trace.outline)
        require_same_outline(trace.outline, trace.changes, tile.outline, tile.changes, constant)
        _require_same_values(trace, tile)
        output_axes = verdict.output_axes
    answers: Answers = [
        ((id(read.call.schema.op), read.call.caller.place), read.value) for read in trace.reads
    ]
    tiling = tiling._replace(output_axes=output_axes)
    answers = answers if forced else []
    return Proof(tiling, whole.used_weights(), [*trace.changes], answers, whole.saved_tensors())


def _require_same_values(whole: Trace, tile: Trace) -> None:
    """The last tile's result lends its containers and plain values to the whole."""
    is_same = whole.template.structure == tile.template.structure and all(
        leaf is twin or (type(leaf) in (int, float, str, tuple, list) and leaf == twin)
        for leaf, twin in zip(whole.template.leaves, tile.template.leaves, strict=True)
    )
    if not is_same:
        raise Refusal("it returns a Python value that depends on the number of samples")


def _needs(call: ModuleCall) -> list[bool]:
    return [tensor.requires_grad for tensor in call.inputs]
