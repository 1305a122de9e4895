"""Scripts rebuilt from public reports, with random weights and made-up data of the reported sizes.

published_failures.py estimates each as it is: `python published_failures_jobs.py JOB ARGS`.
"""

import sys
from typing import Any

import torch
import transformers
from torch.nn import functional as F


def rows(count: int, length: int, label: Any = None) -> list[dict[str, Any]]:
    tokens = torch.ones(length, dtype=torch.long)
    return [{"input_ids": tokens, "labels": tokens if label is None else label}] * count


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def save_inputs_of_softmax() -> None:
    """As the torch of these reports did, beside the result. Today's saves only the input's type."""
    softmax, cross_entropy = F.softmax, F.cross_entropy
    F.softmax = lambda scores, *args, **kwargs: softmax(_Saving.apply(scores), *args, **kwargs)
    F.cross_entropy = lambda logits, *args, **kwargs: cross_entropy(
        _Saving.apply(logits), *args, **kwargs
    )


def run_clm(batch: int, accumulation: int) -> None:
    """GPT-2 on blocks of WikiText-2, with the attention that transformers had at the time."""
    save_inputs_of_softmax()
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_implementation="eager"))
    settings = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        optim="adamw_torch",
        use_cache=True,
    )
    transformers.Trainer(model, settings, None, rows(2318, 1024)).train()


def counted_steps() -> None:
    """GPT-2 in a loop like nanoGPT's, on 32 x 1024 tokens under autocast."""
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss_of_a_batch() -> torch.Tensor:
        tokens = torch.ones(32, 1024, dtype=torch.long, device="cuda")
        with torch.autocast("cuda"):
            return F.cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten())

    for step in range(600_000):
        if step % 2000 == 0:
            with torch.no_grad():
                for _ in range(400):
                    loss_of_a_batch()
        for _ in range(40):
            loss_of_a_batch().backward()
        optimizer.step()
        optimizer.zero_grad()


def flux_lora() -> None:
    """FLUX.1-dev at 512 x 512 in fp16, with its encoders on the card and no checkpointing."""
    import diffusers.training_utils
    import peft

    sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(guidance_embeds=True).half()
        encoder = transformers.T5EncoderModel(config).half()
        clip_sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip_sizes)).half()
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
        ).half()
    for part in model, encoder, clip, vae:
        part.to_empty(device="cuda").requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    diffusers.training_utils.cast_training_params(model)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])

    def halves(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.half, device="cuda")

    for _ in range(500):
        text = encoder(torch.ones(1, 512, dtype=torch.long, device="cuda"))[0]
        inputs = halves(1, 1024, 64), text, halves(1, 768), halves(1), halves(1024, 3)
        vae.encode(halves(1, 3, 512, 512))
        with torch.autocast("cuda"):
            prediction = model(*inputs, halves(512, 3), halves(1))[0]
        prediction.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def gathered_states() -> None:
    """A BERT that returns its last hidden states too, which the Trainer gathers for the metrics."""

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=4096))
            self.head = torch.nn.Linear(768, 2)

        def forward(self, input_ids: Any, labels: Any) -> Any:
            states, pooled = self.bert(input_ids).to_tuple()
            logits = self.head(pooled)
            return F.cross_entropy(logits, labels), logits, states

    with torch.device("cuda"):
        model = Classifier()
    settings = transformers.TrainingArguments("out", eval_strategy="steps", eval_steps=200)
    data = rows(80_000, 128, 0)
    transformers.Trainer(model, settings, None, data, data, compute_metrics=lambda _: {}).train()


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
