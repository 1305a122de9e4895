"""How near the numerical comparison comes to refusing a transformer that may be split."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import torch
from torch import nn

import vramgov
from vramgov import _core

from ..models import Batch, HelpText, has_bf16, llama_loss, trained_llama
from ..probe import Probe, Skip

_PRECISIONS = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


@contextmanager
def _comparisons() -> Iterator[dict[str, dict[str, float]]]:
    """The largest relative error under each tolerance."""
    worst: dict[str, dict[str, float]] = {}
    agrees = _core.agrees

    def spy(error: float, scale: float, tolerance: float) -> bool:
        entry = worst.setdefault(f"within_{tolerance:.1e}", {"error": 0, "refusals": 0})
        entry["error"] = max(entry["error"], error / scale if scale else 0)
        entry["refusals"] += not agrees(error, scale, tolerance)
        return agrees(error, scale, tolerance)

    with mock.patch.object(_core, "agrees", spy):
        yield worst


def _step(probe: Probe, model: nn.Module, batch: Batch, dtype: torch.dtype) -> str:
    """A new governor compares anew. Returns its note."""
    options: dict[str, Any] = {
        "policy": vramgov.Policy(max_micro_batch=len(batch["labels"]) // 2),
        "scaler": torch.amp.GradScaler(probe.device.type, 256, enabled=dtype == torch.float16),
    }
    with vramgov.Governor(model, torch.optim.SGD(model.parameters(), lr=0), **options) as governor:
        return governor.step(batch, partial(llama_loss, model, dtype=dtype)).note


def _batches(probe: Probe, text: HelpText, dtype: torch.dtype) -> list[Batch]:
    """The padded ones are large enough to be worth trimming."""
    if probe.on_card:
        return [*islice(text.dense_batches(16, 128), 3), *islice(text.padded_batches(32, 256), 3)]
    padded = islice(text.padded_batches(8, 128), dtype == torch.float32)  # 16 bits may be slow
    return [next(text.dense_batches(4, 8)), *padded]


def errors(probe: Probe) -> None:
    model, text = trained_llama(probe)
    for name, dtype in _PRECISIONS.items():
        with probe.part(name):
            if name == "tf32" and not (probe.on_card and has_bf16(probe)):
                raise Skip("it needs a GPU of the Ampere generation or later")
            if name == "bf16" and not has_bf16(probe):
                raise Skip("this GPU has no bf16")
            torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
            batches = _batches(probe, text, dtype)
            with _comparisons() as worst:
                notes = [_step(probe, model, batch, dtype) for batch in batches]
            probe.record(**{name: worst | {"notes": sorted(set(notes))}})
            probe.expect(worst, "nothing was compared")
            probe.expect(all(note.startswith("split") for note in notes), "a split was refused")
            refusals = sum(entry["refusals"] for entry in worst.values())
            probe.expect(refusals == 0, f"{refusals} comparisons were beyond their tolerance")
