"""torch's loss functions on formulas.

Tiles give each row's loss. The program's own call, made on constants with a column or two, then
shows what the sum of those is multiplied by. So a micro-batch's operators are those of the plain
loss, and are weighted as they would be.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .evaluation import reduce
from .head import wide
from .operators import Call, Step, extend, operand_of, pointwise, require
from .terms import Formula, Operand

_IGNORED = -100


def _by_name(call: Call) -> Call:
    """With all arguments but the input as keywords."""
    given = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    given.apply_defaults()
    options = dict(given.arguments)
    require(options["size_average"] is None and options["reduce"] is None)
    return call._replace(args=(options.pop("input"),), kwargs=options)


def _with(call: Call, **options: Any) -> Call:
    return call._replace(kwargs=call.kwargs | options)


def _classification(call: Call) -> Any:
    call = _by_name(call)
    formula, options = call.first, call.kwargs
    target, weight, reduction = options["target"], options["weight"], options["reduction"]
    require(formula.axis == 1 and formula.like.numel() and reduction in ("mean", "sum", "none"))
    require(weight is None or (type(weight) is Tensor and not weight.requires_grad))
    stand_in = _constants(formula, 2)
    weights = None if weight is None else stand_in.new_ones(2)
    if isinstance(target, Formula) or target.is_floating_point():  # probabilities
        require(
            (target.like if isinstance(target, Formula) else target).shape == formula.like.shape
        )
        inputs, targets = [formula.term, operand_of(formula, target)], stand_in / -2
        constant = _with(call, target=targets, weight=weights)
    else:
        require(type(target) is Tensor and target.shape == formula.row_shape)
        inputs = [formula.term, Operand(target.unsqueeze(1), has_rows=True)]
        counts = target != options["ignore_index"]
        if weights is not None and reduction == "mean":
            weights *= (weight[target * counts] * counts).sum() / counts.sum().clamp(min=1)
        constant = _with(call, target=~counts * _IGNORED, weight=weights, ignore_index=_IGNORED)
    inputs += [] if weight is None else [Operand(weight, has_rows=False)]
    step, has_indices = (
        Step(_with(call, reduction="none"), formula.device),
        constant.kwargs["target"].ndim < stand_in.ndim,
    )

    def of_rows(tile: Tensor, targets: Tensor, *weight: Tensor) -> Any:
        return step(tile, targets[:, 0] if has_indices else targets, *weight)

    is_summed = reduction != "none"
    losses = reduce(extend(formula, of_rows, inputs), 1, is_summed, is_cross_entropy=has_indices)
    if not is_summed:
        constant.on_behalf(stand_in)
        return losses
    return _total(losses, constant, stand_in).to(losses.dtype)


def _elementwise(call: Call) -> Any:
    call = _by_name(call)
    reduction = call.kwargs["reduction"]
    require(all(call.kwargs.get(name) is None for name in ("weight", "pos_weight")))
    pair = call.args[0], call.kwargs["target"]
    require(len({(it.like if isinstance(it, Formula) else it).shape for it in pair}) == 1)
    formula = pointwise(_with(call, reduction="none"))
    if reduction == "none":
        return formula
    require(formula.axis and formula.like.numel())
    dtype = wide(formula.like.dtype)
    losses = reduce(extend(formula, lambda tile: tile.sum(1, dtype=dtype), [formula.term]), 1, True)
    stand_in = _constants(formula, 1)
    total = _total(losses, _with(call, target=-stand_in), stand_in)
    return (total / formula.classes if reduction == "mean" else total).to(formula.like.dtype)


def _constants(formula: Formula, classes: int) -> Tensor:
    """Every row of them has the same loss, which is not zero."""
    return torch.full(formula.shape_with(classes), -1, dtype=torch.float64, device=formula.device)


def _total(losses: Tensor, constant: Call, stand_in: Tensor) -> Tensor:
    reduced, summed = constant.on_behalf(stand_in), _with(constant, reduction="sum").on(stand_in)
    # With no target, torch's mean is not a number and its gradients are zero.
    has_targets = summed != 0
    factor = (reduced / summed).where(has_targets, 0)
    return torch.where(has_targets, losses.sum(dtype=wide(losses.dtype)) * factor, reduced)


_ELEMENTWISE = F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits
LOSSES: dict[Any, Callable[[Call], Any]] = {
    F.cross_entropy: _classification,
    F.nll_loss: _classification,
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
}
