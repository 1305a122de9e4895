"""Tells a script's evaluation and generation from the forward passes of its training."""

from torch import nn

from ..._core import Phase
from .recorder import AllocationRecorder


class Stages:
    def __init__(self, recorder: AllocationRecorder) -> None:
        self._recorder = recorder
        self._is_generating = False
        # Each by the recorder's numbers of passes.
        self._generating: set[int] = set()
        self._evaluating: set[int] = set()
        self._trained: set[int] = set()

    def set_generating(self, is_generating: bool) -> None:
        self._is_generating = is_generating

    def begin_saving(self) -> None:
        recorder = self._recorder
        if recorder.is_recording and recorder.passes and not recorder.is_within_a_pass:
            recorder.enter(Phase.saving)

    def saw_call(self, module: nn.Module) -> None:
        if self._is_generating:
            self._generating.add(self._recorder.passes)
        elif not module.training:
            self._evaluating.add(self._recorder.passes)

    def saw_backward_pass(self) -> None:
        self._trained.add(self._recorder.passes)

    def name(self, phase: str, pass_: int) -> str:
        if phase != "forward" or pass_ in self._trained:
            return phase
        if pass_ in self._generating:
            return "generation"
        # One pass without gradients between two with them is a reference model's.
        is_alone = {pass_ - 1, pass_ + 1} <= self._trained and pass_ not in self._evaluating
        return "evaluation" if self._trained and not is_alone else phase
