"""Simulated step times and bus traffic of offloading, on a dry-run RTX 4090.

`python benchmarks/offloading.py JOB WAY` prints one row. Each row has a process of its own.
"""

import argparse
import dataclasses
import functools
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from common import QWEN, hollow_model
from torch import nn

import vramgov
from vramgov import _core, _torch, dryrun
from vramgov._core import format_size
from vramgov._dryrun import host_work
from vramgov._estimate.standard import JOBS as STANDARD_JOBS
from vramgov._savings.blocks import repeated_blocks
from vramgov._savings.storage import ManagedStorage

GIB = 2**30
CARD = "RTX 4090"
CONTEXT_BYTES = _core.find_gpu(CARD).context_bytes
LINKS = ("25GB/s", "12GB/s")
WAYS = ("plain", "checkpointing", "wrap", "governor", "fsdp2", "torchao")
MOST_STEPS = 12
MEMSCALE_GIB = (0.84, 2.02, 2.61, 4.68, 9.25)  # its published peaks
HEADING = (
    "| Job | Way | Link | Peak allocated | Step | Against the reference | Kernels | Transfers "
    "| Host work | Step over the largest | Weights up, down | Over their size "
    "| Activations up, down |"
)


class Job(NamedTuple):
    build: Callable[..., nn.Module]  # on the host; it takes changes to the config
    shape: tuple[int, int]
    budget_bytes: int  # with the context
    reference: str  # the way that it is compared with, on a roomy card
    peers: dict[str, int]  # the rows of each one's micro-batches
    autocast: bool = False
    fused: bool | None = True


def qlora(**sizes: int) -> nn.Module:
    from host_memory import qlora_llama

    return qlora_llama("cpu", max_position_embeddings=4096, **sizes)


qwen = functools.partial(hollow_model, QWEN["7B"], torch.bfloat16)
JOBS = {
    "qlora-8b": Job(qlora, (1, 4096), 6 * GIB, "checkpointing", {}, autocast=True),
    "qwen-7b": Job(qwen, (32, 1024), 16 * GIB, "checkpointing", {"fsdp2": 4, "torchao": 2}),
    "qwen-7b-short": Job(qwen, (2, 1024), 16 * GIB, "checkpointing", {"fsdp2": 2, "torchao": 2}),
    **{
        name.lower().replace(" ", "-"): Job(
            functools.partial(hollow_model, config, torch.float32),
            (rows, length),
            int(gib / 2 * GIB) + CONTEXT_BYTES,
            "plain",
            {"fsdp2": rows, "torchao": rows} if name == "GPT-2 XL" else {},
            fused=None,
        )
        for (name, config, rows, length), gib in zip(STANDARD_JOBS, MEMSCALE_GIB, strict=True)
    },
}


def count_activations(totals: dict[str, int]) -> None:
    """What vramgov moves of the tensors that autograd saves, other than copies of weights."""

    def counting(method: Callable[[ManagedStorage], Any], key: str, counter: str) -> Any:
        def counted(storage: ManagedStorage) -> Any:
            before = getattr(dryrun.counters(), counter)
            result = method(storage)
            if storage.source is None:
                moved_bytes = getattr(dryrun.counters(), counter) - before
                totals[key] += min(moved_bytes, storage.size_bytes)
            return result

        return counted

    ManagedStorage.send = counting(ManagedStorage.send, "activations_down", "to_host_bytes")
    ManagedStorage._fetch = counting(ManagedStorage._fetch, "activations_up", "to_device_bytes")


def shard_to_host(model: nn.Module) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    _torch.imagine_other_ranks(1, lambda _: None)
    torch.distributed.init_process_group()
    mesh = torch.distributed.init_device_mesh("cuda", (1,))
    for module in *repeated_blocks(model), model:
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy())


def optimizer_for(model: nn.Module, job: Job, way: str, accumulates: bool) -> Any:
    """Also puts the model where this way wants it. The peers get their fastest optimizer."""
    if way in ("checkpointing", "fsdp2", "torchao"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if way in ("fsdp2", "torchao"):
        host_work.skip_all()
    if way == "fsdp2":
        shard_to_host(model)
    elif way not in ("wrap", "governor"):
        model.cuda()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if way == "torchao":
        from torchao.optim import CPUOffloadOptimizer

        return CPUOffloadOptimizer(trained, offload_gradients=not accumulates, fused=True)
    return torch.optim.AdamW(trained, fused=way == "fsdp2" or job.fused)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    """A step is timed from the end of one forward pass to that of the next step's.

    By then all of the last update has been needed, even one that runs beside the passes. A
    governor's is timed between its calls.
    """
    job, way = JOBS[options.job], options.way
    model = job.build(**{"num_hidden_layers": options.layers} if options.layers else {}).train()
    weights_bytes = sum(weight.nbytes for weight in model.parameters())
    rows = options.micro_batch or job.peers.get(way, job.shape[0])
    optimizer = optimizer_for(model, job, way, accumulates=rows < job.shape[0])
    budget = options.budget or job.budget_bytes
    if way == "wrap":
        vramgov.wrap(model, optimizer, budget, device="cuda")
    if way == "governor":
        governor = vramgov.Governor(model, optimizer, budget=budget, device="cuda")
    tokens = torch.ones(job.shape, dtype=torch.long, device="cuda")
    activations, marks, plans = {"activations_up": 0, "activations_down": 0}, [], []
    warm_up_steps = options.warm_up or (2 if way in ("wrap", "governor") else 1)
    count_activations(activations)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        cache = {} if model.config.model_type == "bert" else {"use_cache": False}
        with torch.autocast("cuda", torch.bfloat16, enabled=job.autocast):
            return model(input_ids=ids, labels=ids, **cache).loss

    def mark_is_last() -> bool:
        """Steps go on until one has been timed under an unchanged plan."""
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        marks.append((event, dataclasses.asdict(dryrun.counters()) | activations))
        plans.append(str(vramgov.plan_of(model) or ""))
        if len(marks) >= warm_up_steps + 2 and plans[-1] == plans[-2]:
            return True
        if len(marks) > MOST_STEPS:
            raise RuntimeError(f"the plan does not settle:\n{plans[-2]}\n{plans[-1]}")
        torch.cuda.reset_peak_memory_stats()
        return False

    def step_is_last() -> bool:
        if way == "governor":
            if not (is_last := mark_is_last()):
                governor.step(tokens, loss_of)
            return is_last
        for index, ids in enumerate(tokens.split(rows)):
            loss = loss_of(ids)
            if index == 0 and mark_is_last():
                return True
            (loss * (len(ids) / len(tokens))).backward()
        optimizer.step()
        optimizer.zero_grad()
        return False

    while not step_is_last():
        pass
    (start, before), (end, after) = marks[-2:]
    end.synchronize()
    return {key: after[key] - before[key] for key in after} | {
        "seconds": start.elapsed_time(end) / 1000,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "weights_bytes": weights_bytes,
        "races": after["races"],
        "plan": plans[-1],
        "steps": len(marks),
    }


def on_card(link: str, *arguments: object) -> dict[str, Any]:
    with dryrun.Card("1TiB", like=CARD, link=link) as card:
        command = [sys.executable, __file__, *map(str, arguments), "--here"]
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


def run_one_row() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--link", default=LINKS[0])
    parser.add_argument("--budget", help="with the context; by default the job's own")
    parser.add_argument("--micro-batch", type=int, help="rows for each backward pass")
    parser.add_argument("--layers", type=int, help="fewer blocks, for a quick look")
    parser.add_argument("--warm-up", type=int, help="steps before the one that is timed")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options)))
        return
    found = on_card(options.link, *sys.argv[1:])
    print(found["plan"], f"Timed after {found['steps'] - 2} steps.", HEADING, sep="\n")
    show(options.job, options.way, options.link, found, 0)


if __name__ == "__main__":
    run_one_row()
