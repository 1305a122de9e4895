"""The gradients that a step accumulates."""

from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import _core, _torch

if TYPE_CHECKING:
    from .._distributed.data_parallel import DataParallel
    from .._savings.mover import Mover

_NARROW = (torch.float16, torch.bfloat16)


class Gradients:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._model = model
        self._optimizer = optimizer
        self._wide_sums: dict[Tensor, Tensor] = {}
        self.widened_bytes = 0  # of those on the device
        # Leaves of the loss that belong to neither; their owners expect gradients to add up.
        self._foreign: dict[Tensor, Tensor | None] = {}
        self.scans = 0
        self.parallel: DataParallel | None = None  # whose ranks sum theirs
        self.are_lent = False  # to a framework, which needs them between our steps
        self._scan()

    def refresh(self) -> bool:
        """Notices parameters that were added, replaced or thawed. Frozen ones just take less."""
        if self.parallel is not None:
            self.parallel.settle()
        groups = self._groups()
        same = len(groups) == len(self._known_groups) and all(
            map(_core.are_identical, groups, self._known_groups)
        )
        stale = not same or any(one.requires_grad for one in self._frozen)
        if stale:
            self._scan()
            if self.parallel is not None:
                self.parallel.rescan(self.trained)
        return stale

    def _groups(self) -> list[list[Tensor]]:
        groups = self._optimizer.param_groups if self._optimizer else ()
        return [one if type(one := group["params"]) is list else [*one] for group in groups]

    def _scan(self) -> None:
        self.scans += 1
        self._known_groups = [[*one] for one in self._groups()]
        self.optimized: list[Tensor] = [*chain(*self._known_groups)]
        self.parameters = list(dict.fromkeys([*self._model.parameters(), *self.optimized]))
        for one in self.parameters:
            self._foreign.pop(one, None)
        self.trained = [one for one in self.parameters if one.requires_grad]
        self._frozen = [one for one in self.parameters if not one.requires_grad]
        self._narrow = [one for one in self.trained if one.dtype in _NARROW]
        self.bytes = sum(_torch.local(one).nbytes for one in self.trained)
        self.wide_sum_bytes = sum(4 * _torch.local(one).numel() for one in self._narrow)
        # Looking a token up costs nothing, however large the table.
        layers = [one for one in self._model.modules() if not isinstance(one, nn.Embedding)]
        used = {one for layer in layers for one in layer.parameters(recurse=False)}
        self.elements = sum(one.numel() for one in used)

    def leaves(self) -> list[Tensor]:
        """The trained tensors that the function computes with."""
        return self.parallel.leaves(self.trained) if self.parallel else self.trained

    def present(self) -> list[Tensor]:
        """This rank's part of each gradient there is."""
        return [_torch.local(one.grad) for one in self.trained if one.grad is not None]

    def describe(self, work: _core.Work, training: bool) -> None:
        work.parameters = self.elements
        work.parameter_tensors = len(self.parameters)
        if training:
            work.gradient_bytes = self.bytes
            work.wide_sum_bytes = self.wide_sum_bytes

    def find_foreign(self, loss: Tensor) -> None:
        seen, stack = set(), [loss.grad_fn]
        ours = set(self.parameters)
        while stack:
            node = stack.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            stack.extend(child for child, _ in node.next_functions)
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and leaf not in ours and leaf not in self._foreign:
                self._foreign[leaf], leaf.grad = leaf.grad, None

    def begin(self) -> None:
        for leaf in self._foreign:
            self._foreign[leaf] = leaf.grad
        self.clear()

    def clear(self) -> None:
        self._wide_sums.clear()
        self.widened_bytes = 0
        for one in chain(self.parameters, self._foreign):
            one.grad = None

    def end(self) -> None:
        """Gives foreign parameters back what they had, beside what the step has left them."""
        for leaf, before in self._foreign.items():
            if before is not None:
                leaf.grad = before if leaf.grad is None else before.add_(leaf.grad)
            self._foreign[leaf] = None

    def widen(self, mover: "Mover | None") -> None:
        """Moves 16-bit gradients into float32 sums, on the device or in the lower tier."""
        for one in self._narrow:
            if one.grad is None or one.grad.is_sparse:
                continue
            if one in self._wide_sums:
                self._wide_sums[one].add_(one.grad)
            elif mover and mover.is_lower(one.grad):
                like = torch.empty_like(one.grad, dtype=torch.float32, device="meta")
                self._wide_sums[one] = mover.copy_to_lower(one.grad, mover.lower_like(like))
            else:
                self._wide_sums[one] = one.grad.float()
                self.widened_bytes += _torch.local(self._wide_sums[one]).nbytes
            one.grad.zero_()

    def narrow(self, mover: "Mover | None") -> None:
        self.widened_bytes = 0
        while self._wide_sums:
            one, total = self._wide_sums.popitem()
            if one.grad is not None and mover and mover.is_lower(one.grad):
                mover.copy_to_lower(total.add_(one.grad), one.grad)
            elif one.grad is not None:
                one.grad.copy_(total.add_(one.grad))

    def release(self) -> bool:
        """Drops what the last step left behind, and says whether there was anything."""
        if self.are_lent:
            return False
        found = any(one.grad is not None for one in self.parameters)
        for one in self.parameters:
            one.grad = None
        return found
