"""Copies on side streams, under torch's CUDA sanitizer."""

import pytest
import torch
from torch.cuda._sanitizer import CUDASanitizerErrors
from torch.nn.functional import cross_entropy

import vramgov
from support.optimizers import Own
from support.processes import (
    on_card,
)
from support.savings_models import Block, adamw, forcing, train
from vramgov._core import Home, Keeping
from vramgov._savings.mover import Mover

pytestmark = on_card(env={"TORCH_CUDA_SANITIZER": "1"}, scope="function")


def train_with_offloading(make_optimizer=adamw):
    # The sanitizer numbers kernels with one counter, which two threads would mix up.
    torch.autograd.set_multithreading_enabled(False)
    model = torch.nn.Sequential(Block(), Block(), torch.nn.Linear(128, 1024)).cuda()
    batch = {"x": torch.rand(256, 128), "y": torch.zeros(256, dtype=torch.long)}
    optimizer = make_optimizer(model)
    for keeping, home in (
        (Keeping.offload, Home.streamed),
        (Keeping.recompute_from_lower, Home.lower),
    ):
        vramgov.wrap(model, optimizer, "min")
        forcing(keeping, home)(model)
        train(model, optimizer, batch, lambda m, b: cross_entropy(m(b["x"]), b["y"]), 2)
        vramgov.unwrap(model)


def test_the_sanitizer_sees_no_race(capfd):
    train_with_offloading()
    train_with_offloading(lambda model: Own(model.parameters()))
    assert "CSAN detected" not in capfd.readouterr().err


def test_the_sanitizer_sees_a_race_without_the_wait(monkeypatch, capfd):
    monkeypatch.setattr(Mover, "wait", lambda self, ready: None)
    with pytest.raises(CUDASanitizerErrors):
        train_with_offloading()
    assert "CSAN detected a possible data race" in capfd.readouterr().err
