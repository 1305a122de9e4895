"""Random generators of torch, numpy and Python, by name."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
Generators = Mapping[str, Any]
States = dict[str, Any]


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    found = {"torch": torch.default_generator, "python": random, "numpy": np.random}
    if device is not None and device.type == "cuda":
        found["cuda"] = torch.cuda.default_generators[device.index]
    return found


def generators_in(holder: object, prefix: str) -> dict[str, Any]:
    attributes = getattr(holder, "__dict__", {}).items()
    return {
        f"{prefix}.{name}": value
        for name, value in attributes
        if isinstance(value, KINDS) and not isinstance(value, random.SystemRandom)
    }


def run_generators(model: nn.Module, device: torch.device) -> dict[str, Any]:
    found = global_generators(device)
    for name, module in model.named_modules(prefix="model"):
        found |= generators_in(module, plain_key(f"{name}.")[:-1])
    return found


def plain_key(key: str) -> str:
    """As it is without `torch.compile`."""
    return key.replace("_orig_mod.", "")


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        if state[0] == generator.device.type:  # another device draws other numbers anyway
            generator.set_state(torch.from_numpy(state[1]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def states_of(generators: Generators) -> States:
    return {name: state_of(generator) for name, generator in generators.items()}


def set_states(generators: Generators, states: States) -> None:
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])
