"""Training loops whose memory others have measured on real GPUs, rebuilt from their descriptions.

published.py estimates each as an unmodified script: `python published_loops.py LOOP ARGS`.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def images(batch: int, side: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    pictures = torch.zeros(batch, 3, side, side, dtype=dtype, device="cuda")
    return pictures, torch.zeros(batch, dtype=torch.long, device="cuda")


def preflight(name: str, batch: int, size: int) -> None:
    """bf16 autocast, with the outputs alive until each step ends."""
    if name == "resnet50":
        from torchvision.models import resnet50

        model = resnet50().cuda()
    else:
        import transformers

        loader = transformers.AutoModelForCausalLM if name == "gpt2" else transformers.AutoModel
        model = loader.from_config(transformers.AutoConfig.for_model(name)).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters())
    is_text = name != "resnet50"
    x, y = (
        (torch.ones(batch, size, dtype=torch.long).cuda(), None) if is_text else images(batch, size)
    )

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            if name == "gpt2":
                loss = (outputs := model(input_ids=x, labels=x)).loss
            elif is_text:
                outputs = model(input_ids=x)
                loss = outputs.last_hidden_state.float().pow(2).mean()
            else:
                loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    step()
    step()


def mosaic(checkpointing: int) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda().train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        tokens, labels = (torch.ones(4, 512, dtype=torch.long).cuda() for _ in range(2))
        optimizer.zero_grad()
        outputs = model(input_ids=tokens, labels=labels)
        outputs.loss.backward()
        optimizer.step()


def vit(precision: str, batch: int) -> None:
    """The old gradients live through each forward pass, and an evaluation follows."""
    from torchvision.models import vit_l_16

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = vit_l_16(num_classes=10).to("cuda", dtype)
    optimizer = torch.optim.Adam(model.parameters())
    is_mixed = precision == "fp16-mixed"
    scaler = torch.amp.GradScaler(enabled=is_mixed)
    for step in range(5):
        x, y = images(batch, 224, dtype)
        with torch.autocast("cuda", enabled=is_mixed), torch.set_grad_enabled(step < 4):
            logits = model.train(step < 4)(x)
        if step < 4:
            loss = F.cross_entropy(logits.to(dtype), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()


def gpumemnet(name: str, batch: int) -> None:
    """A summary on two images, then ImageNet's training and validation with their last batches."""
    import timm
    import torchvision

    is_inception = name == "inception_v3"
    options: dict[str, Any] = {"aux_logits": False, "init_weights": False} if is_inception else {}
    make = timm.create_model if "xception" in name else torchvision.models.get_model
    model = make(name, **options).cuda()
    side = 299 if is_inception else 224
    model(images(2, side)[0])
    optimizer = torch.optim.Adam(model.parameters())
    for size in batch, batch, batch, 1_281_167 % batch:
        x, y = images(size, side)
        optimizer.zero_grad()
        outputs = model(x)
        F.cross_entropy(outputs, y).backward()
        optimizer.step()
    for size in batch, batch, 50_000 % batch:
        x, y = images(size, side)
        with torch.no_grad():
            outputs = model.eval()(x)


if __name__ == "__main__":
    globals()[sys.argv[1]](*(int(word) if word.isdigit() else word for word in sys.argv[2:]))
