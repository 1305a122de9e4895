"""The Trainer with one long sample, metrics over all logits, and a long generation at the end."""

import sys

import torch
import transformers


def rows(count, longest):
    lengths = [longest if at == count - 9 else 32 + at % 32 for at in range(count)]
    return [{"input_ids": [5] * length, "labels": [5] * length} for length in lengths]


def collate(rows):
    most = max(len(row["labels"]) for row in rows)
    return {key: torch.full((len(rows), most), 5) for key in rows[0]}


config = transformers.LlamaConfig(
    vocab_size=64_000, hidden_size=256, intermediate_size=256, num_hidden_layers=1, eos_token_id=0
)
with torch.device("cuda"):
    model = transformers.LlamaForCausalLM(config)
settings = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=64,
    num_train_epochs=100,
    eval_strategy="steps",
    eval_steps=500,
    load_best_model_at_end=True,
    report_to=[],
)
lengths = set()
model.lm_head.register_forward_pre_hook(lambda module, inputs: lengths.add(inputs[0].shape[1]))
transformers.Trainer(
    model,
    settings,
    collate,
    rows(2000, 2000),
    rows(4000, 64),
    compute_metrics=lambda results: {},
).train()
torch.cuda.reset_peak_memory_stats()
tokens = model.generate(torch.full((64, 8), 5, device="cuda"), max_new_tokens=30_000)
cache_bytes = 2 * 64 * 30_000 * 256 * 4
if (
    2000 not in lengths
    or tokens.shape[1] < 30_008
    or torch.cuda.max_memory_allocated() < cache_bytes
):
    sys.exit("the longest batch or the last token did not run")
