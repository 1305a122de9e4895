"""What the jobs under Hugging Face's Trainer share."""

import random
from typing import Any

import tokenizers
import torch
import transformers

from vramgov import hf

from .run import Run


def arguments(run: Run, **more: Any) -> dict[str, Any]:
    return {
        "output_dir": run.folder,
        "max_steps": run.steps,
        "gradient_checkpointing": run.uses_own_options,
        "bf16": not run.is_small,
        "use_cpu": run.device == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        **more,
    }


def train(trainer: transformers.Trainer, run: Run) -> list[torch.nn.Module]:
    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            run.after_step()

    trainer.add_callback(AfterStep())
    if run.budget:
        hf.govern(trainer, budget=run.budget)
    trainer.train()
    return [trainer.model]


def tokenizer() -> transformers.PreTrainedTokenizerFast:
    """It knows the words of `text`."""
    vocabulary = {f"w{number}": number for number in range(256)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w1", eos_token="w2"
    )


def text(fewest_words: int, most_words: int) -> str:
    count = random.randint(fewest_words, most_words)
    return "".join(f" w{random.randrange(3, 256)}" for _ in range(count))
