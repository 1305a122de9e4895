"""Trains a model plainly and in a share of that memory, and compares the two."""

import copy
from typing import NamedTuple

import torch

import vramgov
from support.savings_models import held_bytes, memory
from support.training import DEVICE, assert_match, on_device, sgd
from vramgov._savings.executor import executor_of


class Result(NamedTuple):
    tiled: set[str]  # the names of modules
    savings: set[str]
    twin: object  # the plain model, without its weights


def steps_of(model, optimizer, batches, loss_of, governor=None):
    for batch in map(on_device, batches):
        if governor:
            governor.step(batch, lambda part: loss_of(model, part))
        else:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()


def tiled_modules(model):
    choices = executor_of(model).tiler.choices
    chosen = choices.chosen | choices.operators
    return {name for name, module in model.named_modules() if chosen.get(module)}


def train_plainly(model, batches, loss_of, loop=steps_of):
    """Returns the trained copy, its weights, and what the steps took beyond those."""
    twin = copy.deepcopy(model.to(DEVICE).train())
    before_bytes = held_bytes()
    memory().restart_peak()
    loop(twin, sgd(twin), batches, loss_of)
    need_bytes = memory().usage().peak_bytes - before_bytes
    weights = [tensor.detach().cpu().double().numpy().copy() for tensor in twin.parameters()]
    return twin.to("meta"), weights, need_bytes


def room_for(size_bytes):
    return held_bytes() + memory().supply().overhead_bytes + int(size_bytes)


def assert_trains_in(share, model, batches, loss_of, governed=False, loop=steps_of, **options):
    """The changes of the weights must match, and nothing may spill."""
    start = [tensor.detach().double().numpy().copy() for tensor in model.parameters()]
    tolerance = 1e-9 if next(model.parameters()).dtype == torch.float64 else 1e-4
    twin, expected, need_bytes = train_plainly(model, batches, loss_of, loop)
    optimizer, budget = sgd(model), room_for(share * need_bytes)
    if governed:
        with vramgov.Governor(model, optimizer, budget=budget, **options) as governor:
            loop(model, optimizer, batches, loss_of, governor)
            tiled, plan = tiled_modules(model), governor.plan
    else:
        vramgov.wrap(model, optimizer, budget, **options)
        try:
            loop(model, optimizer, batches, loss_of)
            tiled, plan = tiled_modules(model), vramgov.plan_of(model)
        finally:
            vramgov.unwrap(model)
    assert memory().usage().peak_spilled_bytes == 0
    assert not any("forward" in vars(module) for module in model.modules())

    def changes(weights):
        pairs = zip(weights, start, strict=True)
        return [torch.as_tensor(now).cpu().double() - torch.from_numpy(old) for now, old in pairs]

    assert_match(changes(map(torch.detach, model.parameters())), changes(expected), tolerance)
    return Result(tiled, {saving.what for saving in plan.savings} if plan else set(), twin)
