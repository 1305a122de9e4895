"""Steps on two ranks with plenty of memory, beside torch's own DDP and FSDP2, over gloo."""

import copy
import os
import statistics
import subprocess
import sys
from functools import partial

import torch
import torch.distributed as dist
from common import dense_tokens, gpt2, own_loss, paragraphs, plain_step, seconds
from torch import nn
from torch.distributed.fsdp import fully_shard

import vramgov

TINY = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 8000}
SMALL = {"n_embd": 384, "n_layer": 6, "n_head": 6, "vocab_size": 8000}


def _spread(model: nn.Module, engine: str) -> nn.Module:
    if engine == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    for one in [*model.transformer.h, model]:
        fully_shard(one)
    return model


def _rank(device: str) -> None:
    dist.init_process_group("gloo")
    cases = [
        ("GPT-2 of 0.3M, 2 x 16", TINY, [dense_tokens(2, 16, 8000)] * 100),
        ("GPT-2 of 14M, 8 x 128", SMALL, [dense_tokens(8, 128, 8000)] * 9),
        ("GPT-2 of 14M, 16 paragraphs", SMALL, paragraphs(16, 18, 256)[dist.get_rank() :: 2]),
    ]
    for engine in "DDP", "FSDP2":
        for name, sizes, batches in cases:
            model = gpt2(device, **sizes)
            plain, ours = (_spread(one, engine) for one in (copy.deepcopy(model), model))
            optimizers = [torch.optim.AdamW(one.parameters()) for one in (plain, ours)]
            times: tuple[list[float], ...] = [], []
            # A governor changes the process's allocator, so the two take turns in blocks.
            for _ in range(2):
                for batch in batches:
                    times[0].append(
                        seconds(partial(plain_step, plain, optimizers[0], batch), device)
                    )
                with vramgov.Governor(ours, optimizers[1]) as governor:
                    for batch in batches:
                        step = partial(governor.step, batch, partial(own_loss, ours))
                        times[1].append(seconds(step, device))
            before, after = (1000 * statistics.median(one) for one in times)
            if dist.get_rank() == 0:
                row = f"| {engine} | {name} | {before:.1f} | {after:.1f} | {before / after:.2f}x |"
                print(row, flush=True)
    dist.destroy_process_group()


def main(device: str) -> None:
    print(
        "| Engine | Each rank's work | Plain (ms) | Governor (ms) | Speed |\n|---|---|---|---|---|",
        flush=True,
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*launch, "--local-addr=127.0.0.1", __file__, device], env=environment, check=True
    )


if __name__ == "__main__":
    _rank(sys.argv[1])
