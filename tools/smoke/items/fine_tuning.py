"""benchmarks/main_job.py, on a model that is first trained here."""

import copy
from functools import partial

import main_job

from ..models import has_bf16, trained_llama
from ..probe import Probe, Skip


def fine_tune(probe: Probe) -> None:
    model, text = trained_llama(probe)
    budgets = ["ample", "split", "offload"]
    if probe.is_real_gpu:
        budgets = ["ample", "split", "split", "offload", "offload", "ample"]
    samples, width = (16, 96) if probe.on_card else (6, 48)
    rows = main_job.padded_rows(text.tokenize, len(budgets), samples, width)
    job = main_job.FineTuning(partial(copy.deepcopy, model.cpu()), rows, budgets, probe.device.type)
    exact = main_job.train(job, "float64") if probe.has_values else None
    for precision in main_job.PRECISIONS:
        with probe.part(precision):
            if precision == "bf16" and not has_bf16(probe):
                raise Skip("this GPU has no bf16")
            report = main_job.check(job, precision, exact)
            faults = report.pop("faults")
            probe.record(**{precision: report})
            probe.expect(not faults, ", ".join(faults))
