"""One parameter's compact state, and its update.

A large parameter has `codes` and `scales`, with a row for each moment, and is rounded at random. A
small one has float32 `moments`, and a `remainder` that holds what rounding took from its weights.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core import InvalidInput
from .._torch import foreach
from . import kernels
from .kernels import BLOCK_ELEMENTS

State = dict[str, Any]

# Norms' gains fall below this. They lie near 1, where rounding at random would be noisiest.
_LARGE_ELEMENTS = 4096
# A card wants few launches; the CPU wants a slice that stays in its cache.
_SLICE_ELEMENTS = {"cuda": 1 << 22, "cpu": 1 << 18}
_MOMENTS = ("exp_avg", "exp_avg_sq")


def step_bytes(device: torch.device) -> int:
    """A step's temporary memory: float32 slices of weights and gradients, and their scratch."""
    return 2 * (4 * _SLICE_ELEMENTS[device.type] + (1 << 20))


def state_bytes(parameter: Tensor) -> int:
    """What the optimizer keeps on the parameter's device."""
    elements = parameter.numel()
    if elements < _LARGE_ELEMENTS:
        return 3 * 4 * elements
    return 2 * (elements + 4 * _blocks(elements))


def is_compact(state: State) -> bool:
    return "seed" in state


def check_size(parameter: Tensor, state: State) -> None:
    """The kernels take bare pointers, and would not notice."""
    moments = state.get("codes", state.get("moments"))
    first = state["exp_avg"] if moments is None else moments[0]
    if first.numel() != parameter.numel():
        raise InvalidInput(
            f"The saved state of a parameter has {first.numel()} elements, but the parameter has "
            f"{parameter.numel()}. Load state that was saved for this model."
        )


def pack(parameter: Tensor, given: State, seed: int) -> State:
    """Makes compact state from plain or compact state, which may be empty or on another device."""
    elements, device = parameter.numel(), parameter.device
    step = torch.tensor(float(given.get("step", 0)), dtype=torch.float32, device="cpu")
    state: State = {"step": step, "seed": given.get("seed", seed)}
    if is_compact(given):
        return {key: tensor.to(device) for key, tensor in given.items() if key not in state} | state

    moments = [given[name] for name in _MOMENTS if name in given]
    if elements < _LARGE_ELEMENTS:
        state["moments"] = torch.zeros(2, elements, dtype=torch.float32, device=device)
        state["remainder"] = torch.zeros(elements, dtype=torch.float32, device=device)
        for row, moment in enumerate(moments):
            state["moments"][row] = moment.flatten()
        return state

    state["codes"] = torch.zeros(2, elements, dtype=torch.uint8, device=device)
    state["scales"] = torch.zeros(2, _blocks(elements), dtype=torch.float32, device=device)
    for row, moment in enumerate(moments):
        for (part,), codes, scales in _slices(state, moment):
            codes[row], scales[row] = kernels.encode(_flat_copy(part.to(device)), row)
    return state


def unpack(parameter: Tensor, state: State) -> State:
    """Returns torch's state, and gives the parameter its remainder."""
    moments = [torch.empty_like(parameter) for _ in _MOMENTS]
    for row, moment in enumerate(moments):
        if "moments" in state:
            moment.copy_(state["moments"][row].view_as(moment))
        else:
            for (part,), codes, scales in _slices(state, moment):
                part.copy_(kernels.decode(codes[row], scales[row], row).view_as(part))
    if "remainder" in state:
        parameter.add_(state["remainder"].view_as(parameter))
    return {"step": state["step"], **dict(zip(_MOMENTS, moments, strict=True))}


def update(states: dict[Tensor, State], group: dict[str, Any], factor: float) -> None:
    """One step of Adam for these parameters, on their gradients times `factor`."""
    small: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    foreach.add_one([state["step"] for state in states.values()])
    for parameter, state in states.items():
        if "moments" in state:
            small[int(state["step"]), parameter.device, parameter.dtype].append(parameter)
        else:
            _update_large(parameter, state, group, factor)
    for (_, device, _), alike in small.items():
        # Updating small parameters together takes up to ten floats an element; a slice takes two.
        most_elements, elements, batch = _SLICE_ELEMENTS[device.type] // 5, 0, list[Tensor]()
        for member in alike:
            batch.append(member)
            elements += member.numel()
            if elements + _LARGE_ELEMENTS > most_elements or member is alike[-1]:
                _update_small(batch, [states[parameter] for parameter in batch], group, factor)
                elements, batch = 0, []


def _settings(state: State, group: dict[str, Any]) -> kernels.Settings:
    decay = float(group["weight_decay"]) * group["decoupled_weight_decay"]
    beta1, beta2 = map(float, group["betas"])
    step = int(state["step"])
    return kernels.Settings(step, float(group["lr"]), beta1, beta2, group["eps"], decay)


def _adjusted(gradient: Tensor, weights: Tensor, group: dict[str, Any], factor: float) -> Tensor:
    """In place."""
    decay = 0.0 if group["decoupled_weight_decay"] else float(group["weight_decay"])
    if factor != 1:
        gradient.mul_(factor)
    return gradient.add_(weights, alpha=decay) if decay else gradient


def _update_small(
    parameters: list[Any], states: list[State], group: dict[str, Any], factor: float
) -> None:
    """Updates them all in one call, since call overhead dominates for small tensors."""
    sizes = [parameter.numel() for parameter in parameters]
    remainders, parts = ([state[key] for state in states] for key in ("remainder", "moments"))
    weights = (
        torch.cat([parameter.flatten() for parameter in parameters])
        .float()
        .add_(torch.cat(remainders))
    )
    gradient = torch.cat([parameter.grad.flatten() for parameter in parameters]).float()
    moments = torch.cat(parts, 1)
    gradient = _adjusted(gradient, weights, group, factor)
    kernels.step_32_bit(weights, gradient, moments, _settings(states[0], group))
    rounded = weights.to(parameters[0].dtype, copy=True)
    pairs = zip(parameters, rounded.split(sizes), strict=True)
    foreach.copy(
        parameters,
        [new if parameter.ndim == 1 else new.view_as(parameter) for parameter, new in pairs],
    )
    foreach.copy(remainders, weights.sub_(rounded).split(sizes))
    foreach.copy(parts, moments.split(sizes, 1))


def _update_large(parameter: Any, state: State, group: dict[str, Any], factor: float) -> None:
    settings = _settings(state, group)
    # Seeded from the state alone, so that a resumed run, or a replica, rounds the same way.
    generator = torch.Generator(parameter.device)
    generator.manual_seed(hash((state["seed"], settings.step)))
    for (part, part_gradient), codes, scales in _slices(state, parameter, parameter.grad):
        weights = _flat_copy(part)
        wide_gradient = _adjusted(_flat_copy(part_gradient), weights, group, factor)
        kernels.step_8_bit(weights, wide_gradient, codes, scales, settings)
        if part.dtype == torch.bfloat16:
            round_at_random(weights, wide_gradient, generator)
        part.copy_(weights.view_as(part))
        del weights, wide_gradient  # or they would live beside the next slice's


def round_at_random(values: Tensor, scratch: Tensor, generator: torch.Generator) -> None:
    """To either neighbour in bfloat16, with the odds that leave the mean unchanged."""
    noise = scratch.view(torch.int32).random_(1 << 16, generator=generator)
    # CUDA's NaN is the largest int32, which the noise would carry over into -0.
    bits = values.view(torch.int32).clamp_(max=0x7FFF_0000)
    bits.add_(noise).bitwise_and_(-1 << 16)


def _slices(state: State, *tensors: Tensor) -> Iterator[tuple[list[Tensor], Tensor, Tensor]]:
    """Views of whole blocks, in index order, so that the state does not depend on strides."""
    if all(tensor.is_contiguous() for tensor in tensors):
        tensors = tuple(tensor.view(-1) for tensor in tensors)
    row_elements = math.prod(tensors[0].shape[1:])
    least_rows = BLOCK_ELEMENTS // math.gcd(row_elements, BLOCK_ELEMENTS)
    most_elements = _SLICE_ELEMENTS[state["codes"].device.type]
    rows = max(most_elements // (row_elements * least_rows), 1) * least_rows
    for row in range(0, len(tensors[0]), rows):
        begin, end = row * row_elements, (row + rows) * row_elements
        yield (
            [tensor[row : row + rows] for tensor in tensors],
            state["codes"][:, begin:end],
            state["scales"][:, _blocks(begin) : _blocks(end)],
        )


def _flat_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor).view(-1)


def _blocks(elements: int) -> int:
    return -(-elements // BLOCK_ELEMENTS)
