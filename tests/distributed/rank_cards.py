"""What each of two ranks does on a card, for test_ranks.py: over NCCL if each has its own."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import vramgov
from support.training import assert_match
from vramgov import _memory, dryrun

rank, has_own_card = int(os.environ["RANK"]), torch.cuda.device_count() > 1
torch.cuda.set_device(rank * has_own_card)
dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_card else "gloo")
mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
memory = _memory.attach(torch.device("cuda"))

for engine in "ddp", "fsdp", "offload":
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64)) for _ in range(3)]
    model = outer = nn.Sequential(*blocks).cuda()
    twin, batch = copy.deepcopy(model), torch.randn(2, 32, 256, 64)
    if engine == "ddp":
        outer = nn.parallel.DistributedDataParallel(model)
    for one in () if engine == "ddp" else (*blocks, model):
        offload = CPUOffloadPolicy() if engine == "offload" else OffloadPolicy()
        fully_shard(one, mesh=mesh, offload_policy=offload)
    optimizers = [torch.optim.SGD(one.parameters(), 0.1, 0.9) for one in (model, twin)]
    run_dir = os.path.join(os.environ["RANKS_FOLDER"], engine)
    counts = []
    with vramgov.Governor(outer, optimizers[0], run_dir=run_dir, checkpoint_every=3) as gov:
        for room_bytes in None, 200 << 20, None:
            held_bytes = memory.usage().allocated_bytes + memory.supply().overhead_bytes
            gov.budget = held_bytes + room_bytes if room_bytes and rank else None
            result = gov.step(batch[rank], lambda piece, it=outer: it(piece).square().mean())
            assert result.peak_bytes <= (gov.budget or result.peak_bytes)
            counts.append(len(result.pieces))
        assert gov.resume() == 3
    assert counts[0] == 1 and (counts[1] > 1) == (rank == 1 or engine != "ddp"), counts

    for _ in range(0 if dryrun.active() else 3):
        optimizers[1].zero_grad()
        twin(batch.cuda()).square().mean().backward()
        optimizers[1].step()
    if not dryrun.active():
        whole = [one if engine == "ddp" else one.cuda().full_tensor() for one in model.parameters()]
        assert_match(whole, twin.parameters(), 1e-5)
    print(f"passed: {engine}\n", end="", flush=True)
dist.barrier()
dist.destroy_process_group()
