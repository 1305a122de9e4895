"""What `wrap` costs on small and unusual models, in process time on the CPU, taking turns."""

import copy
import gc
import importlib.util
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

import vramgov
from vramgov import _memory


def mlp() -> tuple[nn.Module, Tensor]:
    layers = nn.Linear(64, 72), nn.ReLU(), nn.Linear(72, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers), torch.rand(32, 64)


def small_tensors() -> tuple[nn.Module, Tensor]:
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(1250))
    return nn.Sequential(*blocks), torch.rand(8, 16)


def images() -> tuple[nn.Module, Tensor]:
    from torchvision.models import resnet18

    return resnet18(), torch.rand(8, 3, 112, 112)


def long_sequence() -> tuple[nn.Module, Tensor]:
    blocks = (nn.TransformerEncoderLayer(64, 2, 256, 0.0, batch_first=True) for _ in range(4))
    return nn.Sequential(*blocks), torch.rand(1, 4096, 64)


JOBS = {
    "an MLP of 10,000 parameters": (mlp, 300),
    "5,000 small tensors": (small_tensors, 7),
    "ResNet-18, 8 images": (images, 7),
    "4,096 tokens": (long_sequence, 3),
}
WAYS: dict[str, dict[str, Any]] = {"Ample budget": {"budget": "4GiB"}, "No budget": {}}


def step_seconds(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor) -> float:
    began = time.process_time()
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
    return time.process_time() - began


def compare(
    make: Callable[[], tuple[nn.Module, Tensor]], rounds: int, **way: Any
) -> tuple[float, str]:
    gc.collect()
    model, inputs = make()
    sides = [(net, torch.optim.AdamW(net.parameters())) for net in (model, copy.deepcopy(model))]
    ours = vramgov.wrap(*sides[1], **way)
    times = [[step_seconds(*side, inputs) for side in sides] for _ in range(2 + rounds)][2:]
    plan = vramgov.plan_of(ours)
    vramgov.unwrap(ours)
    saved = f", {(plan.plain_peak_bytes - plan.peak_bytes) >> 20} MiB saved" * bool(plan.savings)
    added = median(wrapped / plain for plain, wrapped in times) - 1
    return median(plain for plain, _ in times), f"{added:+.0%}{saved}"


def main() -> None:
    _memory.attach(torch.device("cpu")).open(None)  # so that both sides have the arena
    ways = dict(WAYS)
    if importlib.util.find_spec("bitsandbytes"):
        ways["Compact"] = {"budget": "4GiB", "compact": True}
    print("| Model | Plain step |", " | ".join(ways), "|\n" + "|---" * (2 + len(ways)) + "|")
    for name, job in JOBS.items():
        # Most CPUs lack bfloat16's products, which is all that a heavy job would show.
        chosen = ways if job[0] in (mlp, small_tensors) else WAYS
        plain, cells = zip(*(compare(*job, **way) for way in chosen.values()), strict=True)
        cells += ("",) * (len(ways) - len(chosen))
        print(f"| {name} | {median(plain) * 1e3:,.1f} ms |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
