"""The items, their time limits, and which of them may run side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

LABELS = {"cuda": "real GPU", "dry-run": "dry-run GPU", "cpu": "CPU"}
# The most that an item takes of the GPU, and of the host.
_ITEM_BYTES = 3 << 30


class SetupError(Exception):
    """No item can run."""


@dataclass(frozen=True)
class Item:
    name: str
    function: str  # "module:name", with a dot before a module of smoke.items
    limit_seconds: int  # with the start of Python and torch
    skips: Mapping[str, str] = field(default_factory=dict)  # the reason, by device
    environment: Mapping[str, str] = field(default_factory=dict)
    libraries: Sequence[str] = ()


def _segments(expandable: bool) -> dict[str, str]:
    return {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}


_NO_CUDA = {"cpu": "the CPU has no such thing"}
_NO_TRITON = _NO_CUDA | {"dry-run": "the dry-run GPU cannot run Triton"}
_NO_VALUES = {"dry-run": "the dry-run GPU computes no values"}
_HF = ("transformers",)

# The items of a group run side by side, the longest first. One that measures time or free memory
# is a group of its own. With eight jobs the limits leave the build a minute of the five.
_GROUPS = (
    (
        Item("attach", ".allocator:attach", 15, {}, _segments(False)),
        Item("attach_expandable", ".allocator:attach", 15, _NO_CUDA, _segments(True)),
    ),
    (Item("context", ".allocator:context", 15, _NO_CUDA),),
    (Item("neighbour", ".neighbour:follow_and_retry", 20),),
    (Item("nccl", ".nccl:one_rank", 20, _NO_CUDA),),
    (Item("step_times", ".speed:step_times", 25),),
    (Item("trimming", ".speed:trimming", 30, libraries=_HF),),
    (
        Item("main_job", ".fine_tuning:fine_tune", 110, libraries=(*_HF, "accelerate")),
        Item("inductor", ".compilers:inductor", 110),
        Item("cuda_graphs", ".compilers:cuda_graphs", 110, _NO_TRITON),
        Item("split_check", ".split_check:errors", 80, _NO_VALUES, libraries=_HF),
        Item("cudnn", ".cudnn:workspaces", 50, _NO_CUDA),
        Item("resume", ".resume:kill_and_resume", 50),
        Item("triton", ".triton_kernel:on_every_tier", 50, _NO_TRITON, libraries=("triton",)),
        Item("fp16_offloading", ".offloading:fp16_with_scaler", 50),
        Item("host_step", ".offloading:step_on_the_host", 30),
        Item("pinned", ".offloading:pinned_bytes", 30, _NO_CUDA),
        Item("reserve_spill", ".limits:reserve_and_spill", 30, {}, _segments(False)),
        Item(
            "reserve_spill_expandable", ".limits:reserve_and_spill", 30, _NO_CUDA, _segments(True)
        ),
    ),
)
ITEMS = [item for group in _GROUPS for item in group]


def groups(names: Sequence[str] = ()) -> list[list[Item]]:
    """Of the items with these names, or of all."""
    return [[item for item in group if not names or item.name in names] for group in _GROUPS]


def jobs_for(machine: Mapping[str, Any]) -> int:
    """Half of what is free stays free for the user's other programs."""
    free_bytes = min(machine["host_available_bytes"], machine.get("gpu_free_bytes", 1 << 62))
    return int(max(1, min(machine["cores"] // 2, free_bytes // 2 // _ITEM_BYTES)))
