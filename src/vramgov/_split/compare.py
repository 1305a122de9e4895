"""Compares a few samples run whole with the same samples run in pieces."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from enum import Enum, auto
from typing import Any

from torch import Tensor

from .. import _core, _torch, dryrun
from .._batch.batch import Batch, Cut
from .._engine.job import Job
from .describe import norm
from .neutral import forward_only, probing
from .pieces import Run, Stale, run_whole
from .recipe import Recipe
from .trace import output_leaves

_FLOAT16_LIFT = 256.0  # keeps small gradients from underflowing, as a GradScaler would


class Verdict(Enum):
    SAME = auto()
    DIFFERENT = auto()
    NOTHING_SHOWN = auto()  # the whole's result was not finite, or its gradient was zero
    NO_VALUES = auto()  # the dry-run GPU computes none


def compare(
    job: Job, recipe: Recipe, batch: Batch, cuts: Sequence[Cut], level: float, gradients: bool
) -> Verdict:
    """Leaves the model, its gradients and the generators as it found them."""
    try:
        try:
            return _compare(job, recipe, batch, cuts, level, gradients and job.training)
        except Stale:
            job.undo()
            return _compare(job, recipe, batch, cuts, level, gradients and job.training)
    finally:
        job.undo()


def _compare(
    job: Job, recipe: Recipe, batch: Batch, cuts: Sequence[Cut], level: float, gradients: bool
) -> Verdict:
    norms: list[float] = []

    def backward(loss: Tensor, weight: float | Tensor) -> None:
        job.backward(loss, weight * (_FLOAT16_LIFT if job.rig.scaler else 1), scaled=False)
        norms.append(math.hypot(*map(norm, job.rig.gradients.present())))

    hooks = _torch.suspended_hooks(job.rig.gradients.trained)
    with hooks, probing(level), nullcontext() if gradients else forward_only():
        whole = run_whole(job, batch, backward if gradients else None)
        job.rig.state.restore()
        # The pieces' gradients are added to the whole's negative, so no second copy is needed.
        for gradient in job.rig.gradients.present() if gradients else ():
            gradient.neg_()
        run = Run(job, recipe, batch, cuts, True, backward if gradients else None, gradients)
        split = run()
    if job.rig.on_card and dryrun.active():
        return Verdict.NO_VALUES

    trimmed = any(cut.widths for cut in cuts)
    only_evidence = trimmed or (recipe.trusting and not gradients)
    tolerance = _core.rounding_tolerance(recipe.epsilon, only_evidence)
    if job.training and not (whole[0].isfinite() and all(map(math.isfinite, norms[:1]))):
        return Verdict.NOTHING_SHOWN
    if not _same_outputs(whole, split, recipe, tolerance, job.training, trimmed or recipe.trusting):
        return Verdict.DIFFERENT
    if not gradients:
        return Verdict.SAME
    if not _core.agrees(norms[-1], max(norms[:-1]), tolerance):
        return Verdict.DIFFERENT
    return Verdict.SAME if norms[0] > 0 else Verdict.NOTHING_SHOWN


def _same_outputs(
    whole: Any, split: Any, recipe: Recipe, tolerance: float, training: bool, all_values: bool
) -> bool:
    expected, actual = (output_leaves(one)[1] for one in (whole, split))
    if [one.shape for one in expected] != [one.shape for one in actual]:
        return False
    for i, (left, right) in enumerate(zip(expected, actual, strict=True)):
        # Rounding can flip a prediction, and with it a count. The operators vouch for those.
        smooth = left.is_floating_point() and (
            recipe.method.output_axes[i] >= 0 or (training and i == 0)
        )
        if not (smooth or all_values):
            continue
        left, right = (one.double().nan_to_num(0, 0, 0) for one in (left, right))
        # The floor allows for a loss whose terms cancel.
        if not _core.agrees(norm(left - right), norm(left) + 0.01, tolerance):
            return False
    return True
