"""torchrun --nproc-per-node 2 ranks.py [STEPS [TOKENS]]: the first rank takes pieces of two."""

import os

import text
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM

import vramgov

on_gpu = torch.cuda.is_available()
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpu else "gloo")

rows, collate = text.load(4 * text.STEPS * dist.get_world_size())
loader = DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows), collate_fn=collate)
model = AutoModelForCausalLM.from_pretrained(text.MODEL, use_cache=False).train()
model = DistributedDataParallel(model.to("cuda" if on_gpu else "cpu"))
policy = vramgov.Policy(max_micro_batch=2 if dist.get_rank() == 0 else None)

with vramgov.Governor(model, torch.optim.SGD(model.parameters(), lr=1e-3), policy=policy) as gov:
    for batch in gov.batches(loader, epochs=1):
        result = gov.step(batch, lambda b: model(**b).loss)
        print(f"rank {dist.get_rank()}: loss {float(result.loss):.3f} in pieces of {result.pieces}")
dist.destroy_process_group()
