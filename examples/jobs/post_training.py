"""TRL's trainers on Qwen2.5-0.5B, with all its weights trained."""

import copy
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import Qwen2Config, Qwen2ForCausalLM

from .run import Run
from .trainers import arguments, text, tokenizer, train


def qwen(run: Run) -> Qwen2ForCausalLM:
    config = Qwen2Config(
        vocab_size=run.size(256, 151936),
        hidden_size=run.size(32, 896),
        intermediate_size=run.size(192, 4864),
        num_hidden_layers=run.size(8, 24),
        num_attention_heads=run.size(2, 14),
        num_key_value_heads=run.size(1, 2),
        tie_word_embeddings=True,
    )
    with torch.device(run.device):
        return Qwen2ForCausalLM(config)


def _sft(run: Run, **options: Any) -> list[torch.nn.Module]:
    tokens = run.size(96, 1024)
    data = Dataset.from_dict({"text": [text(tokens // 4, tokens - 1) for _ in range(64)]})
    offloads = run.uses_own_options
    config = trl.SFTConfig(**arguments(run, activation_offloading=offloads, **options))
    trainer = trl.SFTTrainer(qwen(run), config, train_dataset=data, processing_class=tokenizer())
    return train(trainer, run)


def packing(run: Run) -> list[torch.nn.Module]:
    return _sft(run, packing=True, max_length=run.size(96, 1024))


def padding_free(run: Run) -> list[torch.nn.Module]:
    return _sft(run, padding_free=True, max_length=None, per_device_train_batch_size=12)


def dpo(run: Run) -> list[torch.nn.Module]:
    tokens = run.size(32, 256)
    columns = "prompt", "chosen", "rejected"
    data = Dataset.from_dict({it: [text(tokens // 2, tokens) for _ in range(32)] for it in columns})
    model = qwen(run)
    config = trl.DPOConfig(**arguments(run, activation_offloading=run.uses_own_options))
    trainer = trl.DPOTrainer(
        model, copy.deepcopy(model), config, train_dataset=data, processing_class=tokenizer()
    )
    return train(trainer, run)


def grpo(run: Run) -> list[torch.nn.Module]:
    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(sum(tokens) % 7) for tokens in completion_ids]

    tokens = run.size(64, 512)
    data = Dataset.from_dict({"prompt": [text(tokens // 2, tokens) for _ in range(16)]})
    sizes = {"per_device_train_batch_size": 16, "max_completion_length": run.size(4, 16)}
    config = trl.GRPOConfig(**arguments(run, **sizes))
    trainer = trl.GRPOTrainer(qwen(run), reward, config, data, processing_class=tokenizer())
    return train(trainer, run)
