"""What `vramgov.fit` adds to a step with plenty of memory, in processes that take turns."""

import contextlib
import os
import statistics
import sys
from collections.abc import Callable

import torch
import transformers
import turns
from savings_overhead import images, mlp, small_tensors
from torch import Tensor, nn

import vramgov
from vramgov import dryrun

WARM_UP = 3


def gpt2_large() -> tuple[nn.Module, Tensor]:
    config = transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20, use_cache=False)
    return transformers.GPT2Model(config), torch.zeros(1, 512, dtype=torch.long)


JOBS = {
    "an MLP of 10,000 parameters": (mlp, 300),
    "5,000 small tensors": (small_tensors, 41),
    "ResNet-18, 8 images": (images, 301),
    "GPT-2 Large, 512 tokens": (gpt2_large, 101),
}


def _step(name: str) -> Callable[[], object]:
    with torch.device("cuda"):
        model, inputs = JOBS[name][0]()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        outputs = model(inputs)
        getattr(outputs, "last_hidden_state", outputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(device: str) -> None:
    with contextlib.ExitStack() as stack:
        env = dict(os.environ)
        if device != "cuda":
            print("Host time, on the dry-run GPU.\n")
            env = stack.enter_context(dryrun.Card("80GiB", values=False)).environ()
        sides = ([([sys.executable, __file__, side], env)] for side in ("plain", "fit"))
        take_turns = stack.enter_context(turns.sides(*sides))
        print("| Model | Plain step | Added | First step: plain, with `fit` |\n|---|---|---|---|")
        for name, (_, count) in JOBS.items():
            plain, ours = take_turns(name, WARM_UP + count)
            pairs = zip(plain[WARM_UP:], ours[WARM_UP:], strict=True)
            added = statistics.median(second - first for first, second in pairs)
            usual = statistics.median(plain[WARM_UP:])
            print(
                f"| {name} | {usual * 1e3:,.1f} ms | {added * 1e3:+.2f} ms, {added / usual:+.1%} | "
                f"{plain[0]:.2f} s, {ours[0]:.2f} s |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1] == "fit":
        vramgov.fit()
    turns.serve(_step, "cuda")
