"""Takes nested batches and outputs apart, and puts them together again."""

import copy
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core import InvalidInput

DEEPEST = 64

_SCALARS = str, bytes, int, float
_LEAF_TYPES = frozenset((Tensor, type(None), bool, *_SCALARS))
# None for a leaf. Otherwise a container, or its type if that says all, and its children's forms.
_Form = tuple[Any, dict[Any, "_Form"]] | None


class Tree:
    """Leaves are tensors, lists of plain values (one text for each sample, say), and the rest."""

    def __init__(self, root: Any, name: str, into_objects: bool = False) -> None:
        """`into_objects` also takes apart any object that has attributes, such as a cache."""
        self._into_objects = into_objects
        self.leaves: list[Any] = []
        self._name = name
        self._paths: list[tuple[Hashable, ...]] = []
        self._holds_containers = False
        self._form = self._take_apart(root, ())

    @property
    def structure(self) -> Hashable:
        return tuple(self._paths)

    def name(self, leaf: int) -> str:
        return self._name + "".join([f"[{key!r}]" for key in self._paths[leaf]])

    def build(self, leaves: Sequence[Any]) -> Any:
        """New containers of the same types, so that what is done to them leaves ours alone."""
        return leaves[0] if self._form is None else _build(*self._form, iter(leaves))

    def replace(self, leaves: list[Any]) -> None:
        """Afterwards it keeps none of its earlier leaves alive."""
        if self._holds_containers:
            root, self.leaves, self._paths = self.build(leaves), [], []
            self._form = self._take_apart(root, ())
        self.leaves = leaves

    def _take_apart(self, node: Any, path: tuple[Hashable, ...]) -> _Form:
        kind = type(node)
        children = None if kind in _LEAF_TYPES else node if kind is dict else self._children(node)
        if children is None:
            self.leaves.append(node)
            self._paths.append(path)
            return None
        if len(path) >= DEEPEST:
            raise InvalidInput(f"The {self._name} holds itself, or is nested over {DEEPEST} deep.")
        forms = {}
        for key, child in children.items():
            forms[key] = self._take_apart(child, (*path, key))
        if kind is dict or kind is tuple or kind is list:
            return kind, forms
        self._holds_containers = True
        return node, forms

    def _children(self, node: Any) -> Mapping[Any, Any] | None:
        if isinstance(node, (list, tuple)) and not isinstance(node, PackedSequence):
            for item in node:
                if not isinstance(item, _SCALARS):
                    return dict(enumerate(node))
            return None if node and not hasattr(node, "_fields") else dict(enumerate(node))
        if isinstance(node, Tensor):
            return None
        if isinstance(node, Mapping):
            return node
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        is_record = hasattr(node, "__dict__") and not callable(node) and not isinstance(node, Enum)
        return vars(node) if self._into_objects and is_record else None


def _build(node: Any, forms: dict[Any, _Form], leaves: Iterator[Any]) -> Any:
    children = {}
    for key, form in forms.items():
        children[key] = next(leaves) if form is None else _build(*form, leaves)
    if node is dict:
        return children
    if node is tuple or node is list:
        return node(children.values())
    kind = type(node)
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
