"""Long runs under chaos. Run as a script, this file is one of their jobs.

VRAMGOV_BENCH_SHARE=0.01 runs a hundredth of the steps.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import vramgov
from vramgov import _memory, dryrun
from vramgov.chaos import Chaos

SHARE = float(os.environ.get("VRAMGOV_BENCH_SHARE", "1"))
BATCH, BATCHES = 64, 250
MIB = 2**20


def tiny(folder: str) -> None:
    """Kills come in the first half, so that the last life is long enough to show a leak."""
    epochs = round(4000 * SHARE)
    steps = epochs * BATCHES
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(BATCH * BATCHES, 8)
    y, seen = x.sum(1, keepdim=True).sin(), torch.zeros(len(x), dtype=torch.long)
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    loader = DataLoader(range(len(x)), BATCH, shuffle=True, collate_fn=torch.tensor)
    held_bytes = _memory.attach(torch.device("cpu")).usage().allocated_bytes
    budgets = [*[None] * 6, held_bytes + MIB, held_bytes + 330_000]
    counts: Counter[str] = Counter()

    def loss(batch: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return nn.functional.mse_loss(model(batch[0]), batch[1]), batch[2]

    with ExitStack() as stack:
        gov = vramgov.Governor(model, optimizer, run_dir=folder, checkpoint_every=steps // 1000)
        stack.enter_context(gov).register(seen=seen, counts=counts)
        first = gov.resume()
        sizes = {"neighbour": "128MiB", "spike": "128MiB", "budgets": budgets}
        kill_every = steps // 40 if first < steps // 2 else None
        chaos = stack.enter_context(Chaos(gov, every=500, kill_every=kill_every, **sizes))
        resident = []
        for ids in gov.batches(loader, epochs):
            chaos.tick()
            result = gov.step((x[ids], y[ids], ids), loss)
            seen[result.extras] += 1
            counts.update(split=len(result.pieces) > 1, retries=result.retries)
            if gov.steps % (steps // 100) == 0:
                resident.append(psutil.Process().memory_info().rss / MIB)
    print(
        f"{gov.steps:,} steps with {os.environ['VRAMGOV_RESTARTS']} kills; "
        f"{counts['split']:,} were split, with {counts['retries']} retries. Each sample went "
        "through the loss from "
        f"{int(seen.min())} to {int(seen.max())} times in {epochs} epochs. Over the last life's "
        f"{gov.steps - first:,} steps, resident memory went from {resident[0]:.1f} to "
        f"{resident[-1]:.1f} MiB, and was at most {max(resident):.1f}."
    )


def large(how: str) -> None:
    """The longest batches fit the card alone, but not beside a spike. As many scripts do after an
    evaluation, it empties torch's cache now and then."""
    steps, width = 500 if how == "alone" else round(50_000 * SHARE), 2560
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = (
            nn.TransformerEncoderLayer(width, 20, 4 * width, batch_first=True) for _ in range(3)
        )
        model = nn.Sequential(nn.Embedding(7400, width), *layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss(batch: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())

    spike = 0 if how == "alone" else "+1.2GiB"
    counts = Counter(parameters=sum(parameter.numel() for parameter in model.parameters()))
    with ExitStack() as stack:
        gov = None
        if how == "governed":
            gov = stack.enter_context(vramgov.Governor(model, optimizer))
        chaos = stack.enter_context(Chaos(gov, every=100, spike=spike, device="cuda"))
        try:
            for _ in range(steps):
                tokens = torch.randint(width, (20, 32 * int(torch.randint(4, 11, ()))))
                chaos.tick()
                if gov is None:
                    optimizer.zero_grad()
                    loss(tokens.cuda()).backward()
                    optimizer.step()
                else:
                    result = gov.step(tokens, loss)
                    counts.update(split=len(result.pieces) > 1, retries=result.retries)
                counts["steps"] += 1
                counts["most_held_bytes"] = max(counts["most_held_bytes"], chaos.held_bytes)
                if counts["steps"] % 50 == 0:
                    torch.cuda.empty_cache()
        except torch.OutOfMemoryError:
            counts["failed"] = 1
    print(
        f"| {how} | {counts['parameters'] / 1e6:.0f}M | {counts['steps']:,} | "
        f"{'out of memory' if counts['failed'] else 'finished'} | {chaos.counts['spike']} | "
        f"{counts['most_held_bytes'] / 2**30:.2f} GiB | {counts['split']:,} | {counts['retries']} |"
    )
    time.sleep(0.5)  # torch aborts if Python exits before its autograd thread has tidied up


def main(device: str) -> None:
    job = [sys.executable, __file__]
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        began = time.monotonic()
        supervisor = [sys.executable, "-m", "vramgov", "run", "--device", "cpu", "--restart", "999"]
        subprocess.run([*supervisor, *job, "tiny", folder], check=True, stderr=subprocess.DEVNULL)
        print(f"It took {(time.monotonic() - began) / 60:.0f} min on the CPU.\n", flush=True)
    print("On an 8 GiB dry-run GPU:\n")
    print("| Run | Parameters | Steps | End | Spikes | Largest | Split steps | Retries |")
    print("|---" * 8 + "|", flush=True)
    for how in ("alone", "ungoverned", "governed"):
        with dryrun.Card("8GiB") as card:
            card.run([*job, "large", how]).check_returncode()


if __name__ == "__main__":
    {"tiny": tiny, "large": large}[sys.argv[1]](*sys.argv[2:])
