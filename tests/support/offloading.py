"""For the tests of offloaded weights."""

import copy

import pytest
import torch
from torch import nn

import vramgov
from support.training import DEVICE
from vramgov import dryrun
from vramgov._savings.executor import executor_of
from vramgov._savings.mover import Mover


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """On the CPU too, offloaded tensors are fetched for each use, so that values can be checked."""
    monkeypatch.setattr(Mover, "has_own_memory", True)


def count_races():
    """In this process so far. Some tests write to a weight while it is being fetched."""
    return dryrun.counters().races if dryrun.active() else 0


def train(model, optimizer, loss):
    loss(model).backward()
    optimizer.step()
    optimizer.zero_grad()


def offloaded_and_plain(make_optimizer=torch.optim.AdamW, width=128, dtype=torch.float64):
    """A model, its optimizer and its loss after two steps: first offloaded, and then plain."""
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8))
    first = nn.Sequential(*blocks).to(DEVICE, dtype)
    inputs = torch.randn(4, width, dtype=dtype, device=DEVICE)
    for model in first, copy.deepcopy(first):
        optimizer = make_optimizer(model.parameters())
        if model is first:
            vramgov.wrap(model, optimizer, "min")
        run = model, optimizer, lambda model: model(inputs).square().mean()
        try:
            train(*run)
            train(*run)
            assert model is not first or executor_of(model).weights.is_away(model[0][0].weight)
            yield run
        finally:
            vramgov.unwrap(model)
