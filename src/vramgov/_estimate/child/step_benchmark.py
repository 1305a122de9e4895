"""Runs a model's steps, plainly and under `wrap`, on the dry-run GPU or a real one."""

import contextlib
import dataclasses
import gc
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from ... import dryrun, wrapping
from ..._core import DoesNotFit, InvalidInput
from ..._dryrun import clock
from ..request import EstimateRequest
from . import batches, setup, sources
from .estimator import batch_for
from .loop import TrainingLoop

_WARM_UP_STEPS = 2  # one is measured by `wrap`, and the next moves tensors to their places
_TIMED_STEPS = 5


class _Unrecorded:
    def __getattr__(self, name: str) -> Any:
        return lambda *args: None


class StepBenchmark:
    """`values` is the mode that supplies values on the dry-run GPU. A real GPU needs none."""

    def __init__(
        self, request: EstimateRequest, config: dict[str, Any], values: Any = None
    ) -> None:
        self._request = request
        self._job = request.job()
        self._build = sources.builder(request, config)
        self._values = values or contextlib.nullcontext()
        if self._job.inference or self._job.optimizer == "none":
            raise InvalidInput("savings are tried on training with an optimizer.")

    def answers(self) -> Iterator[dict[str, Any]]:
        where = "dry-run GPU" if dryrun.active() else torch.cuda.get_device_name()
        fields = {"plain": self.run(is_wrapped=False), "wrapped": self.run(is_wrapped=True)}
        yield {"measured_on": where, "notes": [], **fields}

    def run(self, is_wrapped: bool) -> dict[str, Any]:
        gc.collect()
        torch.cuda.empty_cache()
        built = setup.on_host(self._build, self._job, self._request.lora_targets)
        try:
            with self._values:
                return self._steps(built, is_wrapped)
        except (torch.OutOfMemoryError, DoesNotFit) as error:
            return {"fits": False, "cause": str(error).partition(". GPU ")[0]}

    def _steps(self, built: sources.BuiltModel, is_wrapped: bool) -> dict[str, Any]:
        request, model = self._request, built.model.train()
        if not is_wrapped:
            model.to("cuda")
        optimizer = setup.optimizer_for(model, self._job)
        if is_wrapped:
            budget = None if request.budget == "auto" else request.budget
            wrapping.wrap(
                model,
                optimizer,
                budget,
                host_budget=request.host_budget,
                device="cuda",
                compact=request.compact,
            )
        batch = batch_for(built, request, self._job)
        loop = TrainingLoop(_Unrecorded(), model, self._job, batch)  # type: ignore[arg-type]
        torch.cuda.reset_peak_memory_stats()
        seconds = []
        is_simulated = dryrun.active()
        now = clock.now if is_simulated else time.perf_counter
        for _ in range(_WARM_UP_STEPS + (1 if is_simulated else _TIMED_STEPS)):
            began = now()
            loop.train(optimizer, built.loss or batches.loss_for(batch))
            torch.cuda.synchronize()
            seconds.append(now() - began + loop.left_out_seconds)
            if len(seconds) == 1 and is_wrapped and request.budget == "auto":
                torch.cuda.reset_peak_memory_stats()  # a measured step uses what room there is
        median, plan = statistics.median(seconds[_WARM_UP_STEPS:]), wrapping.plan_of(model)
        return {
            "fits": True,
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
            "step_seconds": None if is_simulated else median,
            "simulated_step_seconds": median if is_simulated else None,
            "plan": plan and {**dataclasses.asdict(plan), "table": str(plan)},
        }
