"""The same pressure in mid-run on each framework's batch size finder, and on the governor.

The pressure is a hard limit, under which torch raises its own out-of-memory error. It comes and
goes by the samples that have been trained on, repeated ones included, so it lasts equally long for
all. Every side runs on the same allocator.
"""

import gc
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import torch
from common import dense_tokens, gpt2, plain_step
from loops import LOOPS, Way, Workload, rows_of
from torch import Tensor

import vramgov
from vramgov import _memory
from vramgov._memory.oom import is_out_of_memory

ROUNDS, STEPS, BATCH, ROOM = 3, 18, 32, 8  # the room under pressure is in samples
PRESSURE = range(6 * BATCH, 12 * BATCH)
MODELS = {
    "cpu": ({"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 1024}, 64),
    "cuda": ({}, 128),
}
ROOMY = {"cpu": "2GiB", "cuda": "20GiB"}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FINDERS = {
    "Trainer": "`auto_find_batch_size`",
    "Lightning": "`Tuner.scale_batch_size`",
    "Accelerate": "`find_executable_batch_size`",
}


class Pressure(ExitStack):
    def __init__(self, limit_bytes: int | None, device: str) -> None:
        super().__init__()
        self._limit = partial(vramgov.limit, limit_bytes, device=device) if limit_bytes else None
        self.sizes: list[int] = []

    def after_step(self, samples: int) -> None:
        self.sizes.append(samples)
        self.close()
        if self._limit and sum(self.sizes) in PRESSURE:
            self.enter_context(self._limit())


def _flat(model: torch.nn.Module) -> Tensor:
    """In numpy's memory, which no limit counts."""
    return torch.from_numpy(
        torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        .cpu()
        .numpy()
        .copy()
    )


def main(device: str) -> None:
    sizes, width = MODELS[device]
    build = partial(gpt2, "cpu", use_cache=False, **sizes, **NO_DROPOUT)
    model = build().to(device)
    rows = rows_of(dense_tokens(STEPS * BATCH, width, model.config.vocab_size))
    memory, first = _memory.attach(torch.device(device)), _flat(model)

    with vramgov.limit(ROOMY[device], device=device):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            plain_step(model, optimizer, dense_tokens(ROOM, width, model.config.vocab_size))
        usage = memory.usage()
        peak_bytes = usage.reserved_bytes if device == "cuda" else usage.peak_bytes
        limit_bytes = int(1.05 * peak_bytes) + memory.supply().overhead_bytes
        del model, optimizer

        print("| Framework | With | Finished | Time (CPU) | Updates | Last batch | Error |")
        print("|---" * 7 + "|")
        for framework, loop in LOOPS.items():
            ways: dict[Way, str] = {
                "plain": "no pressure",
                "finder": FINDERS[framework],
                "governed": "vramgov",
            }
            seconds, weights, steps = defaultdict(list), {}, {}
            for way in [*ways] * ROUNDS:
                gc.collect()
                began = time.perf_counter(), time.process_time()
                with Pressure(None if way == "plain" else limit_bytes, device) as pressure:
                    try:
                        weights[way] = _flat(
                            loop(Workload(build, rows, BATCH, device, pressure.after_step), way)
                        )
                    except RuntimeError as error:
                        if not is_out_of_memory(error, refused=False):
                            raise
                seconds[way].append(
                    (time.perf_counter() - began[0], time.process_time() - began[1])
                )
                steps[way] = f"{len(pressure.sizes)} | {pressure.sizes[-1]}"
            expected = weights["plain"]
            for way, name in ways.items():
                end = f"no: out of memory | | {steps[way]} |"
                if way in weights:
                    error = (weights[way] - expected).norm() / (expected - first).norm()
                    wall, processor = map(min, zip(*seconds[way], strict=True))
                    end = f"yes | {wall:.1f} s ({processor:.1f}) | {steps[way]} | {error:.1g}"
                print(f"| {framework} | {name} | {end} |", flush=True)
    print("\nThe error is the distance from the weights without pressure, over their own change.")
