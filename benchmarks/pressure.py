"""Speed under 100 changes of a hard limit, beside an oracle and two common rules.

All four run in one process, on the same allocator and the same limits, and take turns phase by
phase. One limit serves all of them, so they share one model and one optimizer.
"""

import gc
import random
from collections import defaultdict
from functools import partial

import torch
from common import dense_tokens, gpt2, own_loss, plain_step, seconds

import vramgov
from vramgov import _core, _memory
from vramgov._memory.oom import is_out_of_memory

PHASES = 100
STEPS_IN_A_PHASE = (4, 12)
SAMPLES = 16
ROOMS = (1, 2, 3, 5, 8, 16, 16, 16)  # in samples
MODELS = {
    "cpu": ({"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 4096}, 64),
    "cuda": ({}, 256),
}


class HalveOnFailure:
    """Composer's rule: halve the micro-batch when memory runs out, and never raise it again."""

    def __init__(self, step: partial[None]) -> None:
        self._step, self._size = step, SAMPLES

    def __call__(self) -> None:
        while True:
            try:
                return self._step(self._size)
            except RuntimeError as error:
                if self._size == 1 or not is_out_of_memory(error, refused=True):
                    raise
            self._size //= 2
            gc.collect()
            torch.cuda.empty_cache()


def main(device: str) -> None:
    sizes, width = MODELS[device]
    model = gpt2(device, **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = dense_tokens(SAMPLES, width, model.config.vocab_size)
    by_hand = partial(plain_step, model, optimizer, batch)
    governor = vramgov.Governor(model, optimizer)
    memory = _memory.attach(torch.device(device))
    by_hand()

    def needs(size: int) -> int:
        optimizer.zero_grad()
        memory.release_cache()
        memory.restart_peak()
        by_hand(size)
        usage = memory.usage()
        return usage.reserved_bytes if device == "cuda" else usage.peak_bytes

    needed = {size: needs(size) for size in range(1, SAMPLES + 1)}
    halving, generator = HalveOnFailure(by_hand), random.Random(0)
    elapsed: dict[str, float] = defaultdict(float)
    results: list[vramgov.StepResult] = []
    steps, slowest_recovery = 0, 0
    for _ in range(PHASES):
        limit = int(1.02 * needed[generator.choice(ROOMS)])
        best = max(size for size in needed if needed[size] <= limit)
        count = generator.randint(*STEPS_IN_A_PHASE)
        steps += count
        contenders = {
            "vramgov": lambda: results.append(governor.step(batch, partial(own_loss, model))),
            "oracle: the largest micro-batch that fits": partial(by_hand, best),
            "fixed worst case: 1": partial(by_hand, 1),
            "halve when out of memory": halving,
        }
        governor.budget = limit + memory.supply().overhead_bytes
        for name, step in contenders.items():
            optimizer.zero_grad()
            memory.set_limit(limit)
            elapsed[name] += sum(seconds(step, device) for _ in range(count))
        if best == SAMPLES:
            late = sum(len(result.pieces) > 1 for result in results[-count:])
            slowest_recovery = max(slowest_recovery, late)
    governor.close()
    memory.set_limit(_core.UNLIMITED)

    print("| Rule | Samples a second | vramgov's speed over it |")
    print("|---|---|---|")
    for name, total in elapsed.items():
        print(f"| {name} | {steps * SAMPLES / total:.1f} | {total / elapsed['vramgov']:.2f}x |")
    lost = steps * SAMPLES - sum(sum(result.pieces) for result in results)
    print(
        f"\n{steps} steps, {lost} samples lost, "
        f"{sum(result.retries for result in results)} retries; "
        f"full size at most {slowest_recovery} steps after relief."
    )
