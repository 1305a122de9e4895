"""A vision-language model and a mixture of experts under the Trainer, with all weights trained."""

from typing import Any

import torch
import transformers
from transformers import Trainer, TrainingArguments

from .run import Run
from .trainers import arguments, train

START, IMAGE, END = 1, 2, 3


def vision_language(run: Run) -> list[torch.nn.Module]:
    """Qwen2-VL-2B. The patches of all the images are the rows of one tensor."""
    width = run.size(32, 1536)
    language = {
        "vocab_size": run.size(2048, 151936),
        "hidden_size": width,
        "intermediate_size": run.size(192, 8960),
        "num_hidden_layers": run.size(4, 28),
        "num_attention_heads": run.size(2, 12),
        "num_key_value_heads": 2,
        "rope_parameters": {
            "rope_type": "default",
            "mrope_section": run.size([2, 3, 3], [16, 24, 24]),
        },
        "use_cache": False,
    }
    vision = {"hidden_size": width, "patch_size": run.size(2, 14)}
    vision |= run.size({"depth": 3, "embed_dim": 32, "num_heads": 2}, {})
    config = transformers.Qwen2VLConfig(
        text_config=language,
        vision_config=vision,
        image_token_id=IMAGE,
        vision_start_token_id=START,
        vision_end_token_id=END,
        tie_word_embeddings=True,
    )
    with torch.device(run.device):
        model = transformers.Qwen2VLForConditionalGeneration(config)
    side, tokens = run.size((12, 128), (48, 1024))  # patches along an image, and a row's length

    def collate(rows: list[int]) -> dict[str, Any]:
        grids = torch.tensor([[1, side, side - 2 * (row % 3)] for row in rows])
        ids = torch.randint(4, language["vocab_size"], (len(rows), tokens))
        for row, count in zip(ids, grids.prod(1) // 4, strict=True):
            row[0], row[1 : count + 1], row[count + 1] = START, IMAGE, END
        return {
            "input_ids": ids,
            "mm_token_type_ids": (ids == IMAGE).int(),
            "labels": ids.masked_fill(ids < 4, -100),
            "pixel_values": torch.randn(int(grids.prod(1).sum()), 6 * vision["patch_size"] ** 2),
            "image_grid_thw": grids,
        }

    options = TrainingArguments(**arguments(run, remove_unused_columns=False))
    return train(Trainer(model, options, collate, range(64)), run)


def experts(run: Run) -> list[torch.nn.Module]:
    """Granite 3.0 1B-A400M's sizes in Qwen3's layers, with the loss that balances the experts."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=run.size(1024, 49152),
        hidden_size=run.size(32, 1024),
        moe_intermediate_size=run.size(32, 512),
        num_hidden_layers=run.size(12, 24),
        num_attention_heads=run.size(2, 16),
        num_key_value_heads=run.size(1, 8),
        num_experts=run.size(8, 32),
        num_experts_per_tok=run.size(4, 8),
        output_router_logits=True,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(run.device):
        model = transformers.Qwen3MoeForCausalLM(config)
    ids = torch.randint(config.vocab_size, (64, run.size(256, 1024)))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    return train(Trainer(model, TrainingArguments(**arguments(run)), train_dataset=rows), run)
