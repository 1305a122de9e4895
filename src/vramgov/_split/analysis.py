"""Finds a batch's spec from abstract runs, and keeps it for batches of the same shapes."""

import dataclasses
from collections.abc import Hashable
from typing import Any, TypeVar

from .. import _core
from .._batch.batch import Batch, Cut
from .._batch.padding import Axis
from .._memory.oom import is_out_of_memory, release_frames
from .._trace.calls import Refusal
from .._trace.trace import Trace, require_same_outline
from .method import Method, derive
from .spec import SplitSpec, WholeValues
from .tracer import Tracer
from .trimming import obstacle_to_trimming

K = TypeVar("K")
V = TypeVar("V")

MOST_KEPT = 512  # of each kind of finding
_BRANCHES_KEPT = 4  # for each set of shapes


class Mismatch(Refusal):
    """Two traces differ. Perhaps the first has only filled a cache of the function's."""


class Analysis:
    """What has been shown of a function. It holds while the function's Python state is the same."""

    def __init__(self) -> None:
        self._specs: dict[Hashable, list[SplitSpec]] = {}  # by the batch's shapes
        self._methods: dict[Hashable, Method] = {}
        self._parts: dict[Hashable, tuple[_core.Outline, dict[str, int]]] = {}
        self._obstacles_to_trimming: dict[Hashable, str] = {}
        #: From a few real samples of a function that the user vouches for.
        self.vouched: SplitSpec | None = None

    def forget_traces(self) -> None:
        self._specs.clear()
        self._parts.clear()

    def find(
        self, tracer: Tracer, batch: Batch, is_vouched: bool
    ) -> tuple[SplitSpec, WholeValues | None]:
        """The values come only with a spec that was known."""
        snapshot, key = tracer.snapshot, (batch.shapes, is_vouched)
        specs = remember(self._specs, key, self._specs.get(key, []))
        for spec in specs:
            if spec.tensor_digest is None or spec.tensor_digest == snapshot.tensor_digest:
                if (whole := spec.evaluate(batch.tree.leaves)) is not None:
                    return spec, whole
                snapshot.restore_generators()
        spec = self._make_spec(tracer, batch, is_vouched)
        if spec.program.has_constants:
            spec.tensor_digest = snapshot.tensor_digest
        specs[:] = [spec, *specs[: _BRANCHES_KEPT - 1]]
        return spec, None

    def spec_for(self, tracer: Tracer, is_vouched: bool, batch: Batch) -> SplitSpec:
        """It leaves the generators as the snapshot has them."""
        tracer.snapshot.restore_generators()
        spec = self.find(tracer, batch, is_vouched)[0]
        tracer.snapshot.restore_generators()
        return spec

    def _make_spec(self, tracer: Tracer, batch: Batch, is_vouched: bool) -> SplitSpec:
        trace, traced = _trace_largest(tracer, batch)
        answers = [read.value for read in trace.reads if read.is_forced]
        if answers and (batch.custom or traced is not batch):
            raise Refusal("Python reads values from a batch that could not be traced whole")
        values = [read.value for read in trace.reads]
        key = trace.samples, hash(tuple(trace.api_calls)), *values, is_vouched
        if (method := self._methods.get(key)) is None:
            method = remember(
                self._methods, key, _derive(tracer, traced, trace, answers, is_vouched)
            )
        if method.draws and is_vouched and (batch.custom or traced is not batch):
            method = dataclasses.replace(method, draws=())
        elif method.draws and traced is not batch:
            raise Refusal("the function draws random numbers, and could not be traced whole")
        return SplitSpec(method, trace, is_of_batch=traced is batch)

    def admit(self, tracer: Tracer, batch: Batch, spec: SplitSpec, cut: Cut) -> None:
        """Python must do with this micro-batch just what it does with the whole."""
        part = batch.part(cut)
        key = part.shapes, *(read.value for read in spec.reads)
        try:
            if key not in self._parts:
                trace = tracer.abstractly(part, spec.answers)
                remember(self._parts, key, (trace.outline, trace.changes))
        except Refusal as refusal:
            refusal.samples = part.samples
            raise
        try:
            whole, powers = (spec.outline, spec.changes), spec.method.number_powers
            require_same_outline(*whole, *self._parts[key], powers, bool(cut.widths))
        except Refusal as refusal:
            mismatch = Mismatch(*refusal.args)
            mismatch.samples = part.samples
            raise mismatch from None
        spec.admitted[cut.shape] = None

    def prove_trimming(
        self, tracer: Tracer, batch: Batch, spec: SplitSpec, axes: list[Axis]
    ) -> None:
        if not spec.may_be_trimmed:
            raise Refusal("the function keeps or tests tensors that may have the padded width")
        values = tuple(read.value for read in spec.reads)
        key = spec.api_hash, values, *(axis.kind for axis in axes)
        if key not in self._obstacles_to_trimming:
            obstacle = obstacle_to_trimming(
                lambda part: tracer.abstractly(part, spec.answers), batch, axes
            )
            remember(self._obstacles_to_trimming, key, obstacle)
        if obstacle := self._obstacles_to_trimming[key]:
            raise Refusal(obstacle)


def whole_values(tracer: Tracer, batch: Batch, spec: SplitSpec) -> WholeValues:
    """It leaves the generators as they are after the batch's draws."""
    tracer.snapshot.restore_generators()
    if (whole := spec.evaluate(batch.tree.leaves)) is None:
        raise Refusal("Python reads a value that is not the same twice")
    return whole


def first_samples(batch: Batch, samples: int) -> Batch:
    """They are repeated if the batch has fewer."""
    return batch.part(Cut([row % batch.samples for row in range(samples)], {}))


def trace_if_it_fits(trace: Any, batch: Batch, *args: Any) -> Trace | None:
    try:
        result: Trace = trace(batch, *args)
    except Exception as error:
        if not is_out_of_memory(error, refused=False):
            raise
        release_frames(error)
        return None
    return result


def _trace_largest(tracer: Tracer, batch: Batch) -> tuple[Trace, Batch]:
    """The whole batch, unless the function runs out of memory even without values."""
    traced = batch
    for fewer in (3, 2):
        if traced.samples > fewer:
            if trace := trace_if_it_fits(tracer.abstractly, traced):
                return trace, traced
            traced = first_samples(batch, fewer)
    return tracer.abstractly(traced), traced


def _derive(
    tracer: Tracer, batch: Batch, trace: Trace, answers: list[Any], is_vouched: bool
) -> Method:
    """A single sample is a last resort, since its dimension cannot be told from others of 1."""

    def other(samples: int) -> Trace:
        return tracer.abstractly(first_samples(batch, samples), answers)

    if batch.samples > 2:
        large, small = trace, other(2)
    elif batch.samples == 1:
        large, small = other(3), other(2)
    elif not batch.custom and (
        three := trace_if_it_fits(tracer.abstractly, first_samples(batch, 3), answers)
    ):
        large, small = three, trace
    else:
        large, small = trace, other(1)
    try:
        return derive(large, small, tracer.function.trains, is_vouched)
    except Refusal as refusal:
        if large.api_calls == small.api_calls:
            raise
        raise Mismatch(*refusal.args) from None


def remember(table: dict[K, V], key: K, value: V, most: int = MOST_KEPT) -> V:
    """The table forgets what has been used least lately."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value
