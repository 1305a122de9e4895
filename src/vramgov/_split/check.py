"""The check before splitting: first the operators, then the numbers, in what memory allows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._batch.batch import Batch, Cut
from .._batch.padding import Axis
from .._core import Error, Usage, ignores_padding, rounding_tolerance
from .._engine.job import Job
from .._memory.oom import is_collective_failure, is_device_fault, is_out_of_memory, release_frames
from .compare import Verdict, compare
from .recipe import Method, Recipe, Refusal
from .structure import OtherSamplesMayDo, derive, derive_plain
from .trace import Trace

T = TypeVar("T")
_Make = Callable[[Job, Batch, Batch, float, bool], Recipe]

_ATTEMPTS = 6
_MOST_SOUGHT = 64  # samples tried in search of one that a mask picks
# What random operators return in a check. The low one makes `rand() < p` pick something.
_LEVELS = (0.5, 0.02)


@dataclasses.dataclass
class CheckDoesNotFit(Exception):
    usage: Usage  # at the last failure


class _FailsOnPart(Refusal):
    pass


def _first_that_fits(job: Job, *tries: Callable[[], T]) -> T:
    """Raises CheckDoesNotFit if none does, and Refusal if the function fails in another way."""
    for one in tries:
        job.enter("check that the batch may be split")
        job.rig.state.save()  # the last try may have found more to keep
        try:
            return one()
        except (Refusal, Error):
            raise
        except Exception as error:
            usage = job.rig.memory.usage()
            fits = not is_out_of_memory(error, usage.refused_bytes > 0)
            if fits and (is_device_fault(error) or is_collective_failure(error)):
                raise
            text = f"{type(error).__name__}: {error}"
            release_frames(error)
        if fits:
            raise _FailsOnPart(f"the function fails on a part of the batch ({text})")
        job.controller.rule_out(job.shape, usage)
    raise CheckDoesNotFit(usage)


def _pairs(samples: int, attempts: int = _ATTEMPTS) -> Iterator[tuple[list[int], float]]:
    """Samples from all over the batch to try in turn, each with a level for random operators."""
    for attempt in range(attempts):
        first = attempt * samples // attempts
        yield [first, (first + max(samples // 2, 1)) % samples], _LEVELS[attempt % len(_LEVELS)]


def probes_of_batch(batch: Batch, axes: list[Axis]) -> list[tuple[Cut, float]]:
    """Where trimming is planned, the probes are trimmed too, but for one position of padding."""
    pairs = [*_pairs(batch.samples), *_pairs(batch.samples, min(batch.samples, _MOST_SOUGHT))]
    return [(Cut(rows, _widths(axes, rows, padding=1)), level) for rows, level in pairs]


def probes_of_piece(piece: Cut) -> list[tuple[Cut, float]]:
    """To make the function run the operators that it ran on this piece."""
    rows = list(piece.rows)
    return [(Cut(rows * 2 if len(rows) == 1 else rows, piece.widths), level) for level in _LEVELS]


def _widths(axes: list[Axis], rows: Sequence[int], padding: int, step: int = 1) -> dict[int, int]:
    """Each axis is shortened by a multiple of `step`."""
    widths: dict[int, int] = {}
    for axis in axes:
        needed = min(max(2, *(axis.lengths[row] + padding for row in rows)), axis.width)
        widths |= dict.fromkeys(axis.leaves, needed + (axis.width - needed) % step)
    return widths


def examine(job: Job, batch: Batch, approximate: bool, probes: list[tuple[Cut, float]]) -> Recipe:
    """A recipe, from the first of `probes` that shows anything."""
    job.rig.state.rescan()
    job.habits.leaves_known = False
    if batch.custom or batch.is_opaque or approximate:
        return _examine_trusting(job, batch, approximate)

    recipe, refusal = None, OtherSamplesMayDo("", progress=-1)
    for attempt, (cut, level) in enumerate(probes, 1):
        try:
            recipe = _derive(job, batch, cut, level, derive)
        except OtherSamplesMayDo as reason:
            if reason.progress > refusal.progress:
                refusal = OtherSamplesMayDo(str(reason), reason.progress)
            continue
        verdict = _confirm(job, recipe, batch, Cut([cut.rows[0], cut.rows[-1]], cut.widths), level)
        if verdict is Verdict.DIFFERENT:
            raise Refusal(
                "its operators keep the samples apart, yet pieces gave another result than the "
                "whole (a hook, a custom backward or code outside torch may mix them)"
            )
        if verdict is not Verdict.NOTHING_SHOWN or attempt >= _ATTEMPTS:
            break
    if recipe is None:
        raise Refusal(str(refusal))
    return recipe


def _derive(job: Job, batch: Batch, cut: Cut, level: float, make: _Make) -> Recipe:
    """From `cut` and one sample more; else from their shapes; else from one sample and two."""

    def run(rows: Sequence[int], shapes_only: bool) -> Recipe:
        small, large = (batch.part(Cut(one, cut.widths)) for one in (rows, [*rows, rows[0]]))
        return make(job, small, large, level, shapes_only)

    try:
        return _first_that_fits(job, partial(run, cut.rows, False))
    except CheckDoesNotFit as lack:
        for rows, shapes_only in ((cut.rows, True), (cut.rows[:1], False)):
            with suppress(_FailsOnPart, CheckDoesNotFit):  # it may need values, or two samples
                recipe = _first_that_fits(job, partial(run, rows, shapes_only))
                return dataclasses.replace(recipe, traced_as_asked=False)
        raise lack from None


def _confirm(job: Job, recipe: Recipe, batch: Batch, pair: Cut, level: float) -> Verdict | None:
    """None if not even two samples fit without gradients."""

    def run(sizes: tuple[int, int], gradients: bool) -> Verdict:
        rows = [row for row, size in zip(pair.rows, sizes, strict=True) for _ in range(size)]
        part = batch.part(Cut(rows[: batch.samples] if batch.custom else rows, pair.widths))
        middle = min(sizes[0], part.samples - 1)
        cuts = [Cut(range(middle), {}), Cut(range(middle, part.samples), {})]
        return compare(job, recipe, part, cuts, level, gradients)

    try:
        try:
            tries = [((2, 1), True), ((1, 1), True), ((1, 1), False)]
            if pair.rows[0] == pair.rows[1]:
                del tries[0]
            verdict = _first_that_fits(job, *(partial(run, *one) for one in tries))
        except _FailsOnPart:  # `squeeze()` and BatchNorm fail on a single sample
            recipe.fewest_samples = 2
            verdict = _first_that_fits(job, partial(run, (2, 2), True), partial(run, (2, 2), False))
    except CheckDoesNotFit:
        return None
    recipe.confirmed = verdict is Verdict.SAME
    return verdict


def _examine_trusting(job: Job, batch: Batch, approximate: bool) -> Recipe:
    """Where operators cannot decide, finds a way to add up the pieces that the numbers confirm."""
    pair, level = next(_pairs(batch.samples))
    small = Cut(range(min(2, batch.samples - 1)) if batch.custom else pair, {})
    candidates = []
    with suppress(Refusal, CheckDoesNotFit):  # the plain ways below remain
        candidates.append(_derive(job, batch, small, level, partial(derive, trusting=True)))
    try:
        plain = _derive(job, batch, small, level, derive_plain)
    except CheckDoesNotFit:
        if not approximate:
            raise
        return Recipe(Method(), {}, trusting=True, approximate=True)
    candidates += [
        plain,
        dataclasses.replace(plain, method=dataclasses.replace(plain.method, adds_up=True)),
    ]

    for recipe in candidates:
        recipe.approximate = approximate
        try:
            verdict = _confirm(job, recipe, batch, Cut(pair, {}), level)
        except Refusal:
            continue
        if verdict is None and not approximate:
            raise CheckDoesNotFit(job.rig.memory.usage())
        if verdict in (Verdict.SAME, Verdict.NO_VALUES):
            return recipe
    if approximate:
        return candidates[0]
    source = " from split=" * batch.custom
    raise Refusal(f"the pieces{source} did not add up to the result of the whole")


def confirm_together(job: Job, recipe: Recipe, batch: Batch, first: Cut, other: Cut) -> bool:
    """Two pieces took different branches. Do they still add up to what they give together?"""

    def run(rows: Sequence[int]) -> Verdict:
        part = batch.part(Cut([*rows, *other.rows], {}))
        cuts = [
            Cut(range(len(rows)), first.widths),
            Cut(range(len(rows), part.samples), other.widths),
        ]
        return compare(job, recipe, part, cuts, _LEVELS[0], gradients=False)

    fewest = first.rows[: recipe.fewest_samples]
    try:
        verdict = _first_that_fits(job, partial(run, first.rows), partial(run, fewest))
    except CheckDoesNotFit:
        recipe.confirmed = False
        return True
    return verdict is not Verdict.DIFFERENT


def confirm_trimming(job: Job, recipe: Recipe, batch: Batch, axes: list[Axis]) -> bool:
    """Tries the samples with the most padding, in which a dependence on it shows best."""
    by_length = sorted(range(batch.samples), key=lambda i: sum(axis.lengths[i] for axis in axes))

    def run(rows: Sequence[int], level: float) -> Verdict:
        size = recipe.fewest_samples
        repeated = [row for row in rows for _ in range(size)]
        part = batch.part(Cut(repeated, {}))
        cuts = [
            Cut(range(i * size, (i + 1) * size), _widths(axes, [row], padding=0))
            for i, row in enumerate(rows)
        ]
        verdict = compare(job, recipe, part, cuts, level, gradients=True)
        if verdict in (Verdict.DIFFERENT, Verdict.NOTHING_SHOWN):
            return verdict
        # Models run other operators where there is no padding, and on CUDA for unaligned widths.
        step = 8 if job.rig.on_card else 1
        narrow = batch.part(Cut(repeated, _widths(axes, rows, padding=1, step=step)))
        traces = [Trace(job, one, level, with_norms=True).for_core() for one in (part, narrow)]
        tolerance = rounding_tolerance(recipe.epsilon, False)
        return verdict if ignores_padding(traces[0], traces[1], tolerance) else Verdict.DIFFERENT

    for ranks, level in _pairs(batch.samples):
        rows = [by_length[rank] for rank in ranks]
        try:
            verdict = _first_that_fits(
                job, partial(run, rows, level), partial(run, rows[:1], level)
            )
        except (Refusal, CheckDoesNotFit):
            return False
        if verdict is not Verdict.NOTHING_SHOWN:
            return verdict is not Verdict.DIFFERENT
    return False
