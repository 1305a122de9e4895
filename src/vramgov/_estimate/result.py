"""The answer of an estimate."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._text import Block, Displayed
from .report import render, sections


@dataclass(frozen=True, kw_only=True)
class Estimate(Displayed):
    """Its fields are the keys of `vramgov estimate --json`; docs/estimate.md describes each."""

    name: str
    gpu: dict[str, Any] | None
    fits: bool | None
    margin_bytes: int | None = None
    is_floor: bool = False
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    total_bytes: int
    smallest_bytes: int | None = None
    outputs_kept: dict[str, Any] | None = None
    simulated_step_seconds: float | None = None
    peak_phase: str | None = None
    at_peak: dict[str, int]
    at_most: dict[str, int] = field(default_factory=dict)
    allowances: dict[str, int]
    parameters: int
    trainable_parameters: int
    heaviest_layers: list[dict[str, Any]] = field(default_factory=list)
    largest_batch: int | None = None
    remedies: list[dict[str, Any]] | None = None
    depends_on_values: bool = False
    gaps: list[str] = field(default_factory=list)
    wrapped: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any]
    versions: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def _blocks(self) -> list[Block]:
        return [block for section in sections(self.to_dict()) for block in section]

    def __str__(self) -> str:
        return render(self.to_dict())


def gpu_fields(gpu: _core.Gpu) -> dict[str, Any]:
    return {
        "name": gpu.name,
        "generation": gpu.generation,
        "capability": f"{gpu.major}.{gpu.minor}",
        "memory_bytes": gpu.memory_bytes,
        "usable_bytes": gpu.usable_bytes,
        "context_bytes": gpu.context_bytes,
        "usable_sourced": gpu.usable_sourced,
        "approximate": gpu.approximate,
    }


def allowance_fields(context_bytes: int, nccl_bytes: int) -> dict[str, int]:
    return {"context_bytes": context_bytes} | ({"nccl_bytes": nccl_bytes} if nccl_bytes else {})


def largest_fields(largest: _core.Largest, notes: list[str]) -> dict[str, Any]:
    flat = "Memory stops growing with the batch, as when the data run out, so none is the largest."
    return {"largest_batch": largest.size, "notes": notes + [flat] * largest.stops_growing}


def remedy_fields(remedies: list[_core.Remedy]) -> list[dict[str, Any]]:
    keys = ("change", "options", "is_exact", "needed_bytes")
    return [{key: getattr(remedy, key) for key in keys} for remedy in remedies]
