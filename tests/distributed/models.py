"""Models, losses and batches for tests on several ranks."""

import copy
import itertools
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import vramgov
from support.training import assert_match, padded_tokens

_meshes = {}
_numbers = itertools.count()


def rank():
    return dist.get_rank()


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


class Model(nn.Module):
    def __init__(self, middle=nn.Tanh):
        super().__init__()
        layers = [nn.Embedding(50, 48), nn.Linear(48, 48), middle(), nn.Linear(48, 50)]
        self.unused = nn.Linear(2, 2)
        self.rare = nn.Parameter(torch.zeros(50))
        self.gain = nn.Parameter(torch.ones(1))  # of which most ranks have no shard
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens):
        logits = self.layers(tokens) * self.gain
        return logits + self.rare * (tokens == 7).unsqueeze(-1) if self.has_rare(tokens) else logits

    def has_rare(self, tokens):
        return False


def by_token(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


def summed(model, batch):
    logits = model(batch["input_ids"]).flatten(0, 1)
    return F.cross_entropy(logits, batch["labels"].flatten(), reduction="sum") / 16


def two_terms(model, batch):
    logits, mask = model(batch["input_ids"]), batch["attention_mask"]
    each = F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
    return each.sum() / mask.sum() + logits[:, 0].square().mean(), mask.sum()


def coupled(model, batch):
    return model(batch["input_ids"]).std()


def uneven_batches(chance):
    """One for each rank, with different numbers of samples and tokens."""
    sizes = [chance.randint(1, 7) for _ in range(dist.get_world_size())]
    return [padded_tokens(chance.choices([1, 1, 3, 12], k=size), 12) for size in sizes]


def even_batches(samples=4, width=12):
    return [padded_tokens([width] * samples, width) for _ in range(dist.get_world_size())]


def new_mesh_names(count):
    """DTensor's caches would take a mesh for an earlier one with the same names."""
    return tuple(f"group {next(_numbers)}" for _ in range(count))


def mesh_of(engine):
    if (key := (engine, dist.group.WORLD)) not in _meshes:
        size = dist.get_world_size()
        shape = (2, size // 2) if engine == "hybrid" else (size,)
        _meshes[key] = init_device_mesh("cpu", shape, mesh_dim_names=new_mesh_names(len(shape)))
    return _meshes[key]


def spread(model, engine, units=None, **options):
    """`engine` is "ddp", "fsdp", "hybrid", or None for one process."""
    if engine in (None, "ddp"):
        return DistributedDataParallel(model, **options) if engine else model
    for unit in [*(model.layers[1::2] if units is None else units), model]:
        fully_shard(unit, mesh=mesh_of(engine), **options)
    return model


def whole(tensors):
    return [
        tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()
        for tensor in tensors
    ]


class Pair:
    """A governed model, and a twin that trains on the mean of the ranks' losses in one process."""

    def __init__(self, engine, make=Model, sharding=None, **options):
        torch.manual_seed(0)
        self.model = make().double()
        self.twin = copy.deepcopy(self.model)
        self.outer = spread(self.model, engine, **sharding or {})
        self.optimizers = [torch.optim.AdamW(net.parameters()) for net in (self.model, self.twin)]
        self.gov = vramgov.Governor(self.outer, self.optimizers[0], max_grad_norm=0.5, **options)
        self.chance = random.Random(0)

    def step(self, loss_of, batches=None):
        batches, outer = batches or uneven_batches(self.chance), self.outer
        result = self.gov.step(batches[rank()], lambda batch: loss_of(outer, batch))
        budget, self.gov.budget = self.gov.budget, None
        self.optimizers[1].zero_grad()
        outputs = [loss_of(self.twin, batch) for batch in batches]
        outputs = [output if isinstance(output, tuple) else (output, None) for output in outputs]
        (sum(loss for loss, _ in outputs) / len(batches)).backward()
        norm = nn.utils.clip_grad_norm_(self.twin.parameters(), 0.5)
        self.optimizers[1].step()
        assert_match([result.loss, result.grad_norm], [outputs[rank()][0], norm])
        assert_match(whole(self.model.parameters()), self.twin.parameters())
        assert result.extras == outputs[rank()][1] and self.model.unused.weight.grad is None
        self.gov.budget = budget
        return result
