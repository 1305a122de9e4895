"""One call of a module, taken apart into its tensors and the rest."""

import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..._batch.tree import Tree
from ..._state import Snapshot, StateTracker, is_users_class
from ..._trace.calls import Refusal
from ..table import is_frozen_float8

Place = tuple[dict[str, Any], str]  # a module's table of parameters, and a name in it


class ModuleCall:
    """It keeps no input alive once they have been taken."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        tracker: StateTracker,
    ) -> None:
        self.module, self.forward, self._tracker = module, forward, tracker
        self.device = tracker.device
        self._tree = Tree((args, kwargs), "arguments")
        inputs = {id(leaf): leaf for leaf in self._tree.leaves if _is_input(leaf)}
        self.inputs: list[Tensor] = [*inputs.values()]
        places = {key: _Input(index) for index, key in enumerate(inputs)}
        self._tree.replace([places.get(id(leaf), leaf) for leaf in self._tree.leaves])
        self.shapes = tuple((tensor.shape, tensor.dtype) for tensor in self.inputs)

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs)

    @cached_property
    def weights(self) -> dict[Tensor, list[Place]]:
        """The parameters that a plain tensor can stand for."""
        found: dict[Tensor, list[Place]] = {}
        for table in (_torch.tensor_tables(module)[0] for module in self.module.modules()):
            for name, weight in table.items():
                # The table sees to the casts of float8 weights.
                if _is_input(weight) and not is_frozen_float8(weight):
                    found.setdefault(weight, []).append((table, name))
        return found

    @cached_property
    def settings(self) -> _torch.Settings:
        return _torch.Settings(is_users_class)

    @cached_property
    def autocast(self) -> _torch.Autocast:
        return _torch.Autocast(self.device)

    @cached_property
    def before(self) -> Snapshot:
        """Of all that the call can reach, apart from its inputs."""
        others = [leaf for leaf in self._tree.leaves if type(leaf) is not _Input]
        collected = dict(contextvars.copy_context())
        return self._tracker.snapshot([self.module, self.forward, others, collected])

    def circumstances(self) -> Hashable:
        """All that decides which operators it runs, apart from the values that it reads."""
        places = tuple(leaf.index if type(leaf) is _Input else None for leaf in self._tree.leaves)
        inputs = tuple((tensor.device, tensor.requires_grad) for tensor in self.inputs)
        weights = tuple(
            (weight.shape, weight.dtype, weight.requires_grad, *(name for _, name in places))
            for weight, places in self.weights.items()
        )
        modes = self.autocast.state, torch.is_grad_enabled(), torch.get_default_dtype()
        return self.shapes, self._tree.structure, places, inputs, weights, modes, self.before.digest

    def arguments(self, inputs: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        """In new containers."""
        leaves = [inputs[it.index] if type(it) is _Input else it for it in self._tree.leaves]
        args, kwargs = self._tree.build(leaves)
        return args, kwargs

    @contextmanager
    def standing_in(self, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """The module computes with these in place of its weights."""
        entries = [(*place, weight) for weight in stand_ins for place in self.weights[weight]]
        before = [dict.get(table, name) for table, name, _ in entries]
        try:
            for table, name, weight in entries:
                vars(stand_ins[weight]).update(vars(weight) | vars(stand_ins[weight]))
                table[name] = stand_ins[weight]
            yield
            if any(dict.get(table, name) is not stand_ins[it] for table, name, it in entries):
                raise Refusal("it replaces one of its parameters")
        finally:
            for (table, name, _), own in zip(entries, before, strict=True):
                table[name] = own


class _Input:
    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


def _is_input(leaf: Any) -> bool:
    return _torch.type_of(leaf) in (Tensor, nn.Parameter) and _torch.is_plain(leaf)
