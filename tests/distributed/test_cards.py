"""Two ranks on a GPU: over NCCL if each has its own, and otherwise over gloo."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import vramgov
from distributed.models import new_mesh_names, rank
from distributed.pool import RankPool
from support.gpu import REAL_GPU, Gpu
from support.training import assert_match
from vramgov import _memory, dryrun
from vramgov._distributed import reducer


@pytest.fixture(scope="module")
def card_pool():
    with contextlib.closing(Gpu()) as gpu, contextlib.closing(RankPool(gpu.environ())) as pool:
        yield pool


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "offload"])
def test_one_rank_gets_a_budget_and_all_resume(card_pool, engine, tmp_path):
    backend = "cpu:gloo,cuda:nccl" if REAL_GPU and torch.cuda.device_count() > 1 else "gloo"
    card_pool.run(2, train_and_resume, engine, tmp_path, backend=backend)


def train_and_resume(engine, run_dir):
    reducer._BUCKET_BYTES = 1 << 20
    torch.cuda.set_device(rank() % torch.cuda.device_count())
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda", mesh_dim_names=new_mesh_names(1))
    memory = _memory.attach(torch.device("cuda"))
    blocks = [nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64)) for _ in range(3)]
    model = outer = nn.Sequential(*blocks).cuda()
    twin, batch = copy.deepcopy(model), torch.randn(2, 32, 256, 64)
    if engine == "ddp":
        outer = nn.parallel.DistributedDataParallel(model)
    for unit in () if engine == "ddp" else (*blocks, model):
        offload = CPUOffloadPolicy() if engine == "offload" else OffloadPolicy()
        fully_shard(unit, mesh=mesh, offload_policy=offload)
    optimizers = [torch.optim.SGD(net.parameters(), 0.1, 0.9) for net in (model, twin)]
    counts = []
    with vramgov.Governor(outer, optimizers[0], run_dir=run_dir, checkpoint_every=4) as gov:
        for room_bytes in None, None, 200 << 20, None:
            held_bytes = memory.usage().allocated_bytes + memory.supply().overhead_bytes
            gov.budget = held_bytes + room_bytes if room_bytes and rank() else None
            result = gov.step(batch[rank()], lambda b: outer(b).square().mean())
            assert result.peak_bytes <= (gov.budget or result.peak_bytes)
            counts.append(len(result.pieces))
        assert gov.resume() == 4
    assert counts[:2] == [1, 1] and (counts[2] > 1) == (rank() == 1 or engine != "ddp"), counts

    if not dryrun.active():
        for _ in counts:
            optimizers[1].zero_grad()
            twin(batch.cuda()).square().mean().backward()
            optimizers[1].step()
        weights = model.parameters()
        weights = weights if engine == "ddp" else [shard.cuda().full_tensor() for shard in weights]
        assert_match(weights, twin.parameters(), 1e-5)
