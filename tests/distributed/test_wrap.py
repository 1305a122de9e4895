"""`wrap` and `fit` under DDP give what plain DDP gives."""

import copy
from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import vramgov
from distributed.models import rank
from distributed.pool import on_ranks
from support.training import assert_match
from vramgov._savings.executor import executor_of
from vramgov._savings.mover import Mover


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(4))
        self.blocks = nn.Sequential(*blocks)
        self.blocks[0].requires_grad_(False)
        self.shift = nn.Parameter(torch.zeros(128, 128))
        self.rare, self.unused = nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, x):
        x = self.blocks(x + self.shift[0])
        return self.rare(x) if rank() else x


def replicate(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def train(ddp, optimizer):
    generator = torch.Generator().manual_seed(rank())
    for _ in range(3):
        for scope in ddp.no_sync, nullcontext:
            with scope():
                ddp(torch.rand(16, 128, generator=generator).double()).square().mean().backward()
        nn.utils.clip_grad_norm_(ddp.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def adamw(model):
    return torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], eps=1e-3)


@on_ranks("ddp")
@pytest.mark.parametrize(
    ("order", "offloads"),
    [
        *(("wrap the replica", True), ("wrap first", True), ("fit", True)),
        *(("wrap the module", False), ("with a hook", False)),
    ],
)
def test_ranks_with_different_budgets_match_plain_ddp(engine, order, offloads):
    torch.manual_seed(rank())
    model, budget = Model().double(), "min" if rank() else "1GiB"
    twin = copy.deepcopy(model)
    plain = replicate(twin)
    train(plain, adamw(twin))
    optimizer = adamw(model)
    with ExitStack() as stack:
        patches = stack.enter_context(pytest.MonkeyPatch.context())
        patches.setattr(Mover, "has_own_memory", True)
        if order == "fit":
            stack.enter_context(vramgov.fit(budget, device="cpu"))
        if order == "wrap first":
            vramgov.wrap(model, optimizer, budget)
        ddp = replicate(model)
        if order == "with a hook":
            ddp.register_comm_hook(None, allreduce_hook)
        if order not in ("fit", "wrap first"):
            vramgov.wrap(model if order == "wrap the module" else ddp, optimizer, budget)
        train(ddp, optimizer)
        if rank():
            weights = executor_of(model).weights
            assert weights.is_away(model.blocks[0][0].weight)
            assert weights.is_away(model.blocks[1][0].weight) == offloads
        if order != "fit":
            vramgov.unwrap(ddp)
    assert_match(model.parameters(), twin.parameters())
    for pair in (ddp, optimizer), (plain, adamw(twin)):
        pair[0](torch.ones(1, 128).double() * rank()).sum().backward()
    assert_match([model.blocks[1][0].weight.grad], [twin.blocks[1][0].weight.grad])
