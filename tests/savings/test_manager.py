"""The savings manager, as the gradient engine uses it."""

import copy

import torch

from support.savings_models import held_bytes, memory, momentum, stack
from support.training import DEVICE, assert_match, on_device
from vramgov._core import UNLIMITED, Aim, Demand
from vramgov._savings.manager import SavingsManager, SavingsState


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_a_real_call_is_measured_and_planned_from():
    model, batch, loss_of = stack(samples=2048)
    twin, batch, calls = copy.deepcopy(model.to(DEVICE)), on_device(batch), []
    model[1].up.register_forward_hook(lambda *_: calls.append(1))

    def run(model):
        torch.manual_seed(1)
        model.zero_grad()
        before_bytes = held_bytes()
        memory().restart_peak()
        loss_of(model, batch).backward()
        return memory().usage().peak_bytes - before_bytes

    plain_bytes = run(twin)
    manager = SavingsManager(model, momentum(model), torch.device(DEVICE), memory())
    state, demand = SavingsState(), Demand(2048, 128, 0, UNLIMITED)
    assert manager.needs_profile(state, demand)
    with manager.profiling(state, demand):
        assert run(model) < plain_bytes / 2
    assert_match(gradients(model), gradients(twin))
    assert calls == [1] and not manager.needs_profile(state, demand)
    assert manager.follow(state, demand, Aim.least) and not state.plan.saves_nothing
    assert run(model) < plain_bytes / 2
    assert_match(gradients(model), gradients(twin))
    assert manager.disengage() and manager.executor is None
