"""Weighs each rank's batch as a piece of the batch of all ranks."""

import zlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _core
from .._split.pieces import Backward
from .._split.recipe import Recipe, Refusal
from .._split.trace import output_leaves

if TYPE_CHECKING:
    from .data_parallel import DataParallel

Counts = dict[int, Tensor]  # by site
_HEAD = 3  # samples, method and passes


class Dissent(Exception):
    """Another rank's batch cannot be split, so this one must not be."""


class Doubt(Exception):
    """The ranks' recipes differ, so each must see whether its own still holds."""


class Weighing:
    """It serves one round of a step."""

    def __init__(self, parallel: "DataParallel") -> None:
        self._parallel = parallel
        self.reset()

    def reset(self) -> None:
        self._agreement: _core.Agreement | None = None
        self._axes: tuple[int, ...] = (-1,)
        self._loss_weight = 1.0
        self._has_doubted = False

    @property
    def obstacle(self) -> str:
        if self._agreement is None or self._agreement.dissenter < 0:
            return ""
        return f"the batch of rank {self._agreement.dissenter} cannot be split."

    def agree(
        self, samples: int, recipe: Recipe, counts: Counts | None
    ) -> tuple[int, Counts | None]:
        """The samples of all ranks, and their counts unless those take a pass."""
        method = recipe.method
        if len(method.sites) > _core.MOST_NUMBERS - _HEAD:
            raise Refusal("its loss has too many terms to be weighed across ranks")
        kinds = [kind.value for _, kind in method.sites]
        name = repr((kinds, method.output_axes, method.adds_up, method.count_depth))
        head = samples, 1 + zlib.crc32(name.encode()), method.count_depth * (counts is None)
        agreement = self._report(head, counts or {})
        if self.obstacle:
            raise Dissent
        self._axes = method.output_axes
        if counts is None or agreement.passes:
            return agreement.samples, None
        return agreement.samples, _as_counts(agreement.totals, counts)

    def total(self, depth: int, counts: Counts) -> Counts:
        rows = self._parallel.exchange(1 + depth, _numbers((), counts))
        return _as_counts(list(map(sum, zip(*rows, strict=True))), counts)

    def whole(self, samples: int, backward: Backward) -> Backward:
        """For a batch of which nothing is known, whose loss is taken for a mean over samples."""
        agreement = self._agreement if self.obstacle else self._report((samples, 0, 0), {})
        assert agreement is not None
        self._loss_weight = weight = samples / agreement.samples
        return lambda loss, own: backward(loss, own * weight)

    def join(self, output: Any) -> None:
        """Makes the loss, and extras that are not for each sample, those of all ranks."""
        if self.obstacle:
            self._parallel.sum([output[0].mul_(self._loss_weight)])
        else:
            tensors = output_leaves(output)[1]
            self._parallel.sum(
                [one for one, axis in zip(tensors, self._axes, strict=True) if axis < 0]
            )

    def _report(self, head: tuple[int, int, int], counts: Counts) -> _core.Agreement:
        rows = self._parallel.exchange(0, _numbers(head, counts))
        reports = [_core.RankReport(int(a), int(b), int(c), rest) for a, b, c, *rest in rows]
        agreement = _core.agree(reports)
        if agreement.is_doubtful and not self._has_doubted:
            self._has_doubted, self._agreement = True, None
            self._parallel.forget_exchanges()
            raise Doubt
        self._agreement = agreement
        self._parallel.expect_exchanges(1 + agreement.passes)
        return agreement


def _numbers(head: tuple[int, ...], counts: Counts) -> list[float]:
    values = [float(counts.get(site, 0)) for site in range(max(counts, default=-1) + 1)]
    return [*head, *values]


def _as_counts(totals: list[float], like: Counts) -> Counts:
    return {site: torch.tensor(totals[site], dtype=torch.float64, device="cpu") for site in like}
