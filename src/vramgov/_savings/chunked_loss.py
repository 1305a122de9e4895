"""Cross-entropy on an output layer's results, a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_ROWS = 64


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    finish: Callable[[Tensor], Tensor],
    target: Tensor,
    options: dict[str, Any],
    is_eager: bool,
) -> Tensor:
    """`F.cross_entropy(finish(F.linear(hidden, weight, bias)), target)`, the product in `dtype`.

    An eager one works out its gradients at once, which spares making each chunk again.
    """
    reduction = options.pop("reduction", "mean")
    device_type = hidden.device.type
    casting = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)

    def loss_of(logits: Tensor, rows: Tensor) -> Tensor:
        with torch.autocast(device_type, casting[1], enabled=casting[0]):
            return F.cross_entropy(finish(logits), rows, reduction="none", **options)

    flat = target.reshape(-1)
    losses: Tensor = _Chunks.apply(
        hidden.reshape(len(flat), -1), weight, bias, flat, dtype, loss_of, is_eager
    )
    if reduction == "none":
        return losses.view(target.shape)
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "mean":
        counts = flat != options.get("ignore_index", -100)
        classes = options.get("weight")
        count = (counts if classes is None else classes[flat * counts] * counts).sum()
        # With no target, torch's loss is not a number and its gradients are zero.
        total = (total / count.where(count != 0, 1)).where(count != 0, torch.nan)
    return total.to(losses.dtype)


def can_be_eager(dtype: torch.dtype, options: dict[str, Any]) -> bool:
    """Gradients in float16 need the loss's scale, which comes with the backward pass."""
    return dtype != torch.float16 and options.get("reduction") != "none"


def plain_gradients(
    function: Callable[..., Tensor], sources: Sequence[Tensor | None], gradient: Tensor
) -> list[Tensor | None]:
    """Along the direct paths only: a tied weight has helped to make the other sources too."""
    is_differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in sources]
        result = function(*(tensor for tensor in aliases if tensor is not None))
    trained = [tensor for tensor in aliases if tensor is not None and tensor.requires_grad]
    found = iter(torch.autograd.grad(result, trained, gradient, create_graph=is_differentiable))
    return [
        next(found) if tensor is not None and tensor.requires_grad else None for tensor in aliases
    ]


def _chunks(hidden: Tensor) -> Iterator[slice]:
    """A chunk's logits are an eighth of the weights."""
    rows = max(_LEAST_ROWS, hidden.shape[1] // 8)
    return (slice(start, start + rows) for start in range(0, len(hidden), rows))


def _gradients(
    sources: Sequence[Any],
    needs: Sequence[bool],
    dtype: torch.dtype,
    loss_of: Any,
    gradient: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and the gradients of the hidden rows, the weights and the bias."""
    hidden, weight, bias, target = sources
    wide = torch.promote_types(weight.dtype, torch.float32)  # or small chunks would round away
    sums = [
        torch.zeros_like(tensor, dtype=tensor.dtype if tensor is hidden else wide)
        if is_needed
        else None
        for tensor, is_needed in zip((hidden, weight, bias), needs, strict=False)
    ]
    of_hidden, of_weight, of_bias = sums
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    found = []
    in_place = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.autocast(hidden.device.type, enabled=False), in_place:
        for rows in _chunks(hidden):
            inputs = hidden[rows].to(dtype)
            logits = F.linear(inputs, weight, bias).requires_grad_()
            with torch.enable_grad():
                losses = loss_of(logits, target[rows])
            (of_logits,) = torch.autograd.grad(losses, logits, gradient[rows])
            found.append(losses.detach())
            del logits, losses
            if of_hidden is not None:
                of_hidden[rows] = of_logits @ weight
            if of_weight is not None and dtype == wide:
                of_weight.addmm_(of_logits.T, inputs)
            elif of_weight is not None:
                of_weight += of_logits.T @ inputs
            if of_bias is not None:
                of_bias += of_logits.sum(0, dtype=wide)
            del of_logits
    return torch.cat(found), sums


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        dtype: torch.dtype,
        loss_of: Any,
        is_eager: bool,
    ) -> Tensor:
        context.save_for_backward(*(sources := (hidden, weight, bias, target)))
        context.parts, context.sums = (dtype, loss_of), None
        if is_eager:
            ones, needs = hidden.new_ones(len(hidden)), context.needs_input_grad
            losses, context.sums = _gradients(sources, needs, dtype, loss_of, ones)
            return losses
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.cat(
                [
                    loss_of(F.linear(hidden[rows].to(dtype), weight, bias), target[rows])
                    for rows in _chunks(hidden)
                ]
            )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        sources, (dtype, loss_of) = context.saved_tensors, context.parts
        sums, context.sums = context.sums, None
        if torch.is_grad_enabled():  # for a second derivative

            def losses_of(*tensors: Tensor) -> Any:
                return loss_of(F.linear(*(tensor.to(dtype) for tensor in tensors)), sources[3])

            sums = plain_gradients(losses_of, sources[:3], gradient)
        elif sums is None:
            sums = _gradients(sources, context.needs_input_grad, dtype, loss_of, gradient)[1]
        else:  # the losses were added up, so all have one gradient
            sums = [tensor if tensor is None else tensor.mul_(gradient[0]) for tensor in sums]
        return *sums, *[None] * 4
