"""torch's fused optimizer kernels, for one parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

Options = dict[str, Any]
# From a weight, its gradient and its state, the number of this step, and a scaler's scale.
Kernel = Callable[[Options, list[Tensor], Tensor, Tensor | None], None]


class FusedStep(NamedTuple):
    kernel: Kernel
    state_keys: Callable[[Options], tuple[str, ...]]


def _floats(options: Options, *names: str) -> Options:
    return {name: float(options[name]) for name in names} | {"maximize": options["maximize"]}


def _adam(options: Options, tensors: list[Tensor], step: Tensor, scale: Tensor | None) -> None:
    kernel: Any = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        *([tensor] for tensor in tensors[:4]),
        tensors[4:],
        [step],
        **_floats(options, "lr", "weight_decay", "eps"),
        beta1=float(options["betas"][0]),
        beta2=float(options["betas"][1]),
        amsgrad=options["amsgrad"],
        grad_scale=scale,
    )


def _sgd(options: Options, tensors: list[Tensor], _: Tensor, scale: Tensor | None) -> None:
    torch._fused_sgd_(
        tensors[:1],
        tensors[1:2],
        tensors[2:],
        **_floats(options, "lr", "weight_decay", "momentum", "dampening"),
        nesterov=options["nesterov"],
        is_first_step=False,
        grad_scale=scale,
    )


def _adagrad(options: Options, tensors: list[Tensor], step: Tensor, scale: Tensor | None) -> None:
    numbers = _floats(options, "lr", "lr_decay", "weight_decay", "eps")
    torch._fused_adagrad_(
        tensors[:1], tensors[1:2], tensors[2:], [step], **numbers, grad_scale=scale
    )


def _moments(options: Options) -> tuple[str, ...]:
    return "exp_avg", "exp_avg_sq", *("max_exp_avg_sq",) * bool(options["amsgrad"])


FUSED_STEPS: dict[type, FusedStep] = {
    optim.Adam: FusedStep(_adam, _moments),
    optim.AdamW: FusedStep(_adam, _moments),
    optim.SGD: FusedStep(_sgd, lambda options: ("momentum_buffer",) * bool(options["momentum"])),
    optim.Adagrad: FusedStep(_adagrad, lambda _: ("sum",)),
}
