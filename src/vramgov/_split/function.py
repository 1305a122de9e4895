"""The user's function, as it is called on a batch or on a part of one."""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.batch import Entry, map_leaves
from .._batch.tree import Tree
from .._core import InvalidInput
from .._memory.transfers import to_device
from .._signals import interruptible
from .._trace.calls import Refusal

_AS_IT_IS = nullcontext()


class Returned(NamedTuple):
    loss: Tensor | None
    value: Any  # the extras, or in evaluation all that was returned
    entries: dict[Any, Any]  # that the function has set in a batch that is a dictionary


@dataclass(slots=True)
class BatchFunction:
    function: Callable[[Any], Any]
    device: torch.device
    trains: bool
    may_skip: bool = False  # whether a loss of None means that the batch is to be left out
    # Whether the batch is on the device, so that what the function does to it must last.
    shares_batch: bool = False

    def place(self, leaves: Sequence[Any]) -> list[Any]:
        device = self.device
        return map_leaves(lambda leaf: to_device(leaf, device), leaves)

    def call(
        self, tree: Tree, placed: Sequence[Any], watch: AbstractContextManager[Any] = _AS_IT_IS
    ) -> Returned:
        """On new containers."""
        batch = tree.build(placed)
        built = Tree(batch, "batch") if self.shares_batch else None
        returned = self.call_on(batch, watch)
        for container, before in built.changed_containers() if built else ():
            if container is not batch or not isinstance(batch, MutableMapping):
                raise Refusal("the function changes a container within its batch")
            for key in (*before, *batch):
                if (value := batch.get(key, Entry.REMOVED)) is not before.get(key, before):
                    returned.entries[key] = value
        return returned

    def call_on(self, batch: Any, watch: AbstractContextManager[Any]) -> Returned:
        try:
            with watch, interruptible():
                output = self.function(batch)
        finally:
            torch.clear_autocast_cache()  # it holds casts of the weights, and their graph
        if not self.trains:
            return Returned(None, output, {})
        loss, extras = loss_and_extras(output)
        if not (loss is None and self.may_skip):
            _require_loss(loss)
        return Returned(loss, extras, {})


def loss_and_extras(output: Any) -> tuple[Any, Any]:
    if isinstance(output, tuple | list) and len(output) > 1:
        return output[0], output[1] if len(output) == 2 else tuple(output[1:])
    return output, None


def _require_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        hint = " Did you leave out the labels?" if loss is None else ""
        raise InvalidInput(
            "The loss function must return a scalar tensor, or (loss, extras), but its loss is of "
            f"type {type(loss).__name__}.{hint}"
        )
    if loss.numel() != 1:
        raise InvalidInput(
            f"The loss must be a scalar, but it has shape {tuple(loss.shape)}. Reduce it with "
            ".mean() or .sum()."
        )
    if not loss.requires_grad:
        raise InvalidInput(
            "The loss does not depend on any trainable parameter: it was detached, was computed "
            "under no_grad, or the model is frozen."
        )
