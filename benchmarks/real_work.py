"""Fine-tunes pretrained models under a tight budget that moves, each beside its ungoverned run."""

import gc
import time
from collections.abc import Callable
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from common import Batch, own_loss, plain_step
from torch import nn

import vramgov
from vramgov import _memory

# Of the ungoverned peak, one for each step.
SHARES = (0.9, 0.7, 0.5, 0.35, 0.6, 1.2)
TEXTS = [
    paragraph
    for paragraph in "\n".join(topics.values()).split("\n\n")
    if len(paragraph.split()) > 8
]
_tokenizer = cache(transformers.AutoTokenizer.from_pretrained)


def _tokens(name: str, step: int, samples: int, width: int) -> Batch:
    tokenizer = _tokenizer(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = TEXTS[step * samples :][:samples]
    batch = dict(
        tokenizer(texts, padding=True, truncation=True, max_length=width, return_tensors="pt")
    )
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _masked(name: str, step: int) -> Batch:
    batch = _tokens(name, step, 8, 64)
    hidden = torch.rand(batch["labels"].shape) < 0.15 * batch["attention_mask"]
    mask_token = _tokenizer(name).mask_token_id
    batch["input_ids"] = batch["input_ids"].masked_fill(hidden, mask_token)
    return batch | {"labels": batch["labels"].masked_fill(~hidden, -100)}


def _speech(name: str, step: int) -> Batch:
    tones = [np.sin(np.arange(48000) * 0.02 * (1 + step + clip)) for clip in range(3)]
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(tones, sampling_rate=16000, return_tensors="pt")["input_features"]
    return {"input_features": features, "labels": _tokens(name, step, 3, 32)["labels"]}


def _images(name: str, step: int) -> Batch:
    pixels = nn.functional.interpolate(torch.randn(8, 3, 14, 14), 224, mode="bicubic")
    return {"pixel_values": pixels, "labels": torch.randint(1000, (8,))}


CASES: dict[str, tuple[str, Callable[[str, int], Batch]]] = {
    "openai-community/gpt2": ("CausalLM", partial(_tokens, samples=8, width=64)),
    "google-bert/bert-base-uncased": ("MaskedLM", _masked),
    "openai/whisper-tiny": ("SpeechSeq2Seq", _speech),
    "microsoft/resnet-50": ("ImageClassification", _images),
}


def _load(name: str, device: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    """With dropout off, so that runs can be compared."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in config.to_dict() if "drop" in key})
    model = getattr(transformers, f"AutoModelFor{CASES[name][0]}").from_pretrained(
        name, config=config
    )
    model.to(device).train()
    return model, torch.optim.AdamW(model.parameters(), lr=2e-5)


def _weights(model: nn.Module) -> Any:
    """Where no budget counts them."""
    return np.concatenate(
        [parameter.detach().cpu().numpy().ravel() for parameter in model.parameters()]
    )


def _row(name: str, device: str) -> str:
    torch.manual_seed(0)
    batches = [CASES[name][1](name, step) for step in range(len(SHARES))]
    memory = _memory.attach(torch.device(device))
    model, optimizer = _load(name, device)
    memory.adopt(model.parameters())
    start, began = _weights(model), time.perf_counter()
    memory.restart_peak()
    for batch in batches:
        plain_step(model, optimizer, batch)
    expected, plain_seconds = _weights(model), time.perf_counter() - began
    peak_bytes, overhead_bytes = memory.usage().peak_bytes, memory.supply().overhead_bytes
    del model, optimizer
    gc.collect()

    model, optimizer = _load(name, device)
    ways, fullest, began = [], 0.0, time.perf_counter()
    with vramgov.Governor(model, optimizer) as governor:
        for share, batch in zip(SHARES, batches, strict=True):
            governor.budget = int(share * peak_bytes) + overhead_bytes
            result = governor.step(batch, partial(own_loss, model))
            ways.append(f"{len(result.pieces)}{'s' * bool(governor.plan)}")
            fullest = max(fullest, result.peak_bytes / (share * peak_bytes))
    seconds = time.perf_counter() - began
    error, change = (np.linalg.norm(weights - expected) for weights in (_weights(model), start))
    return (
        f"| {name} | {peak_bytes / 2**30:.2f} GiB | {', '.join(ways)} | {fullest:.0%} | "
        f"{error / np.linalg.norm(expected):.0e} | {error / change:.0e} | "
        f"{plain_seconds:.0f} s, {seconds:.0f} s |"
    )


def main(device: str) -> None:
    print(
        "| Model | Ungoverned peak | Pieces | Fullest step | Error of weights | Of their change | "
        "Time: plain, governed |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in CASES:
        print(_row(name, device), flush=True)
        gc.collect()
