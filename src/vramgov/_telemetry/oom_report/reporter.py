"""Keeps the evidence of a model's last failure, for the `DoesNotFit` that may follow."""

import logging
from typing import Any

import torch
from torch import nn

from ... import _core
from ..._memory import Memory
from ..._savings.slicers import Optimizers, listed
from .evidence import Evidence, examine, names_in
from .report import compile_report
from .wording import format_report

log = logging.getLogger("vramgov")


class OomReporter:
    """A fault in examining a model is only logged, since it must not hide the failure itself."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizers, device: torch.device, memory: Memory
    ) -> None:
        self._model, self._device, self._memory = model, device, memory
        self._optimizers = listed(optimizer)
        self.evidence: Evidence | None = None

    def examine(self, error: BaseException | None, phase: str, samples: int = 0) -> None:
        try:
            names = names_in(self._model)
            self.evidence = examine(
                error, phase, samples, self._memory, self._device, names, self._optimizers
            )
        except Exception:
            log.debug("Cannot examine the model.", exc_info=True)

    def explain(self, error: BaseException, batch: Any, budget_bytes: int) -> None:
        """Adds the report to a `DoesNotFit`, whose own sentences stay its first line."""
        if not isinstance(error, _core.DoesNotFit) or error.report is not None:
            return
        if self.evidence is None:
            self.examine(None, "planning of a step")
        if self.evidence is not None:
            report = compile_report(self.evidence, self._memory, [("batch", batch)], budget_bytes)
            text, report["advice"] = format_report(report), str(error).partition(". ")[2]
            error.args = (f"{error}\n\n{text}",)
            error.report = report
