"""Counts a whole batch's targets before its first piece runs, by repeating the few operators that
led from the batch to the count."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import _core, _torch
from .._memory.transfers import to_device
from .calls import Call, View, any_batch_size, literal_values, literals, tensors_in

_LONGEST = 32
_HOST = torch.device("cpu")
# These come and go with a piece's strides, and do not change values.
_NOT_GUARDED = {"clone", "alias", "detach"}


@dataclass(frozen=True)
class Guard:
    """A call that a live run must make, or else the program counts something else."""

    op: int
    literals: Hashable
    constants: tuple[tuple[str, int], ...]  # the identities of tensors from outside the function
    leaves: tuple[tuple[str, int], ...]  # arguments that are views of the batch's tensors

    def admits(self, schema: _torch.Schema, given: dict[str, Any], piece: Sequence[Any]) -> bool:
        return (
            all(id(given[name]) == identity for name, identity in self.constants)
            and all(
                isinstance(given[name], Tensor)
                and _torch.storage_id(given[name]) == _torch.storage_id(piece[leaf])
                for name, leaf in self.leaves
            )
            and literals(schema, given) == self.literals
        )


@dataclass(frozen=True)
class Program:
    calls: tuple[Call, ...]  # the last is the site's
    leaves: dict[View, int]
    guards: tuple[Guard, ...]
    counts_targets: bool

    @cached_property
    def constants(self) -> list[Tensor]:
        return [one for call in self.calls for _, one in call.inputs() if isinstance(one, Tensor)]

    @cached_property
    def _writes(self) -> bool:
        return any(call.schema.written for call in self.calls)

    @cached_property
    def _steps(self) -> list[tuple[Call, dict[str, Any], list[str]]]:
        """Each call with its arguments, and the names of those that depend on the run."""
        steps = []
        for call in self.calls:
            given = any_batch_size(call.schema, call.arguments)
            names = {name for name, _ in call.inputs()}
            names |= {name for name, one in given.items() if isinstance(one, torch.device)}
            steps.append((call, given, [*names]))
        return steps

    @cached_property
    def has_weights(self) -> bool:
        return self.calls[-1].arguments.get("weight") is not None

    def run(self, leaves: Sequence[Any]) -> Tensor:
        """The count; for targets, what each of them adds to it.

        Runs where the batch is, unless a constant is on the GPU, and so never waits for it.
        """
        used = [leaves[i] for i in self.leaves.values()]
        devices = [one.device for one in (*used, *self.constants) if one.is_cuda]
        device, writes = devices[0] if devices else _HOST, self._writes
        values: dict[View, Tensor] = {
            view: to_device(leaf, device, writes)
            for view, leaf in zip(self.leaves, used, strict=True)
        }

        def resolve(item: Any) -> Any:
            if isinstance(item, torch.device):
                return device
            if isinstance(item, Tensor):
                return to_device(item, device, writes)
            return values.get(item) if isinstance(item, View) else item

        for call, arguments, names in self._steps:
            given = arguments.copy()
            for name in names:
                value = given[name]
                given[name] = list(map(resolve, value)) if type(value) is list else resolve(value)
            if self.counts_targets and call is self.calls[-1]:
                return _count_targets(given["target"], given["weight"], given["ignore_index"])
            if call.schema.name in ("view", "_unsafe_view") and "size" in given:
                result = given["self"].reshape(given["size"])
            else:
                result = call.schema.call(**given)
            values.update(zip(call.outputs, tensors_in(result), strict=True))
        return values[self.calls[-1].outputs[0]]


def _count_targets(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counted = target != ignore_index
    if weight is None:
        return counted
    return weight[target.long() * counted] * counted


def extract(
    calls: Sequence[Call], site: int, kind: _core.SiteKind, leaves: dict[View, int]
) -> Program | None:
    """The calls that `calls[site]` counts from, if they are few and need only the batch."""
    if kind is _core.SiteKind.MEAN_OF_ROWS:
        return None
    counts_targets = kind is _core.SiteKind.MEAN_OF_TARGETS
    chosen = [calls[site]]
    needed = {
        one
        for name, one in calls[site].inputs()
        if isinstance(one, View) and not (counts_targets and name == "self")
    }
    for call in reversed(calls[:site]):
        storages = {view.storage for view in needed}
        written = [one for name, one in call.inputs() if name in call.schema.written]
        changes_one = any(isinstance(one, View) and one.storage in storages for one in written)
        if needed.isdisjoint(call.outputs) and not changes_one:
            continue
        changes_state = any(isinstance(one, Tensor) for one in written)
        if call.schema.random or changes_state or len(chosen) == _LONGEST:
            return None
        chosen.append(call)
        needed.difference_update(call.outputs)
        needed.update(one for _, one in call.inputs() if isinstance(one, View))

    chosen.reverse()
    sources = {view.storage: leaves[view] for view in needed & leaves.keys()}
    guards = tuple(_guard(call, sources) for call in chosen if _needs_guard(call, leaves))
    if not needed <= leaves.keys():
        return None
    program = Program(
        tuple(chosen), {view: leaves[view] for view in needed}, guards, counts_targets
    )
    return None if any(one.requires_grad or one.ndim > 1 for one in program.constants) else program


def _needs_guard(call: Call, leaves: dict[View, int]) -> bool:
    if call.schema.name == "clone" and call.arguments["self"] in leaves:
        return True
    size = any_batch_size(call.schema, call.arguments).get("size")
    return call.schema.name not in _NOT_GUARDED and size != [-1]


def _guard(call: Call, leaf_storages: dict[int, int]) -> Guard:
    leaves = [
        (name, leaf_storages[value.storage])
        for name, value in call.arguments.items()
        if isinstance(value, View) and value.storage in leaf_storages
    ]
    by_value = literal_values(call.schema, call.arguments) is not None
    constants = [
        (name, id(value))
        for name, value in call.arguments.items()
        if isinstance(value, Tensor) and not by_value
    ]
    return Guard(id(call.schema.op), call.literals, tuple(constants), tuple(leaves))
