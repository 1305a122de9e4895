"""Trainer, Lightning and Accelerate with and without a governor, with plenty of memory.

The two sides take turns. A step's time is the lowest decile of all steps but each run's first two,
since other work on the machine only adds to it.
"""

import gc
import itertools
import subprocess
import sys
import time
from functools import partial

import torch
from common import Batch, dense_tokens, gpt2, paragraphs
from loops import LOOPS, Job, rows_of

from vramgov import dryrun

ROUNDS = 4
SMALL = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 8192}
TINY = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 256}


def _low(values: tuple[float, ...]) -> float:
    return sorted(values)[len(values) // 10]


def _compare(name: str, batch: Batch, steps: int, sizes: dict[str, int], device: str) -> None:
    stamps: list[tuple[float, float]] = []

    def stamp(_: int) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        stamps.append((time.perf_counter(), time.process_time()))

    rows, build = rows_of(batch), partial(gpt2, "cpu", use_cache=False, **sizes)
    job = Job(build, rows * (steps + 2), len(rows), device, stamp)
    for framework, loop in LOOPS.items():
        spans: dict[str, list[tuple[float, float]]] = {"plain": [], "governed": []}
        for _, way in itertools.product(range(ROUNDS), spans):
            gc.collect()
            stamps.clear()
            loop(job, way)
            spans[way] += [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(stamps[1:])]
        (plain, plain_cpu), (ours, our_cpu) = (
            map(_low, zip(*one, strict=True)) for one in spans.values()
        )
        times = f"{1e3 * plain:.2f} ms | {1e3 * ours:.2f} ms"
        speeds = f"{plain / ours:.2f}x | {plain_cpu / our_cpu:.2f}x"
        print(f"| {name} | {framework} | {times} | {speeds} |", flush=True)


def _run(device: str) -> None:
    print(
        "| Case | Framework | Plain | Governed | Speed | By processor time |\n" + "|---" * 6 + "|"
    )
    sizes, many = (SMALL, 1) if device == "cpu" else ({}, 8)
    _compare("1 layer of width 32, 2 x 16", dense_tokens(2, 16, 256), 100, TINY, device)
    _compare("dense, 2 x 16", dense_tokens(2, 16, 8192), 10, sizes, device)
    if not dryrun.active():
        _compare("dense, 8 x 128", dense_tokens(8, 128, 8192), 2 * many, sizes, device)
        padded = paragraphs(32, 1, 128)[0]
        name = f"32 paragraphs, {padded['attention_mask'].float().mean():.0%} full"
        _compare(name, padded, many, sizes, device)


def main(device: str) -> None:
    _run(device)
    if device == "cpu" and torch.version.cuda:
        print("\nThe host's time alone, on the dry-run GPU:\n", flush=True)
        with dryrun.Card("24GiB") as card:
            card.run([sys.executable, __file__], check=True, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    _run("cuda")
