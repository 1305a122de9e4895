"""The forward passes of one attempt's micro-batches."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._batch.batch import Batch, Cut, map_leaves
from .._batch.tree import Tree
from .._state import Snapshot
from .._trace.calls import Refusal
from .corrector import Corrector
from .function import BatchFunction, Returned
from .neutral import forward_only
from .outputs import Outputs
from .spec import SplitSpec, WholeValues
from .tracer import failure_on, raise_if_not_the_functions


class Stale(Exception):
    """The function no longer runs the operators that it did, for no reason that could be seen."""


class MicroBatch(NamedTuple):
    nth: int
    cut: Cut
    tree: Tree
    leaves: list[Any]


class MicroBatches:
    def __init__(
        self,
        function: BatchFunction,
        snapshot: Snapshot,
        batch: Batch,
        cuts: Sequence[Cut],
        spec: SplitSpec,
        whole: WholeValues,
        is_approximate: bool = False,
        hashes: bool = False,
    ) -> None:
        """If it `hashes`, it compares the names of the operators with those of earlier steps."""
        self._function, self._snapshot, self._batch = function, snapshot, batch
        self.cuts, self.spec, self._whole = cuts, spec, whole
        self._is_approximate, self._hashes = is_approximate, hashes
        self._outputs = Outputs(spec, batch)
        self._has_run = False
        self._totals: dict[int, Tensor] = {}
        self._weights: Sequence[float | Tensor] = [
            1.0 if spec.method.adds_up else len(cut.rows) / batch.samples for cut in cuts
        ]
        if spec.weighs_by_targets and whole.counts:
            self._weights = _shares_of_targets(whole.counts[0], cuts)
        elif whole.counts:
            counts = whole.counts.items()
            self._totals = {site: count.sum(dtype=torch.float64) for site, count in counts}

    def guard_with(self, guard: Callable[[Any, bool], Any]) -> None:
        """The calls from now on are real ones, which other ranks may take part in."""
        function = self._function
        self._function = dataclasses.replace(
            function, function=guard(function.function, function.trains)
        )

    def each(self, at_least: int = 0) -> Iterator[MicroBatch]:
        """If other ranks have more, and need this one's shards, the last one comes again."""
        parts = self._batch.pieces(self.cuts)
        for index in range(max(len(self.cuts), at_least)):
            if index < len(self.cuts):
                cut, (tree, leaves) = self.cuts[index], next(parts)
            yield MicroBatch(index, cut, tree, leaves)

    @property
    def counting_rounds(self) -> int:
        return self.spec.method.count_depth if self._whole.counts is None else 0

    def count(self, on_start: Callable[[Cut], None], at_least: int = 0) -> None:
        """Takes the counts that need the model, in passes without gradients."""
        if self._whole.counts is not None:
            return
        generators = self._snapshot.generator_state()
        for _ in range(self.spec.method.count_depth):
            sums: dict[int, Tensor] = {}
            for part in self.each(at_least):
                on_start(part.cut)
                with forward_only():
                    counts = self.forward(part, is_counting=True)[2]
                for site, count in counts.items() if part.nth < len(self.cuts) else ():
                    sums[site] = sums.get(site, 0) + count
            self._totals = sums
            self._snapshot.restore(generators=False)
            self._has_run = False
            generators.restore()

    def forward(
        self, part: MicroBatch, is_counting: bool = False
    ) -> tuple[Tensor | None, float | Tensor, dict[int, Tensor]]:
        """Gives its loss, the weight of that in the whole batch's, and its counts."""
        spec, cut, is_extra = self.spec, part.cut, part.nth >= len(self.cuts)
        if self._has_run and (is_extra or not self._is_approximate):
            self._snapshot.restore(generators=False)  # so that a step changes the state once
        self._has_run = True
        placed = self._function.place(part.leaves)
        if spec.written_leaves:
            placed = map_leaves(Tensor.clone, placed)
        share = len(cut.rows) / self._batch.samples
        hashes = self._hashes and not is_counting
        corrector = Corrector(spec, self._whole, self._totals, cut, share, hashes)
        try:
            try:
                with nullcontext() if spec.is_of_batch else self._outputs.padding.watching():
                    returned = self._function.call(part.tree, placed, corrector)
            except Exception as error:
                raise_if_not_the_functions(error)
                raise failure_on(len(cut.rows), error) from None
            if (
                not (corrector.has_met_all_stops or self._is_approximate)
                or corrector.has_other_vote
            ):
                raise Refusal("the function reduces some micro-batches in other ways than others")
            if hashes:
                self._compare_names(cut, corrector.names_hash)
            weight = 0.0 if is_extra else self._weights[part.nth]
            if not (is_counting or is_extra):
                written = [placed[leaf] for leaf in spec.written_leaves]
                self._outputs.add(returned, written, cut.rows, weight)
        except Refusal as refusal:
            refusal.samples = len(cut.rows)
            raise
        return returned.loss, weight, corrector.counts

    def _compare_names(self, cut: Cut, names_hash: int | None) -> None:
        known = self.spec.admitted.get(cut.shape)
        if known is not None and known != names_hash:
            raise Stale
        self.spec.admitted[cut.shape] = names_hash

    def result(self) -> tuple[Returned, dict[int, Tensor]]:
        """With the new values of the batch's tensors that the function has written to."""
        returned, written = self._outputs.result()
        return returned, dict(zip(self.spec.written_leaves, written, strict=True))


def _shares_of_targets(counted: Tensor, cuts: Sequence[Cut]) -> Sequence[float | Tensor]:
    """With no targets at all, the shares of the samples. On the host numpy is quicker."""
    sizes = [len(cut.rows) for cut in cuts]
    if counted.is_cpu:
        grid = counted.numpy().reshape(sum(sizes), -1)
        parts = [int(np.count_nonzero(grid[_as_index(cut.rows)])) for cut in cuts]
        parts, total = (parts, sum(parts)) if any(parts) else (sizes, sum(sizes))
        return [part / total for part in parts]
    each = counted.reshape(sum(sizes), -1).sum(1)
    if not all(isinstance(cut.rows, range) for cut in cuts):
        order = [row for cut in cuts for row in cut.rows]
        each = each[torch.tensor(order).to(each, non_blocking=True)]
    each += each.sum() == 0
    return list(torch.stack([part.sum() for part in each.split(sizes)]).double() / each.sum())


def _as_index(rows: Sequence[int]) -> slice | list[int]:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
