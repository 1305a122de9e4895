"""The one walker of nested batches, arguments and outputs."""

import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core import InvalidInput

DEEPEST = 64
T = TypeVar("T", bound=Tensor)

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
        self.paths: list[tuple[Hashable, ...]] = []
        self._holds_containers = False
        self._containers: list[tuple[Any, dict[Any, Any]]] = []  # each with its children
        self._form = self._take_apart(root, ())

    @property
    def structure(self) -> Hashable:
        return tuple(self.paths)

    def name(self, leaf: int) -> str:
        return self._name + "".join([f"[{key!r}]" for key in self.paths[leaf]])

    def build(self, leaves: Sequence[Any]) -> Any:
        """New containers of the same types, so that what is done to them leaves ours alone."""
        return leaves[0] if self._form is None else _build(*self._form, iter(leaves))

    def replace(self, leaves: list[Any]) -> None:
        """Afterwards it keeps none of its earlier leaves alive."""
        if self._holds_containers:
            root, self.leaves, self.paths = self.build(leaves), [], []
            self._form = self._take_apart(root, ())
        self.leaves, self._containers = leaves, []

    def changed_containers(self) -> list[tuple[Any, dict[Any, Any]]]:
        """Those that hold something else now, each with what it held."""
        return [
            (node, before)
            for node, before in self._containers
            if [*(now := _children_of(node, self._into_objects) or {})] != [*before]
            or any(map(operator.is_not, now.values(), before.values()))
        ]

    def restore_containers(self) -> None:
        for node, children in self.changed_containers():
            if isinstance(node, list):
                node[:] = children.values()
            else:
                if isinstance(node, MutableMapping):
                    node.clear()
                _set_children(node, children)

    def _take_apart(self, node: Any, path: tuple[Hashable, ...]) -> _Form:
        kind = type(node)
        children = None if kind in _LEAF_TYPES else node if kind is dict else self._children(node)
        if children is None:
            self.leaves.append(node)
            self.paths.append(path)
            return None
        if len(path) >= DEEPEST:
            raise InvalidInput(f"The {self._name} holds itself, or is nested over {DEEPEST} deep.")
        forms = {}
        self._containers.append((node, dict(children)))
        for key, child in children.items():
            forms[key] = self._take_apart(child, (*path, key))
        if kind is dict or kind is tuple or kind is list:
            return kind, forms
        self._holds_containers = True
        return node, forms

    def _children(self, node: Any) -> Mapping[Any, Any] | None:
        if isinstance(node, (PackedSequence, deque)) or _is_list_of_scalars(node):
            return None
        return _children_of(node, self._into_objects)


def tensors_in(value: Any, into_objects: bool = False) -> list[Tensor]:
    """In order. A container that occurs twice, or holds itself, is entered once."""
    if isinstance(value, Tensor):
        return [value]
    tensors: list[Tensor] = []
    entered: dict[int, Any] = {}  # keeps them alive, so that no id is used again
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, Tensor):
            tensors.append(node)
        elif (kind := type(node)) is tuple:
            pending += node[::-1]
        elif kind not in _LEAF_TYPES and id(node) not in entered:
            entered[id(node)] = node
            if kind is list:
                pending += node[::-1]
            elif (children := _children_of(node, into_objects)) is not None:
                pending += [*children.values()][::-1]
    return tensors


def map_tensors(kind: type[T], function: Callable[[T], Any], value: Any) -> Any:
    """Replaces each tensor of a `kind`. Only containers in which something changes are rebuilt."""
    return _mapped(kind, function, value, ())


def _mapped(kind: type[T], function: Callable[[T], Any], node: Any, above: tuple[int, ...]) -> Any:
    if isinstance(node, kind):
        return function(node)
    if id(node) in above or (children := _children_of(node, into_objects=False)) is None:
        return node
    above, new, is_same = (*above, id(node)), {}, True
    for key, child in children.items():
        new[key] = _mapped(kind, function, child, above)
        is_same &= new[key] is child
    return node if is_same else _rebuilt(node, new)


def _is_list_of_scalars(node: Any) -> bool:
    if not isinstance(node, (list, tuple)) or not node or hasattr(node, "_fields"):
        return False
    return all(isinstance(item, _SCALARS) for item in node)


def _children_of(node: Any, into_objects: bool) -> Mapping[Any, Any] | None:
    """None if it is no container."""
    if type(node) in _LEAF_TYPES or isinstance(node, Tensor):
        return None
    if isinstance(node, (list, tuple, deque)):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return node
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node))
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    if not into_objects or callable(node) or isinstance(node, (Enum, ModuleType)):
        return None
    return getattr(node, "__dict__", None)


def _build(node: Any, forms: dict[Any, _Form], leaves: Iterator[Any]) -> Any:
    children = {}
    for key, form in forms.items():
        children[key] = next(leaves) if form is None else _build(*form, leaves)
    if node is dict:
        return children
    if node is tuple or node is list:
        return node(children.values())
    return _rebuilt(node, children)


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    """A container like `node`, with other children."""
    kind = type(node)
    if isinstance(node, (list, tuple)):
        return kind(*children.values()) if hasattr(node, "_fields") else kind(children.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return kind(children)
    twin = copy.copy(node)
    _set_children(twin, children)
    return twin


def _set_children(node: Any, children: dict[Any, Any]) -> None:
    for key, child in children.items():
        if isinstance(node, (MutableMapping, deque)):
            node[key] = child
        else:
            object.__setattr__(node, key, child)
