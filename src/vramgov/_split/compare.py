"""Compares a few samples run whole with the same samples run as micro-batches."""

from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

from .. import _core, dryrun
from .._batch.batch import Batch, Cut, map_leaves
from .._memory.oom import is_out_of_memory, release_frames
from .._trace.calls import Refusal
from .micro_batches import MicroBatches
from .neutral import Neutral, forward_only
from .spec import SplitSpec
from .tracer import Tracer, take_apart


class Verdict(Enum):
    SAME = auto()
    DIFFERENT = auto()
    NOTHING_SHOWN = auto()  # the loss was not finite, or the function fails on so few samples
    NO_MEMORY = auto()
    NO_VALUES = auto()  # the dry-run GPU computes none


def compare(
    tracer: Tracer, batch: Batch, spec_for: Callable[[Batch], SplitSpec], is_proof: bool
) -> Verdict:
    """Without gradients, and in float32 at least. If it `is_proof`, no operators support it."""
    verdict = Verdict.NOTHING_SHOWN
    # `squeeze()` and BatchNorm fail on a single sample, and a custom kernel may on float32.
    for sizes, widens in (((2, 1), True), ((2, 2), True), ((2, 2), False), ((1, 1), True)):
        if verdict is Verdict.NO_MEMORY and sizes != (1, 1):
            continue
        if not (widens or is_proof):
            continue
        rows = [0] * sizes[0] + [batch.samples // 2] * sizes[1]
        part = batch.part(Cut(rows[: batch.samples] if batch.custom else rows, {}))
        middle = min(sizes[0], part.samples - 1)
        cuts = [Cut(range(middle), {}), Cut(range(middle, part.samples), {})]
        try:
            return _compare(tracer, part, cuts, spec_for(part), widens, is_proof)
        except Refusal:
            continue
        except Exception as error:
            if not is_out_of_memory(error, refused=False):
                raise
            release_frames(error)
            verdict = Verdict.NO_MEMORY
    return verdict


def _compare(
    tracer: Tracer, batch: Batch, cuts: list[Cut], spec: SplitSpec, widens: bool, is_proof: bool
) -> Verdict:
    function = tracer.function
    with tracer.undone(batch), Neutral(widens), forward_only():
        placed = map_leaves(Tensor.clone, function.place(batch.tree.leaves))
        returned = function.call(batch.tree, placed)
        written = [placed[leaf] for leaf in spec.written_leaves]
        expected = [tensor.detach() for tensor in take_apart(returned, written)[1]]
        del returned, placed
    with tracer.undone(batch), Neutral(widens), forward_only():
        if (whole := spec.evaluate(batch.tree.leaves)) is None:
            return Verdict.NOTHING_SHOWN
        micro_batches = MicroBatches(function, tracer.snapshot, batch, cuts, spec, whole)
        micro_batches.count(lambda _: None)
        for part in micro_batches.each():
            micro_batches.forward(part)
        returned, joined = micro_batches.result()
        actual = take_apart(returned, list(joined.values()))[1]
    if function.device.type == "cuda" and dryrun.active():
        return Verdict.NO_VALUES
    if function.trains and not expected[0].isfinite():
        return Verdict.NOTHING_SHOWN
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return Verdict.DIFFERENT

    epsilon = spec.epsilon if widens else max(spec.epsilon, *map(_epsilon, expected))
    tolerance = _core.rounding_tolerance(epsilon, is_proof)
    for index, (left, right) in enumerate(zip(expected, actual, strict=True)):
        # Rounding can flip a prediction, and with it a count. The operators vouch for those.
        is_smooth = left.is_floating_point() and (
            spec.method.output_axes[index] >= 0 or (function.trains and index == 0)
        )
        if is_smooth or is_proof:
            left, right = (tensor.double().nan_to_num(0, 0, 0) for tensor in (left, right))
            # The floor allows for a loss whose terms cancel.
            if not _core.agrees(_norm(left - right), _norm(left) + 0.01, tolerance):
                return Verdict.DIFFERENT
    return Verdict.SAME


def _epsilon(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0.0


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
