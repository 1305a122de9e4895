"""Watches an unmodified script from inside, and ends it after a few optimizer steps."""

import atexit
import gc
import os
import pickle
import sys
import weakref
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ... import _torch
from ..._core import Error, Phase
from ..request import EstimateRequest
from ..values import user_frame
from . import answers, kernels, ranks
from .failures import message_for, send
from .recorder import AllocationRecorder
from .threads import watch_threads

# An optimizer that has not stepped by then, such as a GAN's generator's, is not waited for.
# A loop without any optimizer is stopped after as many backward passes.
_PATIENCE = 10


def attach() -> None:
    _ScriptMonitor(Path(os.environ["VRAMGOV_ESTIMATE"]))


class _ScriptMonitor:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._request: EstimateRequest = pickle.loads((folder / "request").read_bytes())
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._made_at: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._gaps: dict[str, None] = {}
        self._backward_passes = 0
        self._stepping: list[Optimizer] = []
        self._made_optimizer = self._has_stepped = False
        try:
            answers.require_cuda_build()
        except Error as error:
            self._refuse(str(error))
        kernels.prepare(self._refuse)
        self._recorder = AllocationRecorder()
        self._world_size = ranks.join(self._recorder)
        self._recorder.values.__enter__()  # type: ignore[no-untyped-call]
        self._recorder.after_backward = self._after_backward
        watch_threads(self._recorder.values, self._add_gap)
        # Not earlier: the script may still configure the allocator, or fork.
        _torch.when_cuda_starts(self._recorder.start)
        self._count_new_optimizers()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self._at_exit)
        send(folder, {})

    def _count_new_optimizers(self) -> None:
        initialise = Optimizer.__init__

        def initialise_and_count(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            self._steps[optimizer] = 0
            self._made_at[optimizer] = user_frame()
            self._made_optimizer = True

        Optimizer.__init__ = initialise_and_count  # type: ignore[method-assign, assignment]

    def _add_gap(self, cause: str) -> None:
        self._gaps[cause] = None

    def _after_backward(self) -> None:
        recorder = self._recorder
        weights = (parameter for root in recorder.roots for parameter in root.parameters())
        recorder.label_gradients(Phase.backward, weights)
        if self._made_optimizer or self._has_stepped:
            return
        self._backward_passes += 1
        left = _PATIENCE * self._request.steps - self._backward_passes
        if left <= 1:  # the last pass stands for a step, so that growth shows
            recorder.end_step()
        if left <= 0:
            self._end(self._outcome(ends_with_a_step=True))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.append(optimizer)
        if self._recorder.is_recording and not _torch.in_backward():
            groups = optimizer.param_groups
            self._recorder.before_update(
                parameter for group in groups for parameter in group["params"]
            )

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        recorder = self._recorder
        # A subclass's step that calls its parent's is one step.
        if optimizer in self._stepping or not recorder.is_recording:
            return
        recorder.after_update(optimizer)
        self._has_stepped = True
        if isinstance(optimizer, torch.optim.LBFGS):
            self._add_gap("LBFGS iterates and keeps history by values that a dry run cannot know.")
        count = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if min(self._steps.values()) > recorder.steps:
            recorder.end_step()
            if recorder.steps >= self._request.steps:
                self._end(self._outcome(ends_with_a_step=True))
        elif count >= _PATIENCE * self._request.steps:
            for idle, line in self._made_at.items():
                if not self._steps[idle]:
                    self._add_gap(
                        f"The {type(idle).__name__} made at {line} had not stepped when another "
                        f"optimizer had {count} times. Raise --steps."
                    )
            self._end(self._outcome(ends_with_a_step=False))

    def _at_exit(self) -> None:
        if not self._recorder.is_recording:
            return
        outcome: dict[str, Any] = {"out_of_memory": _times_out_of_memory()}
        if self._made_optimizer and not self._has_stepped:
            outcome["never_stepped"] = True
        elif not hasattr(sys, "last_value"):  # which an uncaught exception leaves
            outcome = self._outcome(ends_with_a_step=False)
        send(self._folder, outcome)

    def _outcome(self, ends_with_a_step: bool) -> dict[str, Any]:
        recorder = self._recorder
        outcome: dict[str, Any] = {"out_of_memory": _times_out_of_memory()}
        if times := outcome["out_of_memory"]:
            self._add_gap(
                f"The script ran out of memory {'once' if times == 1 else f'{times} times'} and "
                "went on. The figures are for what it did then."
            )
        # Modules that never ran, such as an average of the weights, hold parameters too.
        recorder.idle = [value for value in gc.get_objects() if issubclass(type(value), nn.Module)]
        try:
            answer = answers.assess(
                recorder,
                self._request.card(),
                list(self._gaps),
                world_size=self._world_size,
                ends_with_a_step=ends_with_a_step,
                outputs_may_be_kept=False,
            )
        except Error as error:
            return message_for(error)
        if answer and answer.as_run.peaks.reserved_bytes:
            steps = self._has_stepped and max([1, recorder.steps, *self._steps.values()])
            outcome["backward_passes"] = self._backward_passes
            outcome["has_worked"] = bool(steps or recorder.has_run_a_module)
            outcome["fields"] = answers.fields(answer, recorder) | {
                "settings": {"steps": int(steps), "world_size": self._world_size}
            }
        return outcome

    def _refuse(self, cause: str) -> NoReturn:
        self._end(message_for(Error(cause)))

    def _end(self, outcome: dict[str, Any]) -> NoReturn:
        """Exits at once, with no exception that the script could catch, and without its cleanup."""
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            if not stream.closed:
                stream.flush()
        send(self._folder, outcome | {"is_final": True})
        os._exit(0)


def _times_out_of_memory() -> int:
    return int(torch.cuda.memory_stats()["num_ooms"])
