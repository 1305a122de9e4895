"""Saving and loading a run beside torch's own ways and safetensors, in the current folder.

VRAMGOV_BENCH_GIB=1 picks sizes of state. A peer that the RAM cannot hold is left out.
"""

import gc
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from common import seconds
from safetensors.torch import save_file
from torch import nn

import vramgov

GIB = 2**30
WIDTH = 2048
ROWS = 256


def flush(*paths: Path, evict: bool = False) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


class Bench:
    """Linear layers with AdamW's state. Only the first has a gradient in the timed steps, which
    leaves RAM for the peers' copies; forward and backward pass go through all."""

    def __init__(self, size_bytes: float, device: str, folder: Path) -> None:
        count = round(size_bytes / (12 * WIDTH**2))
        layers = (nn.Linear(WIDTH, WIDTH, False, device) for _ in range(count))
        self.model = nn.Sequential(*(nn.Sequential(layer, nn.LayerNorm(WIDTH)) for layer in layers))
        self.model.to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter)
            self.optimizer.step()
            parameter.grad = None
        self.model[1:].requires_grad_(False)
        self.gov = vramgov.Governor(
            self.model, self.optimizer, run_dir=folder, keep_checkpoints=None
        )
        self.device, self.folder, self.size_bytes = device, folder, size_bytes
        self.batch = torch.randn(ROWS, WIDTH)

    def step(self) -> None:
        self.gov.step(self.batch, lambda piece: (self.model(piece) - piece).square().mean())

    def state(self) -> dict:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def has_room_for_a_copy(self) -> bool:
        self.gov._engine.memory.release_cache()
        return psutil.virtual_memory().available > self.size_bytes + 1.5 * GIB

    def stall(self, start: Callable[[], object]) -> tuple[float, object]:
        """What the call and the step after it take, beyond a step."""
        usual = statistics.median(seconds(self.step, self.device) for _ in range(3))
        started = []
        took = seconds(lambda: (started.append(start()), self.step()), self.device)
        self.step_seconds = usual
        return took - usual, started[0]

    def clear(self) -> None:
        for path in self.folder.rglob("*"):
            if path.is_file() and path.stat().st_size > 1 << 20:
                path.unlink()
        gc.collect()
        os.sync()

    def plain_save(self) -> None:
        tensors = dict(self.model.state_dict())
        for index, entry in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}.{key}": tensor for key, tensor in entry.items()}
        save_file(tensors, self.folder / "plain.safetensors")
        flush(self.folder / "plain.safetensors", self.folder)

    def plain_load(self) -> None:
        state = torch.load(self.folder / "plain.pt")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def loads(self, load: Callable[[], object]) -> dict[str, float]:
        times = {}
        for cache in "cold", "warm":
            self.optimizer.state.clear()
            self.gov._engine.memory.release_cache()
            flush(
                *(path for path in self.folder.rglob("*") if path.is_file()), evict=cache == "cold"
            )
            times[f"load, {cache}"] = seconds(load, self.device)
        return times

    def round(self) -> tuple[dict[str, float], dict[str, float]]:
        ours, theirs = {}, {}
        ours["stall"], _ = self.stall(self.gov.save)
        self.gov._checkpoints.writer.wait()
        self.clear()
        if self.has_room_for_a_copy():
            target = tempfile.mkdtemp(dir=self.folder)
            start = lambda: dcp.async_save(self.state(), checkpoint_id=target)  # noqa: E731
            theirs["stall"], future = self.stall(start)
            future.result()
            del future
            self.clear()
        theirs["durable"] = seconds(self.plain_save, self.device)
        self.clear()
        ours["durable"] = seconds(lambda: self.gov.save(wait=True), self.device)
        ours |= self.loads(self.gov.resume)
        self.clear()
        torch.save(self.state(), self.folder / "plain.pt")
        theirs |= self.loads(self.plain_load)
        self.clear()
        return ours, theirs


def main(device: str) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    print("| State | Step | Figure | Ours | Peer | Ratio |\n|---|---|---|---|---|---|")
    for size in map(float, os.environ.get("VRAMGOV_BENCH_GIB", "0.05 1 10").split()):
        if psutil.virtual_memory().available < (1.4 * size + 2) * GIB:
            print(f"| {size:g} GiB | | too large for this machine | | | |")
            continue
        times = defaultdict(list)
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            bench = Bench(size * GIB, device, Path(folder))
            with bench.gov:
                began = time.monotonic()
                while len(times["ours", "stall"]) < 5 and time.monotonic() < began + 30:
                    for side, figures in zip(("ours", "peer"), bench.round(), strict=True):
                        for name, value in figures.items():
                            times[side, name].append(value)
        for name in "stall", "durable", "load, cold", "load, warm":
            ours = statistics.median(times["ours", name])
            peer = statistics.median(times["peer", name] or [float("nan")])
            print(
                f"| {size:g} GiB | {bench.step_seconds:.2f} s | {name} | {ours:.2f} s | "
                f"{peer:.2f} s | {ours / peer:.2f} |",
                flush=True,
            )
        del bench
