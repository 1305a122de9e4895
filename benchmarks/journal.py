"""The journal's cost in a step, the start of `top`, and the report of a million steps."""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import vramgov
from vramgov import dryrun
from vramgov._telemetry.telemetry import Telemetry

STEPS = 3000
MILLION = 1_000_000
SPIKES = 200


def _step_cost(device: str, label: str) -> None:
    """The time inside the journal's two calls, in real steps of a tiny model."""
    spent: list[float] = []

    def timed(method):
        def call(*arguments, **keywords):
            began = time.perf_counter()
            method(*arguments, **keywords)
            spent.append(time.perf_counter() - began)

        return call

    methods = Telemetry.begin_step, Telemetry.end_step
    Telemetry.begin_step, Telemetry.end_step = map(timed, methods)
    model, batch = nn.Linear(16, 16).to(device), torch.randn(8, 16, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        for run_dir, what in (folder, "a step's record"), (None, "the same with no `run_dir`"):
            spent.clear()
            with vramgov.Governor(model, optimizer, run_dir=run_dir) as governor:
                for _ in range(STEPS):
                    governor.step(batch, lambda piece: model(piece).square().mean())
            steps = [1e6 * (a + b) for a, b in zip(spent[::2], spent[1::2], strict=True)]
            figures = f"median {statistics.median(steps):.1f} µs, mean {statistics.mean(steps):.1f}"
            print(f"| {what} | {figures} | {label} |", flush=True)
    Telemetry.begin_step, Telemetry.end_step = methods


def write_million(folder: Path, most_bytes: int | None = None) -> set[int]:
    """Noisy steps through the real writer, with one-step spikes of the loss and of our memory."""
    rng = random.Random(0)
    spikes = {at + rng.randrange(2000) for at in range(1, MILLION, MILLION // SPIKES)}
    model = nn.Linear(4, 4)
    with vramgov.Governor(model, torch.optim.SGD(model.parameters())) as governor:
        governor.step(torch.ones(8, 4), lambda piece: model(piece).sum())
        telemetry, room = governor._engine.telemetry, governor._engine.budget.room
        telemetry._recorder.open(bytes(folder), 0, "{}", *([most_bytes] if most_bytes else []))
        telemetry._is_open = True
        tensor = torch.zeros((), dtype=torch.float64)
        loss = tensor.numpy()
        for step in range(1, MILLION + 1):
            loss[...] = 2 + 2e4 / (step + 1e4) + rng.random() / 4 + 5 * (step in spikes)
            telemetry.begin_step(step)
            telemetry.end_step(
                loss=tensor,
                pieces=[8],
                retries=0,
                peak_bytes=2**30 + rng.randrange(2**27) + 2**30 * (step in spikes),
                spilled_bytes=0,
                elements_per_sample=1,
                is_trimmed=False,
                obstacle=None,
                room=room,
                executor=None,
            )
            if step % 1000 == 0:
                telemetry._recorder.flush()
        telemetry._recorder.close()
    return spikes


def _command_seconds(*words: object, times: int) -> float:
    def once() -> float:
        began = time.perf_counter()
        command = [sys.executable, "-m", "vramgov", *map(str, words)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))


def _report(what: str, most_bytes: int | None) -> None:
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as name:
        folder, page = Path(name), Path(name) / "report.html"
        spikes = write_million(folder, most_bytes)
        on_disk = sum(path.stat().st_size for path in folder.rglob("*.jsonl"))
        seconds = _command_seconds("report", folder, "-o", page, times=3)
        data = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])
        curves = data["tracks"][0]["curves"]
        kept = spikes & set(curves["loss"]["steps"]) & set(curves["own_bytes"]["steps"])
        print(
            f"| `report` of a million steps, {what} ({on_disk / 2**20:.0f} MiB) | {seconds:.2f} s, "
            f"{page.stat().st_size / 1e6:.1f} MB, {len(kept)} of {len(spikes)} spikes | CPU |"
        )
        if most_bytes is None:
            seconds = _command_seconds("top", folder, times=9)
            print(f"| `top` of that run, piped | {seconds:.2f} s | CPU |")


def main(device: str) -> None:
    print("| What | Result | Measured on |\n|---|---|---|", flush=True)
    if device == "cuda":
        _step_cost("cuda", torch.cuda.get_device_name())
    else:
        _step_cost("cpu", "CPU")
        with dryrun.Card(values=False) as card:
            card.run([sys.executable, __file__], check=True)
    _report("as the journal keeps them", None)
    _report("with no bound on disk", 2**40)
    print(f"| `top` of the devices, piped | {_command_seconds('top', times=9):.2f} s | CPU |")


if __name__ == "__main__":
    _step_cost("cuda", "dry-run GPU")
