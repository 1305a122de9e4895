"""What autograd's nodes hold."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor


def node_order(node: Any) -> int:
    """Nodes that a thread made later have higher numbers."""
    return int(node._sequence_nr())


def tensors_saved_by(node: Any) -> Iterator[Tensor]:
    """Unpacks nothing, so it starts no recomputation and no transfer."""
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # the backward pass has freed it
            continue
        for one in saved if isinstance(saved, (tuple, list)) else [saved]:
            if isinstance(data := getattr(one, "data", None), Tensor):
                yield data


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
