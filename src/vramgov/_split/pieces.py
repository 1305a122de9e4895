"""Runs a batch piece by piece, by a recipe."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _core, _torch
from .._batch.batch import Batch, Cut
from .._batch.tree import Tree
from .._engine.job import Job
from .._memory.oom import is_device_fault, is_out_of_memory
from .neutral import forward_only
from .outputs import Outputs
from .recipe import Recipe, Refusal
from .replay import Program
from .watch import Watch, same_numbers

Backward = Callable[[Tensor, float | Tensor], None]  # of a loss times its weight


@dataclass
class Unchecked(Exception):
    """A piece ran operators that the recipe was not made for."""

    signature: int
    cut: Cut
    complete: bool  # whether it met every site
    first_signature: int
    first_cut: Cut


class Stale(Exception):
    """The function no longer counts or calls as was expected, which is forgotten. Try again."""


@dataclass
class Run:
    job: Job
    recipe: Recipe
    batch: Batch
    cuts: Sequence[Cut]
    # In a check every piece is watched in full, and its operators are taken as they come.
    checking: bool = False
    backward: Backward | None = None
    accumulating: bool = False  # whether gradients are in memory from the start

    def __post_init__(self) -> None:
        self._first_signature: int | None = None
        self._numbers: dict[int, list[float]] = {}
        self._samples = self.batch.samples  # of all ranks
        self._totals: dict[int, Tensor] = {}
        self._idle_passes = 0

    def __call__(self) -> Any:
        # A hook on a parameter may clip its gradient, so it must see the whole batch's.
        trained = self.job.rig.gradients.trained if self.backward else []
        self._has_hooks = _torch.has_gradient_hooks(trained)
        # A replay would overwrite the earlier pieces' gradients, and hide its calls from the watch.
        with _torch.without_cuda_graphs():
            if not self._has_hooks:
                return self._run()
            with _torch.suspended_hooks(trained) as run_hooks:
                output = self._run()
                run_hooks()
        return output

    def _run(self) -> Any:
        job = self.job
        self._outputs = Outputs(self.recipe.method, self.batch.samples)
        self._parallel = job.rig.gradients.parallel if not self.checking else None
        self._is_in_step = bool(
            self._parallel and self._parallel.is_sharded
        )  # with the other ranks
        measured = self.backward is not None or not job.training
        passes = max(len(self.cuts), self._parallel.passes if self._parallel else 0)
        self._idle_passes = passes - len(self.cuts)
        widen = self.backward is not None and passes > _core.PIECES_PER_WIDE_SUM
        mover = executor.mover if (executor := job.rig.savings.executor) else None
        job.enter("count of the targets")
        self._weigh()

        for index, (cut, tree, leaves) in enumerate(self._passes(accumulates=True)):
            if index < len(self.cuts):
                self._run_piece(index, cut, tree, leaves)
            else:
                self._run_idly(tree, leaves)
            if measured:
                job.measure()
            if widen and (index + 1) % _core.PIECES_PER_WIDE_SUM == 0:
                job.rig.gradients.widen(mover)
        if widen:
            job.rig.gradients.narrow(mover)
        return self._outputs.result()

    def _passes(self, accumulates: bool) -> Iterator[tuple[Cut, Tree, list[Any]]]:
        """Where other ranks have more pieces and need this one's shards, the last comes again."""
        pieces = self.batch.pieces(self.cuts)
        for index, cut in enumerate([*self.cuts, *[self.cuts[-1]] * self._idle_passes]):
            beside_gradients = accumulates and (index > 0 or self.accumulating)
            self.job.enter("forward pass", len(cut.rows), self._elements(cut), beside_gradients)
            if index < len(self.cuts):
                piece = next(pieces)
            yield cut, *piece

    def _run_idly(self, tree: Tree, leaves: list[Any]) -> None:
        assert self._parallel is not None and self.backward is not None
        self.job.rig.state.restore_tensors()
        loss = self.job.forward(tree, leaves)[0]
        self._parallel.is_muted = True
        self.backward(loss, 1.0)
        self._parallel.is_muted = False

    def _elements(self, cut: Cut) -> int:
        leaves = self.batch.tree.leaves
        trimmed: int = sum(
            leaves[i].numel() // leaves[i].shape[1] * (leaves[i].shape[1] - width)
            for i, width in cut.widths.items()
        )
        return self.batch.elements_per_sample - trimmed // self.batch.samples

    def _share(self, cut: Cut) -> float:
        return len(cut.rows) / self._samples

    def _weigh(self) -> None:
        recipe = self.recipe
        for program in (recipe.programs or {}).values() if self._is_in_step else ():
            if any(isinstance(one, nn.Parameter) for one in program.constants):
                recipe.programs = None  # a gathered one has no memory between passes
        counts = None if recipe.programs is None else self._count_by(recipe.programs)
        if counts and recipe.weighs_by_targets:
            self._weights: Sequence[float | Tensor] = _shares_of_targets(counts[0], self.cuts)
            return
        totals = counts and {i: one.sum(dtype=torch.float64) for i, one in counts.items()}
        self._weights = [1.0 if recipe.method.adds_up else self._share(cut) for cut in self.cuts]
        if totals is None:
            self._count_in_a_pass()
        elif not recipe.weighs_by_targets:
            self._totals = totals

    def _count_by(self, programs: dict[int, Program]) -> dict[int, Tensor]:
        try:
            return {i: program.run(self.batch.tree.leaves) for i, program in programs.items()}
        except (RuntimeError, IndexError) as error:
            if is_device_fault(error) or is_out_of_memory(error, refused=False):
                raise
            self.recipe.programs = None
            raise Stale from None

    def _count_in_a_pass(self) -> None:
        recipe = self.recipe
        random_state = self.job.rig.state.random_state()
        for _ in range(recipe.method.count_depth):
            sums: dict[int, Tensor] = {}
            for index, (cut, tree, leaves) in enumerate(self._passes(accumulates=False)):
                watch = Watch(recipe, self._share(cut), self._totals, quick=not self.checking)
                with forward_only():
                    self.job.forward(tree, leaves, watch.over)
                if index < len(self.cuts):
                    sums |= {i: sums.get(i, 0) + count for i, count in watch.counts.items()}
                self.job.rig.state.restore_tensors()
            self._totals = sums
            random_state.restore()

    def _run_piece(self, index: int, cut: Cut, tree: Tree, leaves: list[Any]) -> None:
        recipe = self.recipe
        if index > 0 and not recipe.approximate:
            self.job.rig.state.restore_tensors()  # so that a step changes its buffers once
        output = self._forward(index, cut, tree, leaves)

        weight = self._weights[index]
        self.job.phase = "joining of the outputs"
        self._outputs.add(output, cut.rows, weight)
        if self.backward is not None:
            loss = output[0]
            del output
            self.backward(loss, weight)

    def _forward(self, index: int, cut: Cut, tree: Tree, leaves: list[Any]) -> Any:
        job, recipe = self.job, self.recipe
        first = self._first_signature
        # A quick watch may have to run a piece again, which one rank in step with others cannot.
        if first is None or self.checking or self._is_in_step:
            return self._forward_exactly(index, cut, tree, leaves)
        foreign = job.habits.draws_outside_torch is not False
        random_state = None if recipe.trusting else job.rig.state.random_state(foreign)
        watch = Watch(recipe, self._share(cut), self._totals, quick=True)
        output = job.forward(tree, leaves, watch.over)

        quick_hash, signature = watch.quick_hash, None
        if quick_hash is not None and random_state is not None:
            signature = recipe.by_quick_hash.get((first, quick_hash))
            if signature is None:
                del output
                job.check_batch_is_intact()
                random_state.restore()
                job.rig.state.restore_tensors()
                watch = Watch(recipe, self._share(cut), self._totals)
                output = job.forward(tree, leaves, watch.over)
                recipe.by_quick_hash[first, quick_hash] = watch.signature
        self._admit(index, watch, watch.signature if signature is None else signature)
        return output

    def _forward_exactly(self, index: int, cut: Cut, tree: Tree, leaves: list[Any]) -> Any:
        recipe = self.recipe
        watch = Watch(recipe, self._share(cut), self._totals, all_numbers=self.checking)
        output = self.job.forward(tree, leaves, watch.over)
        self._admit(index, watch, watch.signature)
        return output

    def _admit(self, index: int, watch: Watch, signature: int) -> None:
        recipe = self.recipe
        first = self._first_signature = self._first_signature or signature
        signature = first if recipe.trusting else signature
        complete = watch.met_all_sites or recipe.approximate
        if self.checking:
            if not complete:
                raise Refusal("the function reduces some pieces in other ways than others")
        elif (
            not complete
            or signature not in recipe.signatures
            or (signature != first and frozenset((signature, first)) not in recipe.compatible)
        ):
            raise Unchecked(signature, self.cuts[index], complete, first, self.cuts[0])
        if index == 0 and any(watch.unmet_guards.values()):
            recipe.programs = None
            raise Stale
        known = self._numbers.setdefault(signature, watch.numbers)
        # Where the operators are not compared, other lists may come from other operators.
        comparable = not recipe.trusting or len(known) == len(watch.numbers)
        if comparable and not recipe.approximate and not same_numbers(known, watch.numbers):
            raise Refusal("the function computes with Python numbers that depend on the batch")


def _shares_of_targets(counted: Tensor, cuts: Sequence[Cut]) -> Sequence[float | Tensor]:
    """With no targets at all, the shares of the samples. On the host numpy is quicker."""
    sizes = [len(cut.rows) for cut in cuts]
    if counted.is_cpu:
        grid = counted.numpy().reshape(sum(sizes), -1)
        parts = [int(np.count_nonzero(grid[_as_index(cut.rows)])) for cut in cuts]
        parts, total = (parts, sum(parts)) if any(parts) else (sizes, sum(sizes))
        return [one / total for one in parts]
    each = counted.reshape(sum(sizes), -1).sum(1)
    if not all(isinstance(cut.rows, range) for cut in cuts):
        order = [row for cut in cuts for row in cut.rows]
        each = each[torch.tensor(order).to(each, non_blocking=True)]
    each += each.sum() == 0
    return list(torch.stack([one.sum() for one in each.split(sizes)]).double() / each.sum())


def _as_index(rows: Sequence[int]) -> slice | list[int]:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)


def run_whole(
    job: Job, batch: Batch, backward: Backward | None, may_use_cuda_graphs: bool = False
) -> Any:
    job.enter("forward pass", batch.samples, batch.elements_per_sample)
    with nullcontext() if may_use_cuda_graphs else _torch.without_cuda_graphs():
        output = job.forward(batch.tree, batch.tree.leaves)
        has_graphs = may_use_cuda_graphs and _torch.has_cuda_graphs()
        if job.training:
            loss, extras = output
            output = loss.detach(), None if extras is None else _detached(Tree(extras, "extras"))
            del extras
        if has_graphs:
            output = _cloned(Tree(output, "output"))
        if job.training:
            if backward is None:
                return output
            if has_graphs and job.rig.gradients.are_lent:
                _backward_into_copies(job, backward, loss)
            else:
                backward(loss, 1.0)
    job.measure()
    return output


def _backward_into_copies(job: Job, backward: Backward, loss: Tensor) -> None:
    """A framework accumulates gradients over batches, so they must leave the graphs' pool."""
    gradients = job.rig.gradients
    if gradients.parallel:
        gradients.parallel.before_last_backward(is_safe=False)
    backward(loss, 1.0)
    for parameter in gradients.trained:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


def _cloned(tree: Tree) -> Any:
    return tree.build([one.clone() if isinstance(one, Tensor) else one for one in tree.leaves])


def _detached(extras: Tree) -> Any:
    return extras.build([one.detach() if isinstance(one, Tensor) else one for one in extras.leaves])
