"""Takes nested batches and outputs apart, and puts them together again."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._core import InvalidInput

DEEPEST = 64

_Builder = Callable[[Iterator[Any]], Any]


class Tree:
    """Leaves are tensors, lists of plain values (one text for each sample, say), and the rest."""

    def __init__(self, root: Any, name: str, into_objects: bool = False) -> None:
        """`into_objects` also takes apart any object that has attributes, such as a cache."""
        self._into_objects = into_objects
        self.leaves: list[Any] = []
        self._name = name
        self._paths: list[tuple[Hashable, ...]] = []
        self._build = self._take_apart(root, ())

    @property
    def structure(self) -> Hashable:
        return tuple(self._paths)

    def name(self, leaf: int) -> str:
        return self._name + "".join(f"[{key!r}]" for key in self._paths[leaf])

    def build(self, leaves: Sequence[Any]) -> Any:
        """New containers of the same types, so that what is done to them leaves ours alone."""
        return self._build(iter(leaves))

    def _take_apart(self, node: Any, path: tuple[Hashable, ...]) -> _Builder:
        children = None if isinstance(node, Tensor) else _children(node)
        if children is None and self._into_objects and _is_record(node):
            children = vars(node)
        if children is None:
            self.leaves.append(node)
            self._paths.append(path)
            return next
        if len(path) >= DEEPEST:
            raise InvalidInput(f"The {self._name} holds itself, or is nested over {DEEPEST} deep.")
        builders = {key: self._take_apart(child, (*path, key)) for key, child in children.items()}
        return lambda leaves: _rebuild(node, {key: make(leaves) for key, make in builders.items()})


def _children(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, (list, tuple)) and not isinstance(node, PackedSequence):
        plain = node and all(isinstance(item, (str, bytes, int, float)) for item in node)
        return None if plain and not hasattr(node, "_fields") else dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _is_record(node: Any) -> bool:
    return hasattr(node, "__dict__") and not callable(node) and not isinstance(node, (Tensor, Enum))


def _rebuild(node: Any, children: dict[Any, Any]) -> Any:
    kind = type(node)
    if kind is dict:
        return children
    if isinstance(node, (list, tuple)):
        return kind(*children.values()) if hasattr(node, "_fields") else kind(children.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return kind(children)
    twin = copy.copy(node)
    for key, child in children.items():
        if isinstance(twin, MutableMapping):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)
    return twin
