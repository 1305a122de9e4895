"""Steps on two ranks with plenty of memory, beside torch's own DDP and FSDP2, over gloo."""

import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import transformers
import turns
from common import dense_tokens, gpt2, own_loss, paragraphs, plain_step
from torch.distributed.fsdp import fully_shard

import vramgov

TINY = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 8000}
SMALL = {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": 8000}
# With the number of turns.
WORK = {
    "GPT-2 of 0.3M, 2 x 16": (TINY, lambda: [dense_tokens(2, 16, 8000)] * 2, 600),
    "GPT-2 of 5M, 8 x 128": (SMALL, lambda: [dense_tokens(8, 128, 8000)] * 2, 12),
    "GPT-2 of 5M, 16 padded paragraphs": (SMALL, lambda: paragraphs(16, 16, 128), 8),
}


def _make(device: str, is_governed: bool, case: str) -> Callable[[], object]:
    engine, name = case.split("|")
    sizes, make_batches, _ = WORK[name]
    model = gpt2(device, **sizes)
    batches = itertools.cycle(make_batches()[dist.get_rank() :: 2])
    if engine == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for module in [*model.transformer.h, model]:
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    if not is_governed:
        return lambda: plain_step(model, optimizer, next(batches))
    governor = vramgov.Governor(model, optimizer)
    return lambda: governor.step(next(batches), partial(own_loss, model))


def main(device: str) -> None:
    print("| Engine | Each rank's work | Plain | Governor | Speed |\n" + "|---" * 5 + "|")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        both = [
            [
                ([sys.executable, __file__, device, f"{folder}/{side}", rank], environment)
                for rank in "01"
            ]
            for side in ("plain", "ours")
        ]
        with turns.sides(*both) as take_turns:
            for case in itertools.product(["DDP", "FSDP2"], WORK):
                times = take_turns("|".join(case), WORK[case[1]][2])
                plain, ours = (1e3 * statistics.median(side_times) for side_times in times)
                figures = f"{plain:,.1f} ms", f"{ours:,.1f} ms", f"{plain / ours:.2f}x"
                print("|", " | ".join((*case, *figures)), "|", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", world_size=2, rank=int(sys.argv[3]))
    turns.serve(partial(_make, sys.argv[1], sys.argv[2].endswith("ours")), sys.argv[1])
    dist.destroy_process_group()
