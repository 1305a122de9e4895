"""What a limit adds to a step that does not spill, what `run` adds to a start, and how long it
takes to reserve 20 GiB."""

import gc
import importlib.util
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from functools import partial

import torch
import turns
from common import dense_tokens, gpt2, plain_step, seconds

import vramgov
from vramgov import dryrun

STARTS = 9
SELF = [sys.executable, __file__]
RUN = [sys.executable, "-m", "vramgov", "run"]


def _step_on_request(device: str, cap: str) -> None:
    if cap == "fraction":
        torch.cuda.set_per_process_memory_fraction(0.9)
    model = (
        gpt2(device)
        if device == "cuda"
        else gpt2(device, n_layer=2, n_embd=256, n_head=4, vocab_size=4096)
    )
    batch = dense_tokens(8, 128) if device == "cuda" else dense_tokens(4, 128, 4096)
    step = partial(plain_step, model, torch.optim.AdamW(model.parameters()), batch)
    turns.serve(lambda _: step, device)


def _steps(device: str, env: Mapping[str, str], where: str) -> None:
    limited = [*RUN, "--device", device, "--budget", "7GiB", "--spill", "1GiB"]
    plain = [*SELF, "step", device, ""]
    sides = {"plain": plain, "`run --budget --spill`": [*limited, "--", *plain]}
    if device == "cuda":
        sides["the same with `--reserve`"] = [*limited, "--reserve", "5GiB", "--", *plain]
        sides["`set_per_process_memory_fraction`"] = [*SELF, "step", device, "fraction"]
    with turns.sides(*([(words, env)] for words in sides.values())) as take_turns:
        times = take_turns("step", 600 if device == "cuda" else 100)
    for name, samples in zip(sides, times, strict=True):
        ratio = statistics.median(
            seconds / base for seconds, base in zip(samples, times[0], strict=True)
        )
        added = "" if name == "plain" else f"{ratio - 1:+.1%}"
        print(
            f"| {where} | {name} | {1e3 * statistics.median(samples):.1f} ms | {added} |",
            flush=True,
        )


def _starts(device: str, env: Mapping[str, str], where: str) -> None:
    """Importing torch varies by more than all that we add, so the program takes its time out."""
    code = f"""
import importlib.machinery as m, time
execute, spent = m.SourceFileLoader.exec_module, []
def timed(loader, module):
    began = time.perf_counter()
    execute(loader, module)
    spent.append((time.perf_counter() - began) * (module.__name__ == "torch"))
m.SourceFileLoader.exec_module = timed
import torch
torch.empty(1 << 20, device="{device}")
print(time.time() - sum(spent))
"""
    prefixes = [], [*RUN, "--device", device, "--budget", "4GiB", "--spill", "1GiB", "--"]
    times: tuple[list[float], ...] = [], []
    for _ in range(STARTS):
        for prefix, starts in zip(prefixes, times, strict=True):
            began = time.time()
            words = [*prefix, sys.executable, "-c", code]
            starts.append(float(subprocess.run(words, env=env, capture_output=True).stdout) - began)
    added = statistics.median(times[1]) - statistics.median(times[0])
    print(f"| {where} | {added:.3f} s |", flush=True)


def _reserve(tool: str) -> None:
    torch.ones(1, device="cuda")
    if tool == "vramgov":
        take = partial(vramgov.reserve, "20GiB")
    else:
        from preallocate_cuda_memory import MemoryController

        take = partial(MemoryController(0).occupy_memory, 20 << 10)
    gc.collect()
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    took = seconds(take, "cuda")
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib) >> 10
    print(f"| {tool} | {1e3 * took:.1f} ms | {grown} MiB |", flush=True)


def main(device: str) -> None:
    with dryrun.Card("48GiB", values=False) as card:
        real = device == "cuda"
        on_card = (
            ("cuda", os.environ, "real GPU") if real else ("cuda", card.environ(), "dry-run GPU")
        )
        places = [on_card] if real else [("cpu", os.environ, "CPU"), on_card]
        print("| On | GPT-2 step | Median | Added |\n|---|---|---|---|")
        for place in places:
            _steps(*place)
        print("\n| On | Added by `run` until the first tensor |\n|---|---|")
        for place in places:
            _starts(*place)
        print(
            f"\n| Reserving 20 GiB, {on_card[2]} | Time | Host RAM taken |\n|---|---|---|",
            flush=True,
        )
        for tool in ("vramgov", "preallocate_cuda_memory"):
            if importlib.util.find_spec(tool):
                subprocess.run([*SELF, "reserve", tool], env=on_card[1], check=True)
            else:
                print(f"| {tool} | not installed | |")


if __name__ == "__main__":
    {"step": _step_on_request, "reserve": _reserve}[sys.argv[1]](*sys.argv[2:])
