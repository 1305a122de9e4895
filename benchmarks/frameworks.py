"""Hugging Face's Trainer with and without a governor, with plenty of memory."""

import gc
import itertools
import tempfile
import time
from typing import Any

import transformers
from common import Batch, dense_tokens, gpt2, paragraphs

from vramgov import hf

STEPS = 7
SIZES = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 8192}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def step_seconds(batch: Batch, device: str, governed: bool) -> float:
    gc.collect()
    model, clock = gpt2(device, use_cache=False, **SIZES if device == "cpu" else {}), Clock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, save_strategy="no", disable_tqdm=True, use_cpu=device == "cpu"
        )
        data = [{"input_ids": 0}] * 8 * STEPS
        trainer = transformers.Trainer(model, arguments, lambda _: batch, data, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        (hf.govern(trainer) if governed else trainer).train()
    return min(later - earlier for earlier, later in itertools.pairwise(clock.times))


def main(device: str) -> None:
    padded = paragraphs(32, 1, 128)[0]
    cases = {
        "dense, 8 x 128": dense_tokens(8, 128, SIZES["vocab_size"]),
        "dense, 2 x 16": dense_tokens(2, 16, SIZES["vocab_size"]),
        f"32 paragraphs, {padded['attention_mask'].float().mean():.0%} full": padded,
    }
    print("| Batch | Trainer | Governed | Speed |\n|---|---|---|---|")
    for name, batch in cases.items():
        plain, ours = (step_seconds(batch, device, governed) for governed in (False, True))
        print(f"| {name} | {plain:.3f} s | {ours:.3f} s | {plain / ours:.2f}x |", flush=True)
