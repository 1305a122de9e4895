"""LoRA on Stable Diffusion 1.5, with its VAE and text encoder in the loop, and an EMA."""

from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import EMAModel, cast_training_params
from peft import LoraConfig
from transformers import CLIPTextConfig, CLIPTextModel

import vramgov

from .run import Run

_SMALL_UNET: dict[str, Any] = {
    "block_out_channels": (16, 32),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "attention_head_dim": 2,
    "norm_num_groups": 4,
}


def _models(run: Run) -> list[Any]:
    widths, text_width, layers = run.size(((8, 16), 32, 2), ((128, 256, 512, 512), 768, 12))
    unet = UNet2DConditionModel(cross_attention_dim=text_width, **run.size(_SMALL_UNET, {}))
    vae = AutoencoderKL(
        block_out_channels=widths,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        layers_per_block=run.size(1, 2),
        norm_num_groups=run.size(4, 32),
    )
    config = CLIPTextConfig(
        vocab_size=run.size(256, 49408),
        hidden_size=text_width,
        intermediate_size=4 * text_width,
        num_hidden_layers=layers,
        num_attention_heads=layers,
    )
    models = unet, vae.eval(), CLIPTextModel(config).eval()
    dtype = run.size(torch.get_default_dtype(), torch.bfloat16)
    return [torch.nn.Module.to(model, dtype).requires_grad_(False) for model in models]


def lora(run: Run) -> list[torch.nn.Module]:
    """On 16 images of 512 x 512."""
    with torch.device(run.device):
        unet, vae, text_encoder = _models(run)
    layers = ["to_k", "to_q", "to_v", "to_out.0"]
    unet.add_adapter(LoraConfig(r=4, init_lora_weights="gaussian", target_modules=layers))
    cast_training_params(unet, torch.get_default_dtype())
    trained = [weight for weight in unet.parameters() if weight.requires_grad]
    optimizer, ema, scheduler = torch.optim.AdamW(trained, 1e-4), EMAModel(trained), DDPMScheduler()
    if run.uses_own_options:
        unet.enable_gradient_checkpointing()
        vae.enable_slicing()
    if run.budget:
        vramgov.wrap(unet, optimizer, run.budget)
        vramgov.wrap(vae, budget=run.budget)
        vramgov.wrap(text_encoder, budget=run.budget)

    side, tokens = run.size((32, 8), (512, 77))
    for _ in run.each_step():
        images = torch.randn(16, 3, side, side, device=run.device, dtype=vae.dtype)
        ids = torch.randint(text_encoder.config.vocab_size, (16, tokens)).to(run.device)
        latents = vae.encode(images).latent_dist.sample() * vae.config.scaling_factor
        noise = torch.randn_like(latents)
        times = torch.randint(scheduler.config.num_train_timesteps, (16,), device=run.device)
        with run.autocast():
            noisy = scheduler.add_noise(latents, noise, times)
            guess = unet(noisy, times, text_encoder(ids)[0]).sample
        torch.nn.functional.mse_loss(guess.float(), noise.float()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(trained)
    ema.copy_to(trained)
    return [unet]
