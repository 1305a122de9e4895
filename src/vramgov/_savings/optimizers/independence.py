"""Shows that an optimizer's step can be taken a few parameters at a time.

Its operators must keep the parameters apart, and make the same expressions in one call as in a call
for each parameter. What Python does with numbers that it reads shows in no operator, so the step
is also followed with extreme answers for one parameter of each kind.
"""

import inspect
import math
from contextlib import suppress

import torch
from torch import Tensor

from ... import dryrun
from ..._core import ParameterFlow
from ..._memory.oom import release_frames
from ..._trace.calls import Refusal
from ..optimizer_state import is_large, parts_in
from .rehearsal import Failure, Rehearsal, Run, Shortage
from .twin import LARGE_ELEMENTS

_EXTREMES = 1e12, 1e-12, math.nan


class _SameError(Exception):
    """The whole step raises on an extreme answer, as a sliced one would."""


class Independence:
    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._outlines: set[int] = set()
        #: Whether a step may, in any branch that has been seen.
        self.changes_gradients = False

    def obstacle(self, with_closure: bool) -> str:
        """To slicing the next step, which may take another branch than the last."""
        try:
            self._prove(with_closure)
        except Refusal as refusal:
            release_frames(refusal)
            if not isinstance(refusal, Shortage):
                return str(refusal)
            raise torch.OutOfMemoryError("The device is out of memory for a rehearsal.") from None
        return ""

    def _prove(self, with_closure: bool) -> None:
        _require_plain_arguments(type(self._rehearsal.optimizer))
        outline = self._compare(with_closure, steps=1).outline
        if outline in self._outlines:
            return
        # What one step keeps in the state may act in the next.
        flow = self._compare(with_closure, steps=2, is_trial=True)
        for answer in _EXTREMES if flow.has_read_data else ():
            with suppress(_SameError):
                self._compare(with_closure, steps=2, answer=answer)
        self.changes_gradients |= flow.has_read_data
        self._outlines.add(outline)

    def _compare(
        self, with_closure: bool, steps: int, is_trial: bool = False, answer: float | None = None
    ) -> ParameterFlow:
        """Returns the flow of the whole steps."""
        rehearsal, changes = self._rehearsal, []
        pairs = rehearsal.cast().pairs.values()
        originals = [parameter for pair in pairs for parameter in pair]
        answers = {} if answer is None else {pair[0]: answer for pair in pairs}
        try:
            with rehearsal.run(originals, LARGE_ELEMENTS, answers) as whole:
                for _ in range(steps):
                    whole.call(whole.everyone, with_closure)
                    changes.append(whole.changes())
                _require_followed(whole)
                expected, flow = whole.recorder.finish(), whole.recorder.flow
        except Failure as failure:
            raise (_SameError() if answers else failure) from None
        if flow.obstacle:
            raise Refusal(flow.obstacle)
        with rehearsal.run(originals, LARGE_ELEMENTS, answers) as sliced:
            for changed in changes:
                for index in sliced.everyone:
                    sliced.call([index])
                    _require_same_changes(changed, sliced.changes())
                sliced.call_without_parameters(with_closure)
                _require_same_changes(changed, sliced.changes())
            found = sliced.recorder.finish()
        if difference := flow.difference_from(sliced.recorder.flow):
            raise Refusal(difference)
        if is_trial and not (dryrun.active() or all(map(_agree, expected, found))):
            raise Refusal("a trial in slices has given other values")
        self.changes_gradients |= whole.recorder.has_changed_gradients()
        return flow


def _require_plain_arguments(kind: type[torch.optim.Optimizer]) -> None:
    for argument in [*inspect.signature(kind.step).parameters.values()][1:]:
        is_named = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_named and argument.name != "closure":
            raise Refusal(f"its step takes the argument `{argument.name}`")


def _require_followed(run: Run) -> None:
    if run.recorder.export:
        raise Refusal(f"{run.recorder.export} takes values outside torch")
    states = [run.twin.states[parameter] for parameter in run.twin.parameters]
    if states and not (run.recorder.operators or any(states)):
        raise Refusal("it does not step the parameters in its param_groups")
    if any(it.device != run.twin.parameters[0].device for it in filter(is_large, parts_in(states))):
        raise Refusal("it keeps its state in host memory itself")


def _require_same_changes(whole: dict[str, int], sliced: dict[str, int]) -> None:
    for place in whole | sliced:
        if whole.get(place) != sliced.get(place):
            raise Refusal(f"each call changes {place}")


def _agree(expected: Tensor, found: Tensor) -> bool:
    """Kernels that sum with atomics round differently in each run."""
    first, second = expected.detach().cpu().to(torch.cfloat), found.detach().cpu().to(torch.cfloat)
    return torch.allclose(first, second, 1e-2 if expected.itemsize < 4 else 1e-4, equal_nan=True)
