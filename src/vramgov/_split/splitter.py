"""What is known about splitting one function's batches, and when to look again."""

import logging
from collections.abc import Hashable

from .. import _core
from .._batch.batch import Batch, Cut
from .._batch.padding import Axis
from .._engine.job import Job
from . import check
from .pieces import Unchecked
from .recipe import Recipe, Refusal

log = logging.getLogger("vramgov")

_RECIPES_KEPT = 8
_CHANGES_IN_A_STEP = 16
_FIRST_REVIEW = 16


class Splitter:
    def __init__(self, approximate: bool) -> None:
        self._approximate = approximate
        self._recipes: list[Recipe] = []  # the one in use is last
        self._steps = 0
        self._next_review = _FIRST_REVIEW
        self._refused_at = -1
        self._changes = 0
        self.obstacle = ""
        self.may_trim = True
        self.may_use_cuda_graphs = True  # for whole batches

    @property
    def recipe(self) -> Recipe | None:
        return self._recipes[-1] if self._recipes else None

    def begin_step(self) -> None:
        self._steps += 1
        self._changes = 0
        if self._steps == self._next_review:
            # Weights that start at zero can hide a dependence on padding, and reasons can pass.
            self._next_review *= 4
            self.obstacle, self.may_trim = "", True
            for recipe in self._recipes:
                recipe.trims.clear()

    def memory_ran_out(self) -> None:
        """An old refusal must not end the run, as the operators may have changed since."""
        if self._refused_at < self._steps:
            self.obstacle = ""

    def refuse(self, refusal: Refusal, batch: Batch, trimmed: bool) -> None:
        if trimmed:  # it may do without
            self.may_trim = False
            return
        opt_in = "split=vramgov.Always(function)" if batch.custom else 'split="always"'
        self.obstacle = (
            f"{refusal}. Pass {opt_in} to split it anyway, which may change what is learned."
        )
        self._refused_at = self._steps
        log.info("The batch is not split: %s", self.obstacle)

    def is_ready(self, axes: list[Axis]) -> bool:
        return self.recipe is not None and (not axes or _kind(axes) in self.recipe.trims)

    def prepare(self, job: Job, batch: Batch, axes: list[Axis]) -> None:
        recipe = self.recipe
        if recipe is None:
            probes = check.probes_of_batch(batch, axes)
            self._recipes.append(check.examine(job, batch, self._approximate, probes))
        # Compiled code would be compiled again for new widths.
        elif not recipe.method.has_compiled_code and check.confirm_trimming(
            job, recipe, batch, axes
        ):
            recipe.trims.add(_kind(axes))
        else:
            self.may_trim = False

    def reconsider(self, job: Job, batch: Batch, seen: Unchecked) -> None:
        """Checks the operators that a piece has just run, before the step is tried again."""
        self._changes += 1
        if self._changes > _CHANGES_IN_A_STEP:
            raise Refusal("the function runs other operators from one piece to the next")
        current = self._recipes[-1]
        others = [one for one in self._recipes[:-1] if seen.signature in one.signatures]
        if seen.signature in current.signatures and seen.complete:
            if not check.confirm_together(job, current, batch, seen.first_cut, seen.cut):
                raise Refusal("the function takes different branches for different pieces")
            current.compatible.add(frozenset((seen.signature, seen.first_signature)))
            return
        if others and self._changes == 1:
            self._use(others[-1])
            return

        fresh = check.examine(job, batch, self._approximate, check.probes_of_piece(seen.cut))
        # Operators that a trace cannot reproduce: those of compiled code, and of a lone sample.
        traceable = not fresh.method.has_compiled_code and len(seen.cut.rows) > 1
        if (
            traceable
            and fresh.traced_as_asked
            and not fresh.trusting
            and seen.signature not in fresh.signatures
        ):
            raise Refusal("the function runs other operators each time (layers dropped at random?)")
        fresh.signatures.add(seen.signature)
        if fresh.method == current.method:
            fresh.signatures |= current.signatures
            fresh.compatible, fresh.by_quick_hash = current.compatible, current.by_quick_hash
            if current.programs is None:
                fresh.programs = None
            self._recipes.pop()
        elif seen.cut is not seen.first_cut:
            raise Refusal("the function reduces some pieces in other ways than others")
        self._use(fresh)

    def _use(self, recipe: Recipe) -> None:
        self._recipes = [one for one in self._recipes if one is not recipe][1 - _RECIPES_KEPT :]
        self._recipes.append(recipe)


def _kind(axes: list[Axis]) -> Hashable:
    return tuple((axis.leaves, axis.fills) for axis in axes)


def cuts_of(plan: _core.Plan, axes: list[Axis]) -> list[Cut]:
    order = plan.order
    return [
        Cut(
            order[piece.begin : piece.end] if order else range(piece.begin, piece.end),
            {
                leaf: width
                for axis, width in zip(axes, piece.widths, strict=False)
                for leaf in axis.leaves
            },
        )
        for piece in plan.pieces
    ]
