"""Runs the proof of trimming, and checks what it approves against numbers."""

from contextlib import nullcontext

import torch

from vramgov._batch.batch import Batch, Cut
from vramgov._batch.padding import find_axes
from vramgov._split.function import BatchFunction
from vramgov._split.tracer import Tracer
from vramgov._split.trimming import obstacle_to_trimming
from vramgov._state import StateTracker
from vramgov._trace.calls import Refusal

CPU = torch.device("cpu")


def obstacle(model, function, data):
    snapshot = StateTracker(CPU).snapshot((model, function))
    tracer = Tracer(BatchFunction(function, CPU, trains=False), snapshot, nullcontext)
    batch = Batch(data)
    axes = find_axes(batch)
    assert axes
    try:
        answers = [read.value for read in tracer.abstractly(batch).reads if read.is_forced]
        return obstacle_to_trimming(lambda part: tracer.abstractly(part, answers), batch, axes)
    except Refusal as refusal:
        return str(refusal)


def randomise(model):
    """No weight stays zero, and dropout is off."""
    model.double().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.3)


def trimming_error(model, function, data):
    """The most that trimming changes outputs and gradients, over each sample and each pair."""
    batch = Batch(data)
    axes = find_axes(batch)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def results(rows, widths):
        part = batch.part(Cut(rows, widths))
        outputs = function(part.tree.build(part.tree.leaves))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        gradients = torch.autograd.grad(outputs[0], weights, materialize_grads=True)
        flat = [tensor.detach().double().flatten() for tensor in (*outputs, *gradients)]
        return torch.cat(flat)

    worst = 0.0
    everyone = range(batch.samples)
    for rows in [[row] for row in everyone] + [[row - 1, row] for row in everyone[1:]]:
        widths = {
            leaf: max(2, *(axis.lengths[row] for row in rows))
            for axis in axes
            for leaf in axis.leaves
        }
        whole, trimmed = results(rows, {}), results(rows, widths)
        if whole.isfinite().all():  # a mean over no targets is not
            error = (trimmed - whole).norm() / whole.norm().clamp(min=1e-3)
            worst = max(worst, float(error.nan_to_num(1.0)))
    return worst
