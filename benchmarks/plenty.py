"""Speed with plenty of memory. Each contender has a process of its own, since attaching changes
the allocator; they take turns, so that both see the same machine."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch
from common import Batch, dense_tokens, gpt2, own_loss, paragraphs, plain_step, resnet50, seconds
from torch import nn

import vramgov

ROUNDS = 2
WARM_UP, TIMED = 2, 4


def _cases(device: str) -> dict[str, tuple[Callable[[], nn.Module], Callable[[], list[Batch]]]]:
    scale = 4 if device == "cuda" else 1
    count = WARM_UP + TIMED

    def images() -> list[Batch]:
        pixels = torch.randn(16 * scale, 3, 224, 224)
        return [{"pixel_values": pixels, "labels": torch.randint(1000, (16 * scale,))}] * count

    return {
        f"GPT-2, {16 * scale} padded paragraphs": (
            partial(gpt2, device),
            partial(paragraphs, 16 * scale, count, 256),
        ),
        f"GPT-2, dense {4 * scale} x 256": (
            partial(gpt2, device),
            lambda: [dense_tokens(4 * scale, 256)] * count,
        ),
        f"ResNet-50, {16 * scale} x 224 x 224": (partial(resnet50, device), images),
    }


def _time(device: str, case: str, governed: bool) -> list[float]:
    make_model, make_batches = _cases(device)[case]
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    step: Callable[[Batch], object] = partial(plain_step, model, optimizer)
    if governed:
        step = partial(
            vramgov.Governor(model, optimizer).step, loss_function=partial(own_loss, model)
        )
    return [seconds(partial(step, batch), device) for batch in make_batches()]


def main(device: str) -> None:
    print("| Step, with AdamW | Plain | vramgov | Speed-up | First step: plain, vramgov |")
    print("|---|---|---|---|---|")
    for case, (_, make_batches) in _cases(device).items():
        runs: dict[str, list[list[float]]] = {"plain": [], "governed": []}
        for _ in range(ROUNDS):
            for name, times in runs.items():
                command = [sys.executable, __file__, device, case, name]
                times.append(
                    json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
                )
        plain, ours = (
            statistics.mean(t for run in side_runs for t in run[WARM_UP:])
            for side_runs in runs.values()
        )
        firsts = ", ".join(
            f"{statistics.mean(run[0] for run in side_runs):.1f} s" for side_runs in runs.values()
        )
        masks = [
            batch["attention_mask"]
            for batch in make_batches()[WARM_UP:]
            if "attention_mask" in batch
        ]
        if masks:
            full = sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)
            case += f", {full:.0%} full"
        print(
            f"| {case} | {plain:.3f} s | {ours:.3f} s | {plain / ours:.2f}x | {firsts} |",
            flush=True,
        )


if __name__ == "__main__":
    print(json.dumps(_time(sys.argv[1], sys.argv[2], sys.argv[3] == "governed")))
