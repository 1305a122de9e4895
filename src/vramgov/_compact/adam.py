"""Turns the user's own Adam or AdamW into a compact one, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from .._core import InvalidInput
from .state import State, check_size, is_compact, pack, unpack, update

_UNSUPPORTED = ("amsgrad", "capturable", "differentiable")


class CompactAdam(Adam):
    def _init_group(self, group: dict[str, Any], *work: list[Tensor]) -> bool:
        """torch's `step` asks here for its work. We do it, and leave the lists empty.

        Overriding `step` would not do: a scheduler holds on to the one that it found.
        """
        _check_group(group)
        updated = [parameter for parameter in group["params"] if parameter.grad is not None]
        if any(parameter.grad.is_sparse for parameter in updated):
            raise InvalidInput("Compact mode, like Adam, does not support sparse gradients.")
        # A GradScaler leaves skipping and unscaling to an optimizer that was made with fused=True.
        if getattr(self, "found_inf", False):
            return False
        scale = getattr(self, "grad_scale", None)
        factor = (-1 if group["maximize"] else 1) / (1 if scale is None else float(scale))

        states = {parameter: self.state[parameter] for parameter in updated}
        for seed, (parameter, state) in enumerate(
            states.items(), len(self.state) - len(states) + 1
        ):
            if not is_compact(state):
                states[parameter] = self.state[parameter] = pack(parameter, state, seed)
        update(states, group, factor, [it for each in self.param_groups for it in each["params"]])
        return False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes compact or plain state. It goes around torch, which would cast it to bfloat16."""
        held: dict[Tensor, State] = {}

        def hold(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            rest = dict(saved["state"])
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
                _check_options(saved_group)
                for parameter, key in zip(group["params"], saved_group["params"], strict=False):
                    if state := rest.pop(key, None):
                        check_size(parameter, state)
                        held[parameter] = state
            return {**saved, "state": rest}

        def install(_: Optimizer) -> None:
            for seed, (parameter, state) in enumerate(held.items(), 1):
                self.state[parameter] = pack(parameter, state, seed)

        with (
            self.register_load_state_dict_pre_hook(hold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)


class CompactAdamW(CompactAdam, AdamW):
    pass


_COMPACT: dict[type[Optimizer], type[Optimizer]] = {Adam: CompactAdam, AdamW: CompactAdamW}
_PLAIN = {compact: plain for plain, compact in _COMPACT.items()}


def check(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if kind not in _COMPACT and kind not in _PLAIN:
        raise InvalidInput(
            "Compact mode needs torch.optim.Adam or torch.optim.AdamW itself, not "
            f"{kind.__module__}.{kind.__name__}. Use one of those, or leave compact mode off."
        )
    for group in optimizer.param_groups:
        _check_group(group)


@torch.no_grad()
def convert(optimizer: Optimizer) -> None:
    optimizer.__class__ = _COMPACT.get(type(optimizer), type(optimizer))
    for seed, parameter in enumerate(list(optimizer.state), 1):
        if (state := optimizer.state[parameter]) and not is_compact(state):
            optimizer.state[parameter] = pack(parameter, state, seed)


@torch.no_grad()
def restore(optimizer: Optimizer) -> None:
    if type(optimizer) not in _PLAIN:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if is_compact(state := optimizer.state.get(parameter, {})):
                if group["fused"]:
                    state["step"] = state["step"].to(parameter.device)
                optimizer.state[parameter] = unpack(parameter, state)
    optimizer.__class__ = _PLAIN[type(optimizer)]


def _check_group(group: dict[str, Any]) -> None:
    _check_options(group)
    if any(parameter.is_complex() for parameter in group["params"]):
        raise InvalidInput("Compact mode does not support complex parameters. Leave it off.")


def _check_options(group: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if group.get(name):
            raise InvalidInput(f"Compact mode does not support {name}=True. Turn one of them off.")
