"""The time that an estimate takes, and its error and time beside other tools'.

The peers are installed apart: pip install vram-check torch-preflight accelerate
"""

import importlib.util
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from published import GIB, MEMSCALE, estimate_config

from vramgov._estimate.standard import gpt2


def llama(width: int, inner: int, layers: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }


LLAMA_8B, LLAMA_70B = llama(4096, 14336, 32), llama(8192, 28672, 80)
MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
LORA = {"dtype": "bf16", "lora": 8}
TIMED: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("GPT-2 Medium, 4 x 512", gpt2(1024, 24), {"batch_size": 4, "gpu": "3090"}),
    ("GPT-2 XL, which does not fit", gpt2(1600, 48), {"gpu": "3090"}),
    ("Llama 8B, bf16 LoRA", LLAMA_8B, {**LORA, "gpu": "4090"}),
    ("Mixtral 8x7B, bf16", MIXTRAL, {"dtype": "bf16", "gpu": "h200"}),
    ("Llama 70B", LLAMA_70B, {"gpu": "h100"}),
    ("Llama 70B, bf16 inference", LLAMA_70B, {"dtype": "bf16", "inference": True, "gpu": "b200"}),
    (
        "Llama 70B, bf16, 1,000 new tokens",
        LLAMA_70B,
        {"dtype": "bf16", "new_tokens": 1000, "gpu": "b200"},
    ),
    ("Llama 70B, bf16 LoRA", LLAMA_70B, {**LORA, "gpu": "b200"}),
    ("the same with checkpointing", LLAMA_70B, {**LORA, "checkpointing": True, "gpu": "b200"}),
]


def build(config: dict[str, Any]) -> Any:
    model_class = getattr(transformers, config["architectures"][0])
    return model_class(transformers.AutoConfig.for_model(**config)).train()


def vram_check(config: dict[str, Any], batch: int, length: int) -> float:
    from vram_check import analyze

    with torch.device("meta"):
        model = build(config)
    found = analyze(model, batch_size=batch, seq_len=length, dtype="fp32", optimizer="adamw")
    return found["estimate"].total_gb * GIB


def torch_preflight(config: dict[str, Any], batch: int, length: int) -> float:
    """Told that attention is fused, which is its best setting here; less its context and cache."""
    from torch_preflight import vram
    from torch_preflight.vram.providers import hub, static

    shape = hub.shape_from_config(transformers.AutoConfig.for_model(**config).to_dict())
    run = vram.RunConfig(
        batch_size=batch,
        seq_len=length,
        precision=vram.PrecisionMode("fp32"),
        optimizer=vram.OptimizerKind("adamw"),
        flash_attention=True,
    )
    found = vram.estimate_config(
        static.from_shape(shape), run, gpu="rtx3090", with_remediations=False
    )
    return found.breakdown.total - found.breakdown.cuda_context - found.breakdown.fragmentation


def accelerate(config: dict[str, Any], batch: int, length: int) -> float:
    from accelerate.commands.estimate import estimate_training_usage
    from accelerate.utils import calculate_maximum_sizes

    with torch.device("meta"):
        model = build(config)
    return max(estimate_training_usage(calculate_maximum_sizes(model)[0], "float32").values())


def mem_tracker(config: dict[str, Any], batch: int, length: int) -> float:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    with FakeTensorMode():
        model = build(config)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tokens = torch.zeros(batch, length, dtype=torch.long)
        tracker = MemTracker()
        tracker.track_external(model, optimizer, tokens)
        with tracker:
            for _ in range(2):
                model(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    return sum(snapshot["Total"] for snapshot in tracker.get_tracker_snapshot("peak").values())


PEERS = {
    "vram-check": (vram_check, "vram_check"),
    "torch-preflight": (torch_preflight, "torch_preflight"),
    "accelerate": (accelerate, "accelerate"),
    "MemTracker": (mem_tracker, "torch"),
}


def timed(action: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return action(*args, **kwargs), time.perf_counter() - began


def beside_peers() -> None:
    peers = {
        name: peer for name, (peer, module) in PEERS.items() if importlib.util.find_spec(module)
    }
    for peer in peers.values():  # their imports are not timed, and neither are ours
        peer(gpt2(64, 1), 1, 8)
        peer(MEMSCALE[0][1] | {"num_hidden_layers": 1}, 1, 8)
    print(f"| Case | RTX 3090 | vramgov | {' | '.join(peers)} |\n|{'---|' * (3 + len(peers))}")
    for name, config, batch, length, real_gib in MEMSCALE[:-1]:
        ours = estimate_config(config, batch_size=batch, seq_len=length, gpu="3090", search=False)
        results = [(ours.peak_allocated_bytes, ours.seconds["run"])]
        results += [timed(peer, config, batch, length) for peer in peers.values()]
        cells = (f"{size / GIB / real_gib - 1:+.1%}, {seconds:.2f} s" for size, seconds in results)
        print(
            f"| {name}, {batch} x {length} | {real_gib:.2f} GiB | {' | '.join(cells)} |", flush=True
        )


def times() -> None:
    print("| Job | One run | Searches | With imports | Longest sequence | Under wrap |")
    print("|---" * 6 + "|")
    for name, config, options in TIMED:
        found, seconds = timed(estimate_config, config, **options)
        later = [found.seconds.get(key, 0) for key in ("longest_sequence", "governed")]
        times = found.seconds["run"], found.seconds["searches"], seconds - sum(later), *later
        print(f"| {name} | {' | '.join(f'{part:.2f} s' for part in times)} |", flush=True)
    for words in ("estimate --params 7e9", "gpus"):
        command = [sys.executable, "-m", "vramgov", *words.split()]
        tries = [
            timed(subprocess.run, command, check=True, capture_output=True)[1] for _ in range(9)
        ]
        print(f"| `vramgov {words}` | | | {statistics.median(tries):.3f} s |")
    most_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"\nThe largest of these processes took {most_gib:.2f} GiB of RAM.\n")


def main(device: str) -> None:
    times()
    beside_peers()
