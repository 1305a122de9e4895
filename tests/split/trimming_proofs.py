"""Runs the proof of trimming, and checks what it approves against numbers."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from vramgov import _core, _torch
from vramgov._batch.batch import Batch, Cut
from vramgov._batch.padding import find_axes
from vramgov._split.calls import Call, tensors_in, view_of
from vramgov._split.describe import describe_call, describe_tensor
from vramgov._split.trimming import obstacle_to_trimming


@dataclass
class Recording(_torch.DispatchMode):
    samples: int
    calls: list = field(default_factory=list)
    operator_calls: list = field(default_factory=list)
    operators: list = field(default_factory=list)
    alive: list = field(default_factory=list)

    def __post_init__(self):
        super().__init__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.alive.append((args, result))
        schema = _torch.schema(func)
        if not schema.is_view and list(tensors_in(result)):
            given = schema.bind(args, kwargs or {})
            inputs = [
                _core.Argument(name, position, name in schema.written, describe_tensor(item))
                for name, value in given.items()
                for position, item in enumerate(value if type(value) in (list, tuple) else (value,))
                if isinstance(item, Tensor)
            ]
            self.operator_calls.append(len(self.calls))
            self.calls.append(Call(schema, given, (), None))
            self.operators.append(describe_call(schema, given, inputs, result, False))
        return result

    def for_core(self):
        return _core.Trace(self.samples, self.batch, [], self.operators, self.outputs, [])


def obstacle(model, function, data):
    def record(part):
        trace = Recording(part.samples)
        trace.leaves = {view_of(part.tree.leaves[i]): i for i in part.tensors}
        trace.batch = list(map(describe_tensor, part.tensor_leaves))
        with trace:
            outputs = function(part.tree.build(part.tree.leaves))
        trace.outputs = list(map(describe_tensor, tensors_in(outputs)))
        return trace

    batch = Batch(data)
    axes = find_axes(batch)
    assert axes
    return obstacle_to_trimming(record, batch, axes)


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
