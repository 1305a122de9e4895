"""For scripts that run on several ranks. Each rank also trains a twin on the batch of all."""

import copy
import random
import sys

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


class Model(nn.Module):
    def __init__(self, middle=nn.Tanh):
        super().__init__()
        layers = [nn.Embedding(50, 48), nn.Linear(48, 48), middle(), nn.Linear(48, 50)]
        self.layers, self.unused = nn.Sequential(*layers), nn.Linear(2, 2)
        self.rare = nn.Parameter(torch.zeros(50))
        self.gain = nn.Parameter(torch.ones(1))  # of which most ranks have no part

    def forward(self, tokens):
        logits = self.layers(tokens) * self.gain
        return logits + self.rare * (tokens == 7).unsqueeze(-1) if self.has_rare(tokens) else logits

    def has_rare(self, tokens):
        return False


def by_token(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


def two_terms(model, batch):
    logits, mask = model(batch["input_ids"]), batch["attention_mask"]
    each = F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
    return each.sum() / mask.sum() + logits[:, 0].square().mean(), mask.sum()


def picked(model, batch):
    logits = model(batch["input_ids"])
    return logits[batch["attention_mask"].bool()].square().mean()


def batches(chance):
    """This rank's and that of all. Samples and tokens are uneven, and a rank may have no target."""
    sizes = [chance.randint(1, 7) for _ in range(dist.get_world_size())]
    lengths = [chance.choice([1, 1, 3, 12]) for _ in range(sum(sizes))]
    whole = padded_tokens(lengths, 12)
    if chance.random() < 0.3:
        whole["labels"][: sizes[0]] = -100
    begin, end = sum(sizes[: dist.get_rank()]), sum(sizes[: dist.get_rank() + 1])
    return {key: one[begin:end] for key, one in whole.items()}, whole


def spread(model, engine, units=None, **options):
    """`engine` is "ddp", "fsdp", "hybrid", or None for one process."""
    if engine in (None, "ddp"):
        return DistributedDataParallel(model) if engine else model
    if engine not in _meshes:
        size = dist.get_world_size()
        shape = {"copies": 2, "shards": size // 2} if engine == "hybrid" else {"shards": size}
        _meshes[engine] = init_device_mesh("cpu", (*shape.values(),), mesh_dim_names=(*shape,))
    for one in [*(model.layers[1::2] if units is None else units), model]:
        fully_shard(one, mesh=_meshes[engine], **options)
    return model


def whole(tensors):
    return [one.full_tensor() if hasattr(one, "full_tensor") else one.clone() for one in tensors]


class Pair:
    def __init__(self, engine, make=Model, sharding=None, **options):
        torch.manual_seed(0)
        self.model = make().double()
        self.twin = copy.deepcopy(self.model)
        self.outer = spread(self.model, engine, **sharding or {})
        self.optimizers = [torch.optim.AdamW(one.parameters()) for one in (self.model, self.twin)]
        self.gov = vramgov.Governor(self.outer, self.optimizers[0], max_grad_norm=0.5, **options)
        self.chance = random.Random(0)

    def step(self, loss_of, own_and_all=None):
        own, of_all = own_and_all or batches(self.chance)
        result = self.gov.step(own, lambda piece: loss_of(self.outer, piece))
        budget, self.gov.budget = self.gov.budget, None
        self.optimizers[1].zero_grad()
        output = loss_of(self.twin, of_all)
        loss, extra = output if isinstance(output, tuple) else (output, None)
        loss.backward()
        trained = [one for group in self.optimizers[1].param_groups for one in group["params"]]
        norm = nn.utils.clip_grad_norm_(trained, 0.5)
        self.optimizers[1].step()
        assert_match([result.loss, result.grad_norm], [loss, norm])
        assert_match(whole(self.model.parameters()), self.twin.parameters())
        assert result.extras == extra and self.model.unused.weight.grad is None
        self.gov.budget = budget
        return result


def main(table):
    """Each argument is a word of a check's name, a colon, and the engines to run it with."""
    dist.init_process_group("gloo")
    for argument in sys.argv[1:]:
        word, engines = argument.split(":")
        checks = {k: v for k, v in table.items() if k.startswith("check_") and word in k}
        for engine in engines.split(","):
            for name, check in checks.items():
                check(engine)
                print(f"passed: {name} {engine}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
