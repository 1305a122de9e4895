"""Wraps each model under 20 budgets from its floor to its plain peak, on a card."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from common import Batch, dense_tokens, own_loss, resnet50
from torch import Tensor, nn
from torch.nn import functional as F

import vramgov
from vramgov import _memory
from vramgov._estimate import standard

BUDGETS = 20
MIB = 2**20


def language(config: dict[str, Any], samples: int, length: int) -> tuple[nn.Module, Batch]:
    settings = transformers.AutoConfig.for_model(**config)
    model = getattr(transformers, config["architectures"][0])(settings)
    return model.train(), dense_tokens(samples, length, settings.vocab_size)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._double, (3, *widths), widths))
        self.widen = nn.ModuleList(
            nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1]
        )
        self.up = nn.ModuleList(self._double(2 * width, width) for width in widths[-2::-1])
        self.out = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _double(inputs: int, outputs: int) -> nn.Module:
        layers = []
        for width in inputs, outputs:
            layers += nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
        return nn.Sequential(*layers)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> Any:
        skips = [self.down[0](pixel_values)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        loss = F.cross_entropy(self.out(x), labels)
        return transformers.modeling_outputs.SemanticSegmenterOutput(loss=loss)


def images(model: nn.Module, samples: int, side: int, *label: int) -> tuple[nn.Module, Batch]:
    labels = torch.zeros(samples, *label, dtype=torch.long)
    return model, {"pixel_values": torch.rand(samples, 3, side, side), "labels": labels}


LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_key_value_heads": 4,
}
OPT = {"model_type": "opt", "architectures": ["OPTForCausalLM"], "num_hidden_layers": 3}
JOBS: dict[str, Callable[[], tuple[nn.Module, Batch]]] = {
    **{
        f"{name}, {samples} x {length}": partial(language, config, samples, length)
        for name, config, samples, length in standard.JOBS[:3]
    },
    "Llama 1.1B, 2 x 1024": partial(language, LLAMA, 2, 1024),
    "OPT of 3 layers, 8 x 512": partial(language, OPT, 8, 512),
    "ResNet-50, 64 images": lambda: images(resnet50("cuda"), 64, 224),
    "U-Net, 8 images": lambda: images(UNet(), 8, 256, 256, 256),
}


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    own_loss(model, batch).backward()
    optimizer.step()


def sweep(make: Callable[[], tuple[nn.Module, Batch]]) -> Iterator[tuple[int, int, int, Any]]:
    """What each budget leaves for tensors, the allocated and reserved peaks, and the plan."""
    gc.collect()
    with torch.device("cuda"):
        model, batch = make()
    optimizer = torch.optim.AdamW(model.parameters())

    def run() -> Any:
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            step(model, optimizer, batch)
        return vramgov.plan_of(model)

    vramgov.wrap(model, optimizer, "min")
    least = run()
    overhead_bytes = _memory.attach(torch.device("cuda")).supply().overhead_bytes
    low, high = least.peak_bytes, 1.2 * least.plain_peak_bytes
    for place in range(BUDGETS):
        room_bytes = int(low * (high / low) ** ((place + 1) / BUDGETS))
        optimizer.zero_grad()
        try:
            vramgov.wrap(model, optimizer, room_bytes + overhead_bytes)
        except vramgov.DoesNotFit:
            continue
        plan = run()
        yield room_bytes, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), plan
    optimizer.zero_grad()
    vramgov.unwrap(model)


def main() -> None:
    print("| Model | Budgets, MiB | Accepted | Held | Within 3% | Errors |\n" + "|---" * 6 + "|")
    for name, make in JOBS.items():
        rows = list(sweep(make))
        errors = [plan.peak_bytes / peak_bytes - 1 for _, peak_bytes, _, plan in rows]
        cells = (
            f"{rows[0][0] // MIB:,} to {rows[-1][0] // MIB:,}",
            len(rows),
            sum(reserved_bytes <= room_bytes for room_bytes, _, reserved_bytes, _ in rows),
            sum(abs(error) <= 0.03 for error in errors),
            f"{min(errors):+.1%} to {max(errors):+.1%}",
        )
        print("|", " | ".join(map(str, (name, *cells))), "|", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    main()
