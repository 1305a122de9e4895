"""vramgov with plenty of memory beside plain PyTorch, from tiny work to the largest."""

import os
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace

import torch
import turns
from common import Batch, dense_tokens, gpt2, own_loss, plain_step, resnet50
from torch import Tensor, nn

import vramgov
from vramgov import dryrun


class _Layers(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x: Tensor, labels: Tensor) -> SimpleNamespace:
        for layer in self.layers:
            x = layer(x).tanh()
        return SimpleNamespace(loss=nn.functional.cross_entropy(x, labels))


def _layers(width: int, count: int, samples: int, device: str) -> tuple[nn.Module, Batch]:
    batch = {"x": torch.randn(samples, width), "labels": torch.randint(width, (samples,))}
    return _Layers(width, count).to(device), batch


def _long(device: str) -> tuple[nn.Module, Batch]:
    sizes = {"n_layer": 2, "n_embd": 128, "n_head": 2, "n_positions": 4096, "vocab_size": 512}
    return gpt2(device, attn_pdrop=0, **sizes), dense_tokens(4, 4096, 512)


def _images(device: str) -> tuple[nn.Module, Batch]:
    batch = {"pixel_values": torch.randn(8, 3, 112, 112), "labels": torch.randint(1000, (8,))}
    return resnet50(device), batch


def _largest(device: str) -> tuple[nn.Module, Batch]:
    layers, width, heads = (36, 1280, 20) if device == "cuda" else (24, 1024, 16)
    with torch.device(device):
        model = gpt2(device, n_layer=layers, n_embd=width, n_head=heads)
    return model, dense_tokens(4, 16)


# With the number of turns.
WORK = {
    "MLP of 10,000 parameters, batch 2": (partial(_layers, 57, 3, 2), 1000),
    "the same, batch 4,096": (partial(_layers, 57, 3, 4096), 300),
    "the same, batch 40,960": (partial(_layers, 57, 3, 40960), 60),
    "500 tensors, batch 8": (partial(_layers, 8, 250, 8), 60),
    "5,000 tensors, batch 8": (partial(_layers, 8, 2500, 8), 80),
    "two layers on 4 x 4,096 tokens": (_long, 10),
    "ResNet-50, 8 x 112 x 112": (_images, 10),
    "GPT-2 Medium (Large on a card), 4 x 16": (_largest, 5),
}
CALLS = ("step", "step in two pieces", "map")
# In processes of their own, since a budget changes how a card's allocator is set up.
WRAPS = ("wrap",)


def _make(device: str, is_governed: bool, case: str) -> Callable[[], object]:
    name, call = case.split("|")
    model, batch = WORK[name][0](device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    size = len(batch["labels"]) // 2 if call == CALLS[1] else 0
    model.train(call != "map")
    if is_governed and call in WRAPS:
        vramgov.wrap(model, optimizer, "64GiB")
    elif is_governed:
        policy = vramgov.Policy(max_micro_batch=size or None)
        # Plain pieces change what BatchNorm learns, so ours may too.
        split = "always" if size and "ResNet" in name else "auto"
        governor = vramgov.Governor(model, optimizer, policy=policy, split=split)
        return partial(getattr(governor, call.split()[0]), batch, partial(own_loss, model))
    if call == "map":
        return torch.no_grad()(lambda: own_loss(model, {k: v.to(device) for k, v in batch.items()}))
    return partial(plain_step, model, optimizer, batch, size)


def _table(
    device: str, calls: Sequence[str], environment: Mapping[str, str], more_turns: int
) -> None:
    print("\n| Work |", *(f"`{call}` |" for call in calls), "\n|---|" + "---|" * len(calls))
    commands = ([([sys.executable, __file__, device, side], environment)] for side in ("", "ours"))
    with turns.sides(*commands) as take_turns:
        for name, (_, count) in WORK.items():
            cells = []
            for call in calls:
                plain, ours = take_turns(f"{name}|{call}", max(count, more_turns))
                added = statistics.median(b - a for a, b in zip(plain, ours, strict=True))
                base = statistics.median(plain)
                cells.append(f"{1e3 * base:,.2f} {1e3 * added:+,.2f} ({added / base:+.1%})")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(device: str) -> None:
    print("Plain milliseconds, and what vramgov adds.")
    for calls in CALLS, WRAPS:
        _table(device, calls, {**os.environ, "OMP_NUM_THREADS": "1"}, 0)
    if device == "cpu":
        print("\nHost time on the dry-run GPU:")
        with dryrun.Card("80GiB", values=False) as card:
            for calls in CALLS, WRAPS:
                _table("cuda", calls, card.environ(), 40)


if __name__ == "__main__":
    turns.serve(partial(_make, sys.argv[1], bool(sys.argv[2])), sys.argv[1])
