"""A copy of an optimizer that steps small stand-ins for some of its parameters."""

import copy
import math
from collections import Counter, UserDict, UserList, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _torch
from ..._batch.tree import map_tensors, tensors_in

State = dict[str, Any]

# Quantising optimizers keep plain state for fewer.
LARGE_ELEMENTS = 4096
_PLAIN = {str, int, float, bool}


# A snapshot does not look into these three, as they are ours.
class _Parameters(UserList[Tensor]):
    pass


class _States(UserDict[Any, Any]):
    def __missing__(self, key: Any) -> State:
        return self.data.setdefault(key, {})  # type: ignore[no-any-return]


class _Table(Mapping[Any, Any]):
    """The optimizer's own, of settings for each parameter."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Cast:
    """Sorts the trained parameters into kinds that a step may tell apart, and picks two of each."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.stamp = stamp_of(optimizer)
        self.kind_of: dict[Tensor, Hashable] = {}
        #: For the others. They keep each stand-in at its parameter's place in its group.
        self.blanks: dict[int, Tensor] = {}
        members: dict[Hashable, list[tuple[int, Tensor]]] = defaultdict(list)
        for index, group in enumerate(optimizer.param_groups):
            options = _branching_options(group)
            for parameter in group["params"]:
                self.blanks[id(parameter)] = _like(parameter, torch.empty(0, dtype=parameter.dtype))
                if parameter.requires_grad:
                    is_large = parameter.numel() >= LARGE_ELEMENTS
                    kind = options, parameter.ndim, parameter.dtype, is_large, *vars(parameter)
                    self.kind_of[parameter] = kind
                    members[kind].append((index, parameter))
        self.pairs = {kind: _pair(alike) for kind, alike in members.items()}


def stamp_of(optimizer: Optimizer) -> Hashable:
    """It changes when the cast must."""
    return tuple(
        (_branching_options(group), *((id(it), it.requires_grad) for it in group["params"]))
        for group in optimizer.param_groups
    )


def _branching_options(group: dict[str, Any]) -> Hashable:
    return tuple(
        (key, value if isinstance(value, str | None) else bool(value))
        for key, value in group.items()
        if isinstance(value, str | int | float | None) and not key.endswith("lr")
    )


def _pair(members: list[tuple[int, Tensor]]) -> list[Tensor]:
    """From one group if possible, since a step may couple the parameters within a group."""
    counts = Counter(index for index, _ in members)
    return [parameter for _, parameter in sorted(members, key=lambda it: -counts[it[0]])[:2]]


class Twin:
    """It shares the optimizer's other attributes, so it must step under a snapshot."""

    def __init__(
        self,
        optimizer: Optimizer,
        cast: Cast,
        originals: list[Tensor],
        elements: int,
        device: torch.device,
    ) -> None:
        wanted = {*map(id, originals)}
        listed = (parameter for group in optimizer.param_groups for parameter in group["params"])
        self.originals = [parameter for parameter in listed if id(parameter) in wanted]
        self.parameters: list[Tensor] = []
        self.gradients: list[Any] = []  # the step may drop one
        stand_ins = dict(cast.blanks)
        for seed, original in enumerate(self.originals):
            shape = _shrunken(_torch.local(original).shape, elements)
            stand_ins[id(original)] = _like(original, _filled(shape, original.dtype, device, seed))
            self.parameters.append(stand_ins[id(original)])
            self.gradients.append(_filled(shape, original.dtype, device, seed + 0.5))
        self.optimizer: Any = object.__new__(type(optimizer))
        self.states = _States()
        for key, state in optimizer.state.items():
            if id(key) not in wanted:
                is_parameters = id(key) in stand_ins
                self.states[stand_ins.get(id(key), key)] = (
                    _plain(state) if is_parameters else _unshared(state)
                )
        self._others = self._other_entries()
        groups = [
            {**group, "params": _Parameters(stand_ins[id(it)] for it in group["params"])}
            for group in optimizer.param_groups
        ]
        attributes = {name: _keyed_by(stand_ins, value) for name, value in vars(optimizer).items()}
        vars(self.optimizer).update(attributes, param_groups=groups, state=self.states)

    def has_changed_other_state(self) -> bool:
        """Than the stand-ins'."""
        return self._other_entries() != self._others

    def _other_entries(self) -> list[Any]:
        own = {*map(id, self.parameters)}
        return [
            (id(key), name, value if type(value) in _PLAIN else id(value))
            for key, state in self.states.data.items()
            if id(key) not in own
            for name, value in (state.items() if isinstance(state, dict) else [("", state)])
        ]


def shrunken_state(state: State, original: Tensor, stand_in: Tensor) -> State | None:
    """None if only the optimizer knows what shape some tensor of it has for the stand-in."""

    def shrunken(tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            return tensor.clone()
        return _filled(stand_in.shape, tensor.dtype, stand_in.device, 0).abs()

    shapes = (), original.shape
    if any(_torch.is_wrapper(it) or it.shape not in shapes for it in tensors_in(state)):
        return None
    return {key: _unshared(map_tensors(Tensor, shrunken, value)) for key, value in state.items()}


def copy_of(state: State, counts: State) -> State:
    """With the numbers that are in `counts`, such as that of the steps."""
    numbers = {
        key: value
        for key, value in counts.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim)
    }
    return {
        key: _unshared(map_tensors(Tensor, _cloned, numbers.get(key, value)))
        for key, value in state.items()
    }


def _unshared(value: Any) -> Any:
    """Plain values are copied too, as the step may append to a list of them."""
    return copy.deepcopy(value, {id(tensor): tensor for tensor in tensors_in(value)})


def _cloned(tensor: Tensor) -> Tensor:
    if not _torch.is_wrapper(tensor):
        return tensor.clone()
    inner, rewrap = _torch.unwrap_tensor(tensor)
    return rewrap({name: _cloned(part) for name, part in inner.items()})


def _plain(state: State) -> State:
    return {key: value for key, value in state.items() if type(value) in _PLAIN}


def _keyed_by(stand_ins: dict[int, Tensor], value: Any) -> Any:
    if type(value) is not dict or not value:
        return value
    if all(id(key) in stand_ins for key in value):
        return _Table({stand_ins[id(key)]: entry for key, entry in value.items()})
    if all(type(key) is int and key in stand_ins for key in value):
        return _Table({id(stand_ins[key]): entry for key, entry in value.items()})
    return value


def _like(original: Tensor, values: Tensor) -> Tensor:
    parameter = nn.Parameter(values, original.requires_grad)
    vars(parameter).update(vars(original))
    return parameter


def _shrunken(shape: torch.Size, elements: int) -> list[int]:
    """Long sides become powers of two, which blocks of quantised state divide."""
    sizes = [*shape]
    while math.prod(sizes) >= 2 * elements:
        longest = sizes.index(max(sizes))
        sizes[longest] = 1 << (sizes[longest] - 1).bit_length() - 1
    return sizes


def _filled(shape: Any, dtype: torch.dtype, device: torch.device, seed: float) -> Tensor:
    """With values that look random, and no draw."""
    places = torch.arange(math.prod(shape), dtype=torch.float32, device=device)
    return places.add_(seed).pow_(1.5).sin_().view(shape).to(dtype, copy=True)
