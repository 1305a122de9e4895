"""Long sequences at batch size 1 under `wrap`, on the dry-run GPU. Each run has its own process."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
import transformers
from host_memory import qlora_llama
from torch import Tensor, nn

import vramgov
from vramgov import _core, _memory, dryrun
from vramgov._core import format_size

Job = tuple[nn.Module, Callable[[], Tensor]]  # a model, and what computes its loss
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


class Case(NamedTuple):
    build: Callable[[], Job]
    card: str
    host_budget: str


def llama(tokens: int, checkpoints: bool = False, **sizes: int) -> Job:
    model = qlora_llama("cpu", max_position_embeddings=tokens, **sizes)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def loss() -> Tensor:
        ids = torch.ones(1, tokens, dtype=torch.long, device="cuda")
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    return model, loss


def with_lora(build: Callable[[], Any], layers: list[str]) -> Any:
    """In bf16, on the host, where weights of this size take no RAM."""
    with torch.device("meta"):
        model = build().bfloat16()
    model.to_empty(device="cpu").requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=32, target_modules=layers))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return model


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def wan(**sizes: int) -> Job:
    """832 x 480 x 81 is 104 x 60 x 21 latents."""
    from diffusers import WanTransformer3DModel

    model = with_lora(lambda: WanTransformer3DModel(**sizes), [*ATTENTION, "net.0.proj", "net.2"])

    def loss() -> Tensor:
        latents, time = noise(1, 16, 21, 60, 104), torch.tensor([500], device="cuda")
        result = model(latents, time, noise(1, 512, 4096)).sample
        return nn.functional.mse_loss(result.float(), torch.randn_like(latents).float())

    return model, loss


def qwen_image(**sizes: int) -> Job:
    from diffusers import QwenImageTransformer2DModel
    from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope

    layers = [*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "net.0.proj", "net.2"]
    model = with_lora(lambda: QwenImageTransformer2DModel(**sizes), layers)
    model.pos_embed = QwenEmbedRope(10000, [16, 56, 56], scale_rope=True)  # it has no buffers

    def loss() -> Tensor:
        latents, time = noise(1, 4096, 64), torch.tensor([0.5], device="cuda")
        result = model(latents, noise(1, 512, 3584), timestep=time, img_shapes=[[(1, 64, 64)]])
        return nn.functional.mse_loss(result.sample.float(), torch.randn_like(latents).float())

    return model, loss


def case(build: Callable[..., Job], card: str, host_budget: str, *args: Any, **kwargs: Any) -> Case:
    return Case(functools.partial(build, *args, **kwargs), card, host_budget)


CASES = {
    "Llama 3.1 8B, 16,384 tokens": case(llama, "8GiB", "12GiB", 16384),
    "Llama 3.1 8B, 43,700 tokens": case(llama, "12GiB", "32GiB", 43700),
    "Llama 3.1 8B, 81,500 tokens": case(llama, "16GiB", "32GiB", 81500),
    "Llama 3.1 8B, 157,000 tokens": case(llama, "24GiB", "64GiB", 157000),
    "Llama 3.1 8B, 81,500 tokens, its own checkpointing": case(
        llama, "16GiB", "32GiB", 81500, True
    ),
    "Llama 3.1 8B, 81,500 tokens, a small host": case(llama, "16GiB", "12GiB", 81500),
    "Llama 3.3 70B, 12,106 tokens": case(llama, "12GiB", "64GiB", 12106, **LLAMA_70B),
    "Wan 2.1 14B, 832 x 480 x 81": case(wan, "12GiB", "48GiB"),
    "Wan 2.1 14B, 832 x 480 x 81, a smaller card": case(wan, "8GiB", "48GiB"),
    "Qwen-Image, 1024 x 1024": case(qwen_image, "6GiB", "48GiB"),
}


def measure(job: Case, is_plain: bool) -> dict[str, Any]:
    """The peaks are of all steps, the profiled one included. The times are the last one's."""
    model, loss_of = job.build()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    model.train()
    if is_plain:
        if getattr(model, "is_gradient_checkpointing", False):
            model.gradient_checkpointing_disable()  # type: ignore[operator]
        model.cuda()
    else:
        vramgov.wrap(model, optimizer, job.card, host_budget=job.host_budget, device="cuda")
    memory = _memory.attach(torch.device("cuda", 0))
    held_bytes = spilled_bytes = 0

    def note_memory(*_: object) -> None:
        nonlocal held_bytes, spilled_bytes
        held_bytes = max(held_bytes, torch.cuda.max_memory_reserved())
        spilled_bytes = max(spilled_bytes, memory.usage().peak_spilled_bytes)

    for _ in range(1 if is_plain else 3):
        optimizer.zero_grad()
        before = dryrun.counters()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        loss.register_hook(note_memory)
        loss.backward()
        optimizer.step()
        note_memory()
    return {
        "held": held_bytes + memory.supply().overhead_bytes,
        "spilled": spilled_bytes,
        "host": _core.lower_tier_usage().peak_host_bytes,
        "kernels": dryrun.counters().kernel_seconds - before.kernel_seconds,
        "seconds": dryrun.counters().simulated_seconds - before.simulated_seconds,
        "plan": str(None if is_plain else vramgov.plan_of(model)),
    }


def on_card(name: str, memory: str, *flags: str) -> Any:
    with dryrun.Card(memory) as card:
        command = [sys.executable, __file__, name, *flags]
        return json.loads(card.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(device: str) -> None:
    print("| Job | Card | Host budget | Plain peak | Peak | Spilled | Host | Kernels | Step |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    for name, job in CASES.items():
        plain, ours = on_card(name, "4TiB", "plain"), on_card(name, job.card)
        sizes = map(format_size, (plain["held"], ours["held"], ours["spilled"], ours["host"]))
        work = (f"{ours[key] / plain[key]:.2f}x" for key in ("kernels", "seconds"))
        print(f"| {' | '.join((name, job.card, job.host_budget, *sizes, *work))} |", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(json.dumps(measure(CASES[sys.argv[1]], is_plain="plain" in sys.argv[2:])))
