"""Shows that one function's batches may be split, and remembers what has been shown."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch

from .._batch.batch import Batch, Cut
from .._batch.padding import Axis
from .._trace.calls import Refusal
from .analysis import Analysis, Mismatch, remember, whole_values
from .compare import Verdict, compare
from .micro_batches import MicroBatches
from .spec import SplitSpec, WholeValues
from .tracer import Tracer
from .vouched import candidates

_STATES_KEPT = 4
_MOST_SURPRISES = 4
# With plenty of memory, tracing a function anew for each step can cost more than trimming gains.
_MOST_NEW_STATES = 3


class Splitter:
    def __init__(self, is_approximate: bool) -> None:
        self._is_approximate = is_approximate
        self._analyses: dict[Hashable, Analysis] = {}  # by the function's state
        self._new_states = 0  # in a row
        self._verdicts: dict[Hashable, Verdict] = {}  # by method
        self._surprises = 0
        #: What the last prepared split rests on, in words.
        self.evidence = ""

    def prepare(
        self, tracer: Tracer, batch: Batch, cuts: Sequence[Cut], axes: list[Axis], hashes: bool
    ) -> MicroBatches:
        """Raises `Refusal` unless these micro-batches give what the whole batch would.

        The generators are left after the batch's draws.
        """
        state = _state_of(tracer)
        self._new_states = 0 if state in self._analyses else self._new_states + 1
        analysis = self._analyses.get(state) or Analysis()
        if axes and self._new_states > _MOST_NEW_STATES:
            raise Refusal("the Python values that the function uses change in every step")
        is_vouched = (self._is_approximate or batch.custom) and not axes
        try:
            if is_vouched:
                spec, whole = self._trust(analysis, tracer, batch)
            else:
                spec, whole = self._show(analysis, tracer, batch, cuts, axes)
        except Mismatch:
            analysis.forget_traces()
            tracer.snapshot.restore_generators()
            spec, whole = self._show(analysis, tracer, batch, cuts, axes)
        finally:
            # A trace adds to the digest what it has seen the function reach.
            remember(self._analyses, _state_of(tracer), analysis, _STATES_KEPT)
        hashes = hashes and not is_vouched and self._surprises < _MOST_SURPRISES
        is_approximate = self._is_approximate and is_vouched
        return MicroBatches(
            tracer.function, tracer.snapshot, batch, cuts, spec, whole, is_approximate, hashes
        )

    def examine(self, tracer: Tracer, batch: Batch) -> None:
        """Raises `Refusal` if the batch cannot be split in any way."""
        if self._is_approximate or batch.custom:
            return
        analysis = self._analyses.get(_state_of(tracer)) or Analysis()
        try:
            analysis.spec_for(tracer, False, batch)
        except Mismatch:
            analysis.spec_for(tracer, False, batch)
        remember(self._analyses, _state_of(tracer), analysis, _STATES_KEPT)

    def forget(self) -> None:
        """The function has run other operators than before."""
        self._analyses.clear()
        self._surprises += 1

    def _show(
        self,
        analysis: Analysis,
        tracer: Tracer,
        batch: Batch,
        cuts: Sequence[Cut],
        axes: list[Axis],
    ) -> tuple[SplitSpec, WholeValues]:
        spec, whole = analysis.find(tracer, batch, is_vouched=False)
        if spec.written_leaves and tracer.function.shares_batch and batch.has_aliases:
            raise Refusal("the function writes to its batch, whose tensors share memory")
        traces = tracer.calls
        if axes:
            analysis.prove_trimming(tracer, batch, spec, axes)
        for cut in cuts:
            if cut.shape not in spec.admitted:
                analysis.admit(tracer, batch, spec, cut)
        if (verdict := self._verdicts.get(spec.method)) is None:
            spec_for = partial(analysis.spec_for, tracer, False)
            verdict = compare(tracer, batch, spec_for, is_proof=False)
            remember(self._verdicts, spec.method, verdict)
        if verdict is Verdict.DIFFERENT:
            raise Refusal(
                "its operators keep the samples apart, yet micro-batches gave another result than "
                "the whole"
            )
        self.evidence = (
            "confirmed numerically" if verdict is Verdict.SAME else "shown by its operators"
        )
        if whole is None or tracer.calls > traces:
            whole = whole_values(tracer, batch, spec)
        return spec, whole

    def _trust(
        self, analysis: Analysis, tracer: Tracer, batch: Batch
    ) -> tuple[SplitSpec, WholeValues]:
        spec = analysis.vouched or self._confirmed_candidate(analysis, tracer, batch)
        if not spec.is_of_batch:
            analysis.vouched = spec
        verdict = self._verdicts[spec.method, spec.is_of_batch]
        self.evidence = "confirmed numerically"
        if verdict is not Verdict.SAME:
            self.evidence = "approximately" if self._is_approximate else "values unverified"
        return spec, whole_values(tracer, batch, spec)

    def _confirmed_candidate(self, analysis: Analysis, tracer: Tracer, batch: Batch) -> SplitSpec:
        tried = []
        for spec, spec_for in candidates(analysis, tracer, batch):
            tried.append(spec)
            key = spec.method, spec.is_of_batch
            if (verdict := self._verdicts.get(key)) is None:
                verdict = compare(tracer, batch, spec_for, is_proof=True)
            if verdict is Verdict.NO_MEMORY and not self._is_approximate:
                raise Refusal("there is no memory to compare the first samples with their parts")
            remember(self._verdicts, key, verdict)
            if verdict in (Verdict.SAME, Verdict.NO_VALUES):
                return spec
            # Coupled samples never agree, and the operators have shown how the loss is reduced.
            if self._is_approximate and (spec.is_of_batch or spec.method.sites):
                return spec
        if not self._is_approximate:
            raise Refusal("the micro-batches from split= did not add up to the result of the whole")
        return tried[0]


def _state_of(tracer: Tracer) -> Hashable:
    kind = tracer.function.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return tracer.snapshot.digest, autocast, torch.is_grad_enabled(), torch.get_default_dtype()
