"""One run of a program: its surroundings, its memory, and what it did at each step."""

import gc
import io
import os
import random
import tempfile
import traceback
import zlib
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from differential.values import freeze
from vramgov import _memory
from vramgov._savings.executor import executor_of

_DATA = int, float, str, list, tuple, dict, set, torch.Tensor, np.ndarray, type(None)


@dataclass
class Split:
    """How the batches from `first_step` to the present one were run."""

    first_step: int
    micro_batches: int
    largest: int
    has_savings: bool
    note: str = ""
    peak_bytes: int | None = None  # beyond what the process held before the first step


@dataclass
class Run:
    steps: list[dict] = field(default_factory=list)
    afterwards: dict = field(default_factory=dict)
    splits: list[Split] = field(default_factory=list)
    has_tiled_dropout: bool = False  # whose tiles draw other masks, as micro-batches do
    error: type | None = None
    message: str = ""
    traceback: str = ""
    weights_before_error: dict | None = None
    weights_after_error: dict | None = None
    # These two count from what the process held before the first step.
    peak_bytes: int = 0
    resting_bytes: int = 0  # gradients, the optimizer's state, and what the program keeps


class Recorder:
    """An interface calls `begin`, `computed` and `end` for each batch."""

    def __init__(self, job, output, is_plain):
        self.job, self.run = job, Run()
        self._output, self._is_plain = output, is_plain
        self._memory = _memory.attach(torch.device("cpu"))
        self.held_bytes = self._memory.usage().allocated_bytes
        self.weights = self.read_weights()
        self._step = {}

    @property
    def step(self):
        return len(self.run.steps)

    def begin(self):
        self.job.before(self.step)
        self.weights = self.read_weights()
        if self._is_plain:
            self._memory.restart_peak()

    def computed(self, **values):
        """While the gradients are there."""
        self.measure()
        gradients = {name: weight.grad for name, weight in self.job.model.named_parameters()}
        self._step |= freeze({**values, "gradients": gradients})

    def end(self, **values):
        self.measure()
        executor = executor_of(self.job.model)
        choices = executor and executor.tiler.choices
        for module, choice in choices.chosen.items() if choices else ():
            parts = module.modules() if choice and isinstance(module, torch.nn.Module) else ()
            self.run.has_tiled_dropout |= any(isinstance(it, torch.nn.Dropout) for it in parts)
        self.job.after(self.step)
        batch = self.job.batches[self.step]
        self.run.steps.append(self._step | freeze({**values, "batch": batch}) | self.read_state())
        self.weights, self._step = self.run.steps[-1]["weights"], {}

    def logged(self, values):
        self.run.afterwards.setdefault("logs", []).append(freeze(values))

    def read_weights(self):
        return freeze(dict(self.job.model.named_parameters()))

    def read_state(self):
        model = self.job.model
        attributes = {
            f"{name}.{key}": value
            for name, module in model.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, _DATA) and not key.startswith("_")
        }
        state = {
            "weights": dict(model.named_parameters()),
            "buffers": dict(model.named_buffers()),
            "attributes": attributes,
            "observed": self.job.observe(),
            "printed": self._output.getvalue(),
            "files": {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()},
            "generators": {
                "torch": zlib.crc32(torch.get_rng_state().numpy()),
                "random": hash(random.getstate()[1]),
                "numpy": (zlib.crc32(np.random.get_state()[1]), np.random.get_state()[2]),
            },
        }
        return freeze(state)

    def measure(self):
        if self._is_plain:
            usage, run = self._memory.usage(), self.run
            run.peak_bytes = max(run.peak_bytes, usage.peak_bytes - self.held_bytes)
            run.resting_bytes = max(run.resting_bytes, usage.allocated_bytes - self.held_bytes)


def record(program, seed, drive, is_plain):
    """Builds the program afresh, and has `drive(recorder)` run it."""
    _memory.attach(torch.device("cpu"))
    # Tensors in garbage would loosen a budget when they go. Freezing keeps the collection quick.
    gc.collect()
    gc.freeze()
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        output = stack.enter_context(redirect_stdout(io.StringIO()))
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(zlib.crc32(f"{program.name} {seed}".encode()))
        recorder = Recorder(program.build(), output, is_plain)
        run = recorder.run
        try:
            drive(recorder)
        except Exception as error:
            run.error, run.message = type(error), str(error)
            run.traceback = "".join(traceback.format_exception(error, limit=-14))
        if run.error:
            recorder.measure()
            run.weights_before_error = recorder.weights
            run.weights_after_error = recorder.read_weights()
        else:
            run.afterwards |= recorder.read_state()
    return run
