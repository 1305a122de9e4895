"""`kill -9` at random moments of a run that saves after every step and keeps one checkpoint."""

import hashlib
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import vramgov
from vramgov import _core

KILLS = round(1000 * float(os.environ.get("VRAMGOV_BENCH_SHARE", "1")))


class Training:
    def __init__(self, folder: str | None) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(16, 256), nn.Dropout(), nn.Linear(256, 256))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.gov = vramgov.Governor(self.model, self.optimizer, run_dir=folder, keep_checkpoints=1)

    def step(self) -> None:
        self.gov.step(torch.randn(8, 16), lambda batch: self.model(batch).square().mean())

    def digest(self) -> str:
        state = [tensor for entry in self.optimizer.state.values() for tensor in entry.values()]
        tensors = [*self.model.state_dict().values(), *state]
        return hashlib.sha1(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def live(folder: str, pipe: int) -> None:
    """It says what it has loaded, and then each step that it knows to be committed."""
    try:
        run = Training(folder)
        os.write(pipe, f"{run.gov.resume()} {run.digest()}\n".encode())
        while True:
            run.step()
            run.gov.save()  # which waits for the one before
            os.write(pipe, f"{run.gov.steps - 1}\n".encode())
    finally:
        os._exit(1)


def main(device: str) -> None:
    threads, chance = torch.get_num_threads(), random.Random(0)
    torch.set_num_threads(1)  # so that it may fork
    first = Training(None)
    with first.gov:
        first.step()  # and children need not import what a step does
    loaded, committed, counts = [], 0, Counter()
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        for _ in range(KILLS):
            reading, writing = os.pipe()
            if (pid := os.fork()) == 0:
                live(folder, writing)
            os.close(writing)
            with open(reading) as lines:
                step, digest = lines.readline().split()
                loaded.append((int(step), digest))
                counts["lost"] += int(step) < committed
                time.sleep(chance.uniform(0, 0.15))
                os.kill(pid, signal.SIGKILL)
                counts["crashed"] += os.waitpid(pid, 0)[1] != signal.SIGKILL
                committed = max([int(step), *map(int, lines)])
            counts["mid-save"] += any(Path(folder).glob("checkpoints/.unfinished-*"))
            found = _core.list_checkpoints(Path(folder))
            counts["damaged"] += any(map(_core.find_problem, found))
    unbroken = Training(None)
    with unbroken.gov:
        for step, digest in loaded:
            while unbroken.gov.steps < step:
                unbroken.step()
            counts["different"] += digest != unbroken.digest()
    torch.set_num_threads(threads)
    print(
        f"{KILLS} kills over {committed} steps on the CPU, {counts['mid-save']} of them with "
        f"a save or a removal unfinished: {counts['lost']} committed checkpoints lost, "
        f"{counts['damaged']} damaged, {counts['crashed']} crashes, and {counts['different']} "
        "loads that differ from an unbroken run."
    )
