"""What autograd's nodes hold."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_SAVED_NAMES: WeakKeyDictionary[type, list[str]] = WeakKeyDictionary()


def node_order(node: Any) -> int:
    """Nodes that a thread made later have higher numbers."""
    return int(node._sequence_nr())


def latest_node_order() -> int:
    """That of the node which this thread has made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def tensors_saved_by(node: Any) -> Iterator[Tensor]:
    """Unpacks nothing, so it starts no recomputation and no transfer."""
    kind: type = type(node)
    if (names := _SAVED_NAMES.get(kind)) is None:
        names = _SAVED_NAMES[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    for name in names:
        try:
            saved = getattr(node, name)
        except RuntimeError:  # the backward pass has freed it
            continue
        for value in saved if isinstance(saved, (tuple, list)) else [saved]:
            if isinstance(data := getattr(value, "data", None), Tensor):
                yield data
