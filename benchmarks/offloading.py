"""Simulated step times and bus traffic of offloading, on a dry-run RTX 4090.

`python benchmarks/offloading.py JOB WAY` prints one row. Each row has a process of its own.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from configs import QWEN

from vramgov import _core, dryrun
from vramgov._core import format_size
from vramgov._estimate.standard import JOBS as STANDARD_JOBS

GIB = 2**30
CARD = "RTX 4090"
CONTEXT_BYTES = _core.find_gpu(CARD).context_bytes
LINKS = ("25GB/s", "12GB/s")
WAYS = ("plain", "checkpointing", "wrap", "governor", "fsdp2", "torchao")
MEMSCALE_GIB = (0.84, 2.02, 2.61, 4.68, 9.25)  # its published peaks
HEADING = (
    "| Job | Way | Link | Peak allocated | Step | Against the reference | Kernels | Transfers "
    "| Host work | Step over the largest | Weights up, down | Over their size "
    "| Activations up, down |"
)


class Job(NamedTuple):
    config: dict[str, Any]
    dtype: str  # "nf4" is QLoRA of Llama 3.1 8B, under autocast
    shape: tuple[int, int]
    budget_bytes: int  # with the context
    reference: str  # the way that it is compared with, on a roomy card
    peers: dict[str, int]  # the rows of each one's micro-batches
    fused: bool | None = True


QLORA = {"max_position_embeddings": 4096}, "nf4"
QWEN_7B = QWEN["7B"], "bfloat16"
JOBS = {
    "qlora-8b": Job(*QLORA, (1, 4096), 6 * GIB, "checkpointing", {}),
    "qwen-7b": Job(*QWEN_7B, (32, 1024), 16 * GIB, "checkpointing", {"fsdp2": 8, "torchao": 2}),
    "qwen-7b-short": Job(
        *QWEN_7B, (2, 1024), 16 * GIB, "checkpointing", {"fsdp2": 2, "torchao": 2}
    ),
    **{
        name.lower().replace(" ", "-"): Job(
            config,
            "float32",
            (rows, length),
            int(gib / 2 * GIB) + CONTEXT_BYTES,
            "plain",
            {"fsdp2": rows, "torchao": rows} if name == "GPT-2 XL" else {},
            fused=None,
        )
        for (name, config, rows, length), gib in zip(STANDARD_JOBS, MEMSCALE_GIB, strict=True)
    },
}


def on_card(link: str, *arguments: str) -> dict[str, Any]:
    with dryrun.Card("1TiB", like=CARD, link=link) as card:
        command = [sys.executable, Path(__file__).with_name("offloading_step.py"), *arguments]
        output = card.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    found: dict[str, Any] = json.loads(output.splitlines()[-1])
    if found["races"]:
        raise RuntimeError(f"{arguments} had {found['races']} races")
    return found


def show(job: str, way: str, link: str, found: dict[str, Any], reference_seconds: float) -> None:
    """Transfers are those of the busier direction. Weights include gradients and state."""
    transfers = max(found["to_device_seconds"], found["to_host_seconds"])
    parts = found["kernel_seconds"], transfers, found["host_work_seconds"]
    activations = found["activations_up"], found["activations_down"]
    weights = found["to_device_bytes"] - activations[0], found["to_host_bytes"] - activations[1]
    cells = [
        *(job, way, link, format_size(found["peak_bytes"]), f"{found['seconds']:.3f} s"),
        f"{found['seconds'] / reference_seconds:.2f}x" if reference_seconds else "",
        *(f"{seconds:.3f} s" for seconds in parts),
        f"{found['seconds'] / max(parts):.2f}x",
        ", ".join(map(format_size, weights)),
        f"{sum(weights) / found['weights_bytes']:.2f}x",
        ", ".join(map(format_size, activations)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(device: str) -> None:
    print(HEADING, "|---" * (HEADING.count("|") - 1) + "|", sep="\n", flush=True)
    for name, job in JOBS.items():
        reference = on_card(LINKS[0], name, job.reference)
        show(name, job.reference, "", reference, seconds := reference["seconds"])
        for link in LINKS:
            show(name, "wrap", link, on_card(link, name, "wrap"), seconds)
            for peer in job.peers:
                show(name, peer, link, theirs := on_card(link, name, peer), seconds)
                budget = f"{theirs['peak_bytes'] + CONTEXT_BYTES}B"
                ours = on_card(link, name, "wrap", "--budget", budget)
                show(name, f"wrap at {peer}'s peak", link, ours, seconds)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--link", default=LINKS[0])
    parser.add_argument("--budget", help="with the context; by default the job's own")
    parser.add_argument("--micro-batch", type=int, help="rows for each backward pass")
    parser.add_argument("--layers", type=int, help="fewer blocks, for a quick look")
    parser.add_argument("--warm-up", type=int, help="steps before the one that is timed")
    return parser.parse_args()


if __name__ == "__main__":
    options = read_options()
    found = on_card(options.link, *sys.argv[1:])
    print(found["plan"], f"Timed after {found['steps'] - 2} steps.", HEADING, sep="\n")
    show(options.job, options.way, options.link, found, 0)
