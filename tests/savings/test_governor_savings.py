"""The governor's use of savings."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vramgov
from support import savings_models as models
from support.processes import (
    also_on_card,
)
from support.savings_models import held_bytes, memory, momentum
from support.training import DEVICE, assert_match, plain_step
from vramgov._savings.executor import executor_of
from vramgov._torch import true_device
from vramgov.chaos import Neighbour

pytestmark = also_on_card

MIB = 2**20


def contrastive():
    model, batch, _ = models.stack(samples=4096 if DEVICE == "cpu" else 16384)

    def loss_of(model, batch):
        features = model(batch["x"]).tanh()
        return F.mse_loss(features.T @ features / len(features), torch.eye(10, device=DEVICE))

    return model, batch, loss_of


def normalised():
    size = 4 if DEVICE == "cpu" else 32
    model = nn.Sequential(*(models.Double(8, 8) for _ in range(6)), nn.Conv2d(8, 4, 1))
    batch = {"x": torch.rand(size, 8, 96, 96), "y": torch.randint(4, (size, 96, 96))}
    return model, batch, models.classify_images


def heavy():
    """Its weights are the trouble, and its batch can be split."""
    layers = (nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(24))
    model = nn.Sequential(nn.Linear(128, 1024), *layers, nn.Linear(1024, 10))
    return model, *models.stack(samples=8)[1:]


def reference(model, batch, loss_of, steps):
    """The weights and buffers after plain steps, kept outside torch's ledger, and a step's need."""
    twin = copy.deepcopy(model)
    optimizer, before_bytes = momentum(twin), held_bytes()
    memory().restart_peak()
    torch.manual_seed(1)
    for _ in range(steps):
        plain_step(twin, optimizer, batch, loss_of)
    need_bytes = memory().usage().peak_bytes - before_bytes
    torch.manual_seed(1)
    return [tensor.cpu().numpy().copy() for tensor in twin.state_dict().values()], need_bytes


@pytest.mark.parametrize("make", [contrastive, normalised, heavy])
def test_savings_come_and_go_with_the_budget(make):
    model, batch, loss_of = make()
    shares = [None, 0.75, 0.75, 0.55, 0.75, 2, None]
    expected, need_bytes = reference(model.to(DEVICE), batch, loss_of, len(shares))
    before_bytes = held_bytes()
    plans = []
    with vramgov.Governor(model, momentum(model)) as governor:
        for share in shares:
            most_bytes = share and int(before_bytes + share * need_bytes)
            governor.budget = share and most_bytes + memory().supply().overhead_bytes
            result = governor.step(batch, lambda piece: loss_of(model, piece))
            assert share is None or result.peak_bytes <= most_bytes
            plans.append(governor.plan)
    assert [plan is not None for plan in plans] == [False, True, True, True, True, False, False]
    assert plans[3].peak_bytes < plans[4].peak_bytes
    assert not any("forward" in vars(module) for module in model.modules())
    assert_match(model.state_dict().values(), map(torch.from_numpy, expected), 1e-5)


@pytest.mark.skipif(DEVICE != "cuda", reason="a neighbour on the CPU would take the machine's RAM")
@pytest.mark.whole_gpu
def test_the_run_leaves_the_card_to_a_neighbour_and_comes_back():
    model, _, loss_of = heavy()
    batch = models.stack(samples=16384)[1]
    expected, _ = reference(model.to(DEVICE), batch, loss_of, 12)
    seen = []
    with (
        vramgov.Governor(model, momentum(model), split="never") as governor,
        Neighbour(0) as neighbour,
    ):

        def leave_once_it_waits(record):
            if "Waiting" in record.getMessage():
                seen.append(true_device(model[1][0].weight).type)
                neighbour.hold(0)
            return True

        governor.step(batch, lambda piece: loss_of(model, piece))
        model.zero_grad()
        torch.cuda.empty_cache()
        neighbour.hold(torch.cuda.mem_get_info()[0] - 8 * MIB)
        logging.getLogger("vramgov").addFilter(leave_once_it_waits)
        try:
            for _ in range(11):  # it takes a while to trust a neighbour that came suddenly
                governor.step(batch, lambda piece: loss_of(model, piece))
                neighbour.hold(0)
        finally:
            logging.getLogger("vramgov").removeFilter(leave_once_it_waits)
        assert (
            seen == ["cpu"]
            and governor.plan is None
            and true_device(model[1][0].weight).type == "cuda"
        )
    assert_match(model.state_dict().values(), map(torch.from_numpy, expected), 1e-5)


def test_pieces_and_savings_together():
    model, _, loss_of = heavy()
    batch = models.stack(samples=64)[1]
    expected, need_bytes = reference(model.to(DEVICE), batch, loss_of, 2)
    budget_bytes = held_bytes() + memory().supply().overhead_bytes + need_bytes // 4
    policy = vramgov.Policy(max_micro_batch=32)
    with vramgov.Governor(model, momentum(model), budget=budget_bytes, policy=policy) as governor:
        for _ in range(2):
            result = governor.step(batch, lambda piece: loss_of(model, piece))
        assert len(result.pieces) > 1 and "stream weights" in str(governor.plan)
        assert governor.map(batch["x"], model).shape == (64, 10)
    assert_match(model.state_dict().values(), map(torch.from_numpy, expected), 1e-5)


def test_a_language_model_in_the_least_memory():
    model, batch, loss_of = models.gpt2()
    expected, need_bytes = reference(model.to(DEVICE).eval(), batch, loss_of, 3)
    before_bytes = held_bytes()
    with vramgov.Governor(model, momentum(model), budget="min") as governor:
        results = [governor.step(batch, lambda piece: loss_of(model, piece)) for _ in range(3)]
        assert governor.plan.savings
    assert results[-1].peak_bytes - before_bytes < 0.4 * need_bytes or DEVICE == "cuda"
    assert_match(model.state_dict().values(), map(torch.from_numpy, expected), 1e-5)


@pytest.mark.parametrize("savings", [True, False])
def test_what_does_not_fit_leaves_the_model_as_it_was(savings):
    model = nn.Sequential(models.Coupled(), models.Coupled()).to(DEVICE)
    before = copy.deepcopy(model)
    batch = torch.rand(2**13, 128)
    budget_bytes = held_bytes() + memory().supply().overhead_bytes + (20 if savings else 90) * MIB
    options = {"budget": budget_bytes, "split": "never", "savings": savings}
    with vramgov.Governor(model, momentum(model), **options) as governor:
        with pytest.raises(vramgov.DoesNotFit):
            governor.step(batch, lambda x: model(x).mean())
        assert not any("forward" in vars(module) for module in model.modules())
    assert_match(model.parameters(), before.parameters())


def test_new_parameters_are_noticed_while_the_weights_cannot_come_back():
    model, batch, loss_of = heavy()
    twin = copy.deepcopy(model.to(DEVICE))

    def train(model, optimizer, step):
        step()
        step()
        model.append(extra := copy.deepcopy(tail).to(DEVICE))
        optimizer.add_param_group({"params": extra.parameters()})
        step()

    tail = nn.Sequential(nn.Linear(10, 2048), nn.Linear(2048, 10))
    plain = momentum(twin)
    train(twin, plain, lambda: plain_step(twin, plain, batch, loss_of))
    expected = [tensor.detach().cpu().numpy().copy() for tensor in twin.parameters()]
    twin = plain = None
    optimizer = momentum(model)
    budget_bytes = held_bytes() + memory().supply().overhead_bytes + 40 * MIB
    with vramgov.Governor(model, optimizer) as governor, vramgov.limit(budget_bytes):
        train(model, optimizer, lambda: governor.step(batch, lambda piece: loss_of(model, piece)))
        assert executor_of(model).knows_every_parameter() and governor.plan.lower_bytes
    assert_match(model.parameters(), map(torch.from_numpy, expected), 1e-5)
