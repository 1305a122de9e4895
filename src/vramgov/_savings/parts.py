"""Frozen weights that consist of several tensors, as quantised ones do.

Such a weight is of a tensor subclass. Its parts are its own memory, unless it is a wrapper, and the
tensors among its attributes and its layer's: scales, nested quantisation state, aliases.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .. import _torch

_DEEPEST = 6
_PLAIN = {int, float, bool, str, type(None)}
_MODULE_TABLES = _torch.MODULE_TABLES | _torch.MODULE_TABLES_UNUSED_IN_A_STEP

Place = tuple[Any, Any, Tensor]  # a dictionary or a list, a key, and the tensor that is there
_Build = Callable[[Iterator[Tensor]], Any]


def is_composite(weight: Tensor) -> bool:
    if _torch.type_of(weight) is nn.Parameter or weight.requires_grad or _torch.is_shard(weight):
        return False
    return _torch.is_wrapper(weight) or _torch.is_plain(weight)


@dataclass(eq=False)
class CompositeLayer:
    module: nn.Module
    weights: list[Tensor]

    def places(self) -> list[Place]:
        """Where its attributes hold tensors now. Wrappers are left closed."""
        found: list[Place] = []
        seen: set[int] = set()
        for holder in self.module, *self.weights:
            if not (isinstance(holder, Tensor) and _torch.is_wrapper(holder)):
                _find_places(vars(holder), found, seen, 0)
        return found

    def tensors(self) -> list[Tensor]:
        """Every part, the weights first."""
        own = [part for weight in self.weights for part in parts_of(weight)]
        return [*dict.fromkeys([*own, *(tensor for _, _, tensor in self.places())])]


def composite_layers(model: nn.Module) -> list[CompositeLayer]:
    found = (
        CompositeLayer(module, [*filter(is_composite, module.parameters(recurse=False))])
        for module in model.modules()
    )
    return [layer for layer in found if layer.weights]


def parts_of(weight: Tensor) -> list[Tensor]:
    return take_apart(weight, _torch.is_plain)[0] if is_composite(weight) else [weight]


def take_apart(
    value: Any, is_wanted: Callable[[Tensor], bool]
) -> tuple[list[Tensor], Callable[[list[Tensor]], Any]]:
    """The wanted tensors within it, and what makes a copy of it with others in their places.
    That keeps none of them alive, and shares with `value` all that leads to none of them."""
    found: list[Tensor] = []
    build = _builder(value, is_wanted, found, ()) or (lambda _: value)
    return found, lambda tensors: build(iter(tensors))


def _builder(
    value: Any, is_wanted: Callable[[Tensor], bool], found: list[Tensor], path: tuple[int, ...]
) -> _Build | None:
    kind = _torch.type_of(value)
    if kind in _PLAIN or id(value) in path or len(path) > _DEEPEST:
        return None
    items: dict[Any, Any]
    make: Callable[[dict[Any, Any]], Any]
    if isinstance(value, Tensor) and _torch.is_wrapper(value):
        if value.requires_grad or value.is_nested:
            return None
        items, make = _torch.unwrap_tensor(value)
    elif isinstance(value, Tensor):
        if not is_wanted(value):
            return None
        found.append(value)
        if kind in (Tensor, nn.Parameter):
            return next
        attributes = _items_builder(vars(value), is_wanted, found, (*path, id(value)))[0]
        return lambda tensors: _torch.as_subclass(kind, next(tensors), attributes(tensors))
    elif kind is dict:
        items, make = value, dict
    elif kind in (list, tuple):
        items, make = dict(enumerate(value)), lambda items: kind(items.values())
    elif _is_record(value):
        items, make = vars(value), _record_maker(kind)
    else:
        return None
    build, has_any = _items_builder(items, is_wanted, found, (*path, id(value)))
    return (lambda tensors: make(build(tensors))) if has_any else None


def _items_builder(
    items: dict[Any, Any],
    is_wanted: Callable[[Tensor], bool],
    found: list[Tensor],
    path: tuple[int, ...],
) -> tuple[_Build, bool]:
    rest = copy.copy(items)
    builders = {}
    for key, item in items.items():
        if build := _builder(item, is_wanted, found, path):
            builders[key], rest[key] = build, None

    def build_all(tensors: Iterator[Tensor]) -> dict[Any, Any]:
        return rest | {key: build(tensors) for key, build in builders.items()}

    return build_all, bool(builders)


def _record_maker(kind: type) -> Callable[[dict[str, Any]], Any]:
    def make(attributes: dict[str, Any]) -> Any:
        record: Any = object.__new__(kind)
        vars(record).update(attributes)
        return record

    return make


def _is_record(value: Any) -> bool:
    """An object that is no more than its attributes."""
    kind: Any = type(value)
    is_simple = kind.__new__ is object.__new__ and kind.__dictoffset__ != 0
    return is_simple and not (callable(value) or isinstance(value, ModuleType))


def _find_places(table: Any, found: list[Place], seen: set[int], depth: int) -> None:
    if id(table) in seen or depth > _DEEPEST:
        return
    seen.add(id(table))
    for key, item in table.items() if type(table) is dict else enumerate(table):
        kind = _torch.type_of(item)
        if kind in _PLAIN or key in _MODULE_TABLES:
            continue
        if kind is Tensor:
            if _torch.is_plain(item) and not item.requires_grad:
                found.append((table, key, item))
        elif kind is dict or kind is list:
            _find_places(item, found, seen, depth + 1)
        elif _is_record(item):
            _find_places(vars(item), found, seen, depth + 1)
