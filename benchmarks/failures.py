"""The error against plain training when each operator of a step runs out of memory in turn."""

import copy
import itertools
from functools import partial
from typing import Any

import torch
from common import gpt2, own_loss, paragraphs, plain_step
from torch import Tensor

import vramgov
from vramgov._torch import DispatchMode

SIZES = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 8192, "n_positions": 32}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


class _FailAt(DispatchMode):
    def __init__(self, nth: int) -> None:
        super().__init__()
        self.left = nth

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left -= func.namespace == "aten"
        if self.left == 0:
            self.left = -1
            raise torch.OutOfMemoryError("out of memory, on purpose")
        return func(*args, **kwargs or {})


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    left, right = (
        torch.cat([t.detach().double().flatten() for t in tensors])
        for tensors in (actual, expected)
    )
    return float((left - right).norm() / right.norm())


def main(device: str) -> None:
    model = gpt2(device, **SIZES, **NO_DROPOUT)
    batch = paragraphs(4, 1, 32)[0]
    start, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    plain_step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    failure = _FailAt(0)
    reached_update = []
    optimizer.register_step_pre_hook(
        lambda *_: (reached_update.append(failure.left > 0), setattr(failure, "left", -1))[1]
    )
    print("| GPT-2 in float32 | Operators failed | Worst gradient error | Worst weight error |")
    print("|---|---|---|---|")
    for name, size in (("whole", None), ("in two pieces", 2)):
        worst_gradient = worst_weight = 0.0
        for nth in itertools.count(1):
            with vramgov.Governor(
                model, optimizer, policy=vramgov.Policy(max_micro_batch=size)
            ) as governor:
                governor.step(batch, partial(own_loss, model))
                model.load_state_dict(start)
                with (failure := _FailAt(nth)):
                    governor.step(batch, partial(own_loss, model))
            if reached_update[-1]:
                break
            ours, theirs = list(model.parameters()), list(twin.parameters())
            gradients = ([parameter.grad for parameter in side] for side in (ours, theirs))
            worst_gradient = max(worst_gradient, _error(*gradients))
            worst_weight = max(worst_weight, _error(ours, theirs))
        print(f"| {name} | {nth - 1} | {worst_gradient:.1e} | {worst_weight:.1e} |", flush=True)
