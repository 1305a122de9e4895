"""What autograd's nodes hold."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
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


def function_contexts(outputs: list[Tensor], first_order: int) -> list[Any]:
    """Of the `autograd.Function`s that have led to `outputs` from that node on, oldest first."""
    found, due = set(), [tensor.grad_fn for tensor in outputs]
    while due:
        node = due.pop()
        if node is not None and node not in found and node_order(node) >= first_order:
            found.add(node)
            due += [earlier for earlier, _ in node.next_functions]
    kind = torch.autograd.function.BackwardCFunction
    return sorted((node for node in found if isinstance(node, kind)), key=node_order)


def around_function_backward(
    context: Any, around: Callable[[Any], AbstractContextManager[None]]
) -> None:
    """Its `backward` runs in `around(context)`, after all hooks of its node."""
    reference = weakref.ref(context)

    def run(method: Callable[..., Any], *gradients: Any) -> Any:
        with around(reference()):
            return method(reference(), *gradients)

    for name in ("apply", "apply_boxed"):
        if method := getattr(type(context), name, None):
            setattr(context, name, partial(run, method))
