"""One row of the benchmark of offloading, inside the dry-run GPU. It prints JSON."""

import argparse
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import torch
from common import hollow_model
from host_memory import qlora_llama
from offloading import JOBS, Job, read_options
from torch import nn

import vramgov
from vramgov import _torch, dryrun
from vramgov._dryrun import host_work
from vramgov._savings.blocks import repeated_blocks
from vramgov._savings.storage import ManagedStorage

MOST_STEPS = 12


def build(job: Job, layers: int | None) -> Any:
    changes = {"num_hidden_layers": layers} if layers else {}
    if job.dtype == "nf4":
        return qlora_llama("cpu", **job.config | changes)
    return hollow_model(job.config, getattr(torch, job.dtype), **changes)


def count_activations(totals: dict[str, int]) -> None:
    """What vramgov moves of the tensors that autograd saves, other than copies of weights."""

    def add(key: str, size_bytes: int) -> None:
        """What a block changes while it is recomputed is put back, so this waits until later."""

        def now() -> None:
            totals[key] += size_bytes

        _torch.after_backward(now) if _torch.in_backward() else now()

    def counting(method: Callable[[ManagedStorage], Any], key: str, counter: str) -> Any:
        def counted(storage: ManagedStorage) -> Any:
            before = getattr(dryrun.counters(), counter)
            result = method(storage)
            if storage.source is None:
                moved_bytes = getattr(dryrun.counters(), counter) - before
                add(key, min(moved_bytes, storage.size_bytes))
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
    model = build(job, options.layers).train()
    weights_bytes = sum(weight.nbytes for weight in model.parameters())
    rows = options.micro_batch or job.peers.get(way, job.shape[0])
    optimizer = optimizer_for(model, job, way, accumulates=rows < job.shape[0])
    budget = options.budget or job.budget_bytes
    if way == "wrap":
        vramgov.wrap(model, optimizer, budget, device="cuda")
    if way == "governor":
        governor = vramgov.Governor(model, optimizer, budget=budget, device="cuda")
    tokens = torch.randint(model.config.vocab_size, job.shape).cuda()
    activations, marks, plans = {"activations_up": 0, "activations_down": 0}, [], []
    warm_up_steps = options.warm_up or (2 if way in ("wrap", "governor") else 1)
    count_activations(activations)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        cache = {} if model.config.model_type == "bert" else {"use_cache": False}
        with torch.autocast("cuda", torch.bfloat16, enabled=job.dtype == "nf4"):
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


if __name__ == "__main__":
    print(json.dumps(measure(read_options())))
