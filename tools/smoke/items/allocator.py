"""Attaching beneath torch's allocator, and what the process holds beside it."""

import os
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import vramgov
from vramgov._memory.oom import is_out_of_memory

from ..probe import MIB, Probe, Skip
from ..readings import nvml_memory, outside_torch_bytes

_DRIVER_ROUNDING_BYTES = 64 * MIB


def block(probe: Probe, size_bytes: int) -> Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device=probe.device)


def is_refused(probe: Probe, size_bytes: int) -> bool:
    try:
        block(probe, size_bytes)
    except RuntimeError as error:
        if not is_out_of_memory(error, refused=False):
            raise
        return True
    return False


def attach(probe: Probe) -> None:
    """It attaches late, so that segments from before must be counted."""
    held = [block(probe, size) for size in (100, 100 * MIB, 5 * MIB)]
    memory = probe.memory
    if probe.on_card:
        kinds = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
        is_expandable = os.environ["PYTORCH_CUDA_ALLOC_CONF"].endswith("True")
        if is_expandable and kinds == {False}:
            raise Skip("torch has no expandable segments on this platform")
        probe.expect(kinds == {is_expandable}, "torch did not use the kind of segment asked for")

    def ledger_error_bytes() -> int:
        usage = memory.usage()
        if not probe.on_card:
            return abs(usage.allocated_bytes - sum(tensor.nbytes for tensor in held))
        allocated_error = abs(usage.allocated_bytes - torch.cuda.memory_allocated())
        return allocated_error + abs(usage.reserved_bytes - torch.cuda.memory_reserved())

    errors = [ledger_error_bytes()]
    held += [block(probe, size) for size in (64 * MIB, 3 * MIB, 4096)]
    with vramgov.limit(probe.held_bytes() + 128 * MIB, device=probe.device):
        probe.expect(not is_refused(probe, 64 * MIB), "a tensor within the budget was refused")
        probe.expect(is_refused(probe, 256 * MIB), "a tensor beyond the budget was granted")
    while held:
        errors.append(ledger_error_bytes())
        del held[len(held) // 2]
        memory.release_cache()
    errors.append(ledger_error_bytes())
    probe.record(
        ledger_error_bytes=max(errors), reserved_at_end_bytes=memory.usage().reserved_bytes
    )
    # On the CPU, torch and the ledger have a few small tensors and roundings of their own.
    probe.expect(max(errors) <= MIB * (not probe.on_card), "the ledger does not follow torch")


def _first_uses() -> dict[str, Callable[[], object]]:
    def ones(*shape: int) -> Tensor:
        return torch.ones(shape, device="cuda", dtype=torch.float16, requires_grad=True)

    def train() -> None:
        layer = nn.TransformerEncoderLayer(256, 4, device="cuda")
        with torch.autocast("cuda"):
            layer(ones(16, 4, 256).float()).sum().backward()
        torch.optim.AdamW(layer.parameters(), fused=True).step()

    return {
        "kernel": lambda: ones(8),
        "cublas": lambda: (ones(256, 256) @ ones(256, 256)).sum().backward(),
        "cudnn": lambda: F.conv2d(ones(4, 16, 32, 32), ones(16, 16, 3, 3)).sum().backward(),
        "training_step": train,
    }


def context(probe: Probe) -> None:
    """The context grows as libraries load their kernels. A budget has to cover all of it."""
    before = nvml_memory()
    torch.ones(1, device="cuda")
    first_bytes = outside_torch_bytes()
    after = nvml_memory()
    if before is None or after is None:
        raise Skip("NVML does not tell how much of the GPU is in use")
    bare_bytes = after.process_bytes - before.process_bytes - torch.cuda.memory_reserved()
    for name, use in _first_uses().items():
        use()
        context_bytes = bare_bytes + outside_torch_bytes() - first_bytes
        assumed_bytes = probe.memory.supply().overhead_bytes
        figures = {
            "context_bytes": context_bytes,
            "assumed_by_vramgov_bytes": assumed_bytes,
            "workspaces_bytes": torch.cuda.memory_allocated(),
        }
        probe.record(**{f"after_{name}": figures})
    probe.expect(
        context_bytes <= assumed_bytes + _DRIVER_ROUNDING_BYTES,
        "the context is larger than vramgov assumes, unless another program took memory meanwhile",
    )
