"""Watches a public script from inside its process, for public_scripts.py."""

import atexit
import importlib
import json
import os
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

import vramgov
from vramgov import _memory, dryrun


class Steps:
    """For each optimizer step, its simulated time and the most that has spilled."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.spilled: list[int] = []
        self._depth = self._spilled_bytes = 0
        self._memory: Any = None
        optimizers.register_optimizer_step_pre_hook(self._before)
        optimizers.register_optimizer_step_post_hook(self._after)

    def figures(self) -> dict[str, Any]:
        peak_bytes = self._memory.native.heap.most_on_device_bytes
        return {"peak_bytes": peak_bytes, "ends": self.ends, "spilled": self.spilled}

    def _before(self, *_: object) -> None:
        self._depth += 1
        if self._memory is None:
            self._memory = _memory.attach(torch.device("cuda" if dryrun.active() else "cpu"))
            restart = self._memory.restart_peak
            self._memory.restart_peak = lambda: (self._note_spill(), restart())

    def _after(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._note_spill()
            self.ends.append(dryrun.counters().simulated_seconds if dryrun.active() else 0)
            self.spilled.append(self._spilled_bytes)
            self._spilled_bytes = 0

    def _note_spill(self) -> None:
        self._spilled_bytes = max(self._spilled_bytes, self._memory.usage().peak_spilled_bytes)


def wrap_at_first_call(budget: int) -> None:
    """As if the script called `wrap` just before its model's first call."""
    made, initialise, call = [], Optimizer.__init__, nn.Module.__call__

    def note(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        made.append(optimizer)

    def wrap_and_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if made and any(weight.requires_grad for weight in module.parameters()):
            Optimizer.__init__, nn.Module.__call__ = initialise, call
            vramgov.wrap(module, made[-1], budget=budget)
        return call(module, *args, **kwargs)

    Optimizer.__init__, nn.Module.__call__ = note, wrap_and_call


def skip_triton_kernels() -> None:
    """The dry-run GPU refuses them. Like any other kernel there, they then compute nothing."""
    with suppress(ImportError):
        importlib.import_module("triton").JITFunction.run = lambda *_, **__: None


def attach() -> None:
    if dryrun.active():
        skip_triton_kernels()
    random.seed(0)  # not every script sets one
    torch.manual_seed(0)
    steps, path = Steps(), Path(os.environ["PROBE_FILE"])
    atexit.register(lambda: steps.ends and path.write_text(json.dumps(steps.figures())))
    if budget := os.environ.get("PROBE_WRAP"):
        wrap_at_first_call(int(budget))
