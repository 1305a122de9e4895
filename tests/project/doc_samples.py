"""The manual's samples, and the names that they may assume."""

import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    """Each as its page and its code, after blank lines that make line numbers the page's."""
    return [
        (page, "\n" * text.count("\n", 0, found.start(1)) + found[1])
        for page in PAGES
        for text in [page.read_text()]
        for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


def assumed_names(code):
    import accelerate
    import lightning
    import torch
    import transformers
    from torch.distributed.fsdp import fully_shard
    from torch.nn import functional as F
    from torch.nn.parallel import DistributedDataParallel

    import vramgov

    has_ranks = "DistributedDataParallel" in code or "fully_shard" in code
    if has_ranks:  # they exchange values, which the dry-run GPU does not have
        torch.distributed.init_process_group(
            "gloo", "file://" + os.path.abspath("ranks"), None, 1, 0
        )
    device = "cpu" if has_ranks else "cuda"
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(16)) for _ in range(8)]
    loader = [
        {key: value.to(device) for key, value in batch.items()}
        for batch in torch.utils.data.DataLoader(rows, 4)
    ]
    names = {
        "batch": loader[0],
        "DistributedDataParallel": DistributedDataParallel,
        "ema": torch.optim.swa_utils.AveragedModel(model),
        "env": dict(os.environ),
        "F": F,
        "fully_shard": fully_shard,
        "lightning": lightning,
        "loader": loader,
        "log": sys.stdout,
        "loss_function": lambda batch: model(**batch).loss,
        "model": model,
        "optimizer": optimizer,
        "results": Path.cwd(),
        "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer),
        "torch": torch,
        "vramgov": vramgov,
    }
    if "gov" in re.findall(r"\w+", code) and "Governor(" not in code:
        names["gov"] = vramgov.Governor(model, optimizer)
    if "from_pretrained" in code:
        model.save_pretrained("checkpoint")
    if "accelerator" in code:
        names["accelerator"] = accelerate.Accelerator()
    if "trainer" in code:
        arguments = transformers.TrainingArguments("out", max_steps=2, save_strategy="no")
        names["trainer"] = transformers.Trainer(model, arguments, train_dataset=rows)
    return names


def run(page, code):
    import torch

    import vramgov

    Path("train.py").write_text("print('trained')")
    names = assumed_names(code)
    exec(compile(code, page, "exec"), names)
    for value in names.values():
        if isinstance(value, vramgov.Governor):
            value.close()
        elif isinstance(value, vramgov.Reservation):
            value.release()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
