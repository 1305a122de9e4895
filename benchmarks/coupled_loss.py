"""In-batch negatives at batch 4,096: plain, wrapped, and sentence-transformers' cached loss."""

import gc
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from tokenizers import Tokenizer, models

import vramgov
from vramgov import _memory
from vramgov._core import format_size

SAMPLES, TOKENS, STEPS = 4096, 16, 3
SIZES = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}


def encoder(device: str) -> SentenceTransformer:
    """A BERT of six layers with random weights, dropout on, and mean pooling."""
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=8192, num_hidden_layers=6, **SIZES)
    words = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(config).save_pretrained(folder)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
        tokenizer.save_pretrained(folder)
        return SentenceTransformer(folder, device=device).train()


def texts(device: str) -> dict[str, torch.Tensor]:
    mask = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS + 1, (SAMPLES, 1))
    tokens = torch.randint(1, 8192, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def measure(device: str, loss_class: Any, budget_bytes: int = 0, **options: Any) -> list[float]:
    """The peak of all steps, the host memory, and the median time of those after the first."""
    model, pairs = encoder(device), [texts(device), texts(device)]
    loss_of, optimizer = loss_class(model, **options), torch.optim.AdamW(model.parameters())
    memory = _memory.attach(model.device)
    if budget_bytes:
        vramgov.wrap(model, optimizer, budget_bytes + memory.supply().overhead_bytes)
    gc.collect()
    seconds, peak_bytes = [], 0
    for step in range(1 + STEPS):
        memory.restart_peak()
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of([dict(side) for side in pairs], None)
        loss.backward()
        optimizer.step()
        loss.item()
        seconds.append(time.perf_counter() - began)
        peak_bytes = max(peak_bytes, memory.usage().peak_bytes) if step else 0
    host_bytes = vramgov.plan_of(model).lower_bytes if budget_bytes else 0  # type: ignore[union-attr]
    if budget_bytes:
        vramgov.unwrap(model)
    return [peak_bytes, host_bytes, statistics.median(seconds[1:]), seconds[0]]


def main(device: str) -> None:
    whole, cached = losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss
    plain = measure(device, whole)
    rows = {
        "plain": plain,
        "`wrap`, in a tenth": measure(device, whole, int(plain[0] / 10)),
        "`wrap`, in a twentieth": measure(device, whole, int(plain[0] / 20)),
        "cached loss, 32 rows (its default)": measure(device, cached),
        "cached loss, 256 rows": measure(device, cached, mini_batch_size=256),
    }
    print("| | Peak | Offloaded | Step | Against plain | First step |\n|---|---|---|---|---|---|")
    for name, (peak_bytes, host_bytes, seconds, first_seconds) in rows.items():
        sizes = " | ".join(format_size(int(size)) for size in (peak_bytes, host_bytes))
        times = f"{seconds:.1f} s | {seconds / plain[2]:.2f}x | {first_seconds:.1f} s"
        print(f"| {name} | {sizes} | {times} |")
