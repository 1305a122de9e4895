"""Budgets as shares, errors that say whose budget it is, and tools that trace a wrapped model."""

import pytest
import torch
from torch import nn

import vramgov
from support.processes import also_on_card
from vramgov import _memory
from vramgov._cli.main import main

pytestmark = also_on_card

GIB = 1 << 30


def layers():
    return nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(3)])


def refusal():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(3 * GIB, dtype=torch.uint8)
    return str(caught.value)


def test_a_budget_may_be_a_share_of_the_device(tmp_path):
    model = nn.Linear(2, 2)
    native = _memory.attach(model.weight.device).native
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with vramgov.Governor(model, optimizer, budget="80%", run_dir=tmp_path) as governor:
        assert governor.budget == pytest.approx(0.8 * native.total_bytes, abs=1)
        assert main(["set", str(tmp_path), "--budget", "50%"]) == 0
        governor.step(torch.ones(2, 2), lambda x: model(x).mean())
        assert governor.budget == pytest.approx(native.total_bytes / 2, abs=1)
    with vramgov.limit("25%", device=model.weight.device):
        assert native.budget_bytes == pytest.approx(native.total_bytes / 4, abs=1)


def test_a_refusal_outside_a_step_names_the_lowest_budget_and_how_to_lift_it():
    model = nn.Linear(2, 2)
    with vramgov.Governor(model, budget="2GiB"):
        assert "governor.close()" in refusal()
        with vramgov.limit("1GiB", device=model.weight.device):
            assert "vramgov.limit() has set a budget of 1.00 GiB" in refusal()
    vramgov.wrap(model, budget="2GiB")
    try:
        assert "vramgov.unwrap(model)" in refusal()
    finally:
        vramgov.unwrap(model)
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 50, dtype=torch.uint8)
    assert "vramgov" not in str(caught.value)


def add_graph(model, x, folder):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    with tensorboard.SummaryWriter(folder) as writer:
        writer.add_graph(model, x)
    return torch.jit._trace.trace(model, x)


def export(model, x, folder):
    return torch.export.export(model, (x,)).module()


@pytest.mark.parametrize("tool", [add_graph, export])
def test_a_wrapped_model_is_traced_or_says_to_unwrap_it(tool, tmp_path):
    model, x = layers(), torch.randn(32, 256)
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    vramgov.wrap(model, optimizer, "min")
    try:
        train()
        if x.is_cuda:
            with pytest.raises(vramgov.InvalidInput, match="unwrap"):
                tool(model, x, tmp_path)
        else:
            assert torch.equal(tool(model, x, tmp_path)(x), model(x))
        with pytest.raises(Exception, match=r"vramgov\.unwrap"):
            torch.export.export(model, (x,), strict=True)
        train()
    finally:
        vramgov.unwrap(model)
