"""`vramgov.wrap` and blocks whose code has side effects or writes to weights."""

import contextvars
import cProfile
import io
import itertools
import logging
import logging.handlers
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import vramgov
from support import savings_models as models
from support.processes import (
    also_on_card,
)
from support.savings_models import Block, assert_trains_alike, forcing, stack, train, wrapped
from support.training import DEVICE, needs_values
from vramgov._core import Home, Keeping
from vramgov._savings.executor import executor_of

pytestmark = also_on_card


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen.append(self.calls)
        self.average.mul_(0.5).add_(x.detach().mean())
        return super().forward(x * (1 + self.average / len(self.seen))) / self.calls


def test_side_effects_happen_once():
    prepare, made = forcing(Keeping.recompute), stack(Counting)
    assert_trains_alike(made, "min", prepare=prepare)
    assert prepare.used and made[0][0].seen == [1, 2, 3]


class Foreign(Block):
    def forward(self, x):
        return super().forward(x) * random.uniform(0.9, 1.1)


class Writing(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class Clamping(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.05, 0.05)
        return super().forward(x)


class Hooked(Block):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    "block", [Foreign, Writing, pytest.param(Clamping, marks=needs_values), Hooked]
)
def test_a_block_is_recomputed_unless_that_would_change_it(block):
    def loop(model, optimizer, batch, loss_of):
        random.seed(0)
        train(model, optimizer, batch, lambda model, b: loss_of(model, {**b, "x": b["x"].clone()}))

    prepare = forcing(Keeping.recompute, Home.streamed)
    assert_trains_alike(stack(block), "min", loop=loop, prepare=prepare)
    assert prepare.used == (block in (Foreign, Hooked))


def test_a_write_to_a_saved_tensor_is_still_an_error():
    with wrapped(stack()) as (model, _, batch, _):
        inputs = batch["x"].clone()
        loss = model(inputs).sum()
        inputs.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class Recurrent(nn.Module):
    """On the CPU its gates share one storage."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(128, 128)

    def forward(self, x):
        return self.cell(x, self.cell(x))


class Rounding(Block):
    """Its backward pass sees the rounded values."""

    def forward(self, x):
        hidden = self.up(x).sigmoid()
        hidden.data.mul_(4).round_().div_(4)
        return x + self.down(hidden)


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return super().forward(x * torch.rand(128, generator=self.generator).to(x.device))


class Normalising(Block):
    """Now and then it writes a weight."""

    steps = 0

    def forward(self, x):
        self.steps += 1
        if self.steps % 2 == 0:
            with torch.no_grad():
                self.up.weight.mul_(0.5)
        return super().forward(x)


@pytest.mark.parametrize("block", [Recurrent, Rounding, Noisy, Normalising])
def test_blocks_with_habits(block):
    keeping = Keeping.recompute if block is Noisy else Keeping.offload
    assert_trains_alike(stack(block), "min", prepare=forcing(keeping, Home.streamed))


CALLS, LOG, TOTAL, TALLY = 0, [], torch.zeros(()), np.zeros(1)
SETTINGS = types.SimpleNamespace(factor=1.0)
FACTOR = contextvars.ContextVar("factor", default=1.0)


def count_call():
    global CALLS
    CALLS += 1


def in_a_closure():
    seen = []
    return lambda x: seen.append(1), lambda: len(seen)


def rebound_in_a_closure():
    calls = 0

    def count(x):
        nonlocal calls
        calls += 1

    return count, lambda: calls


def in_a_class():
    class Counter:
        calls = 0

    return lambda x: setattr(Counter, "calls", Counter.calls + 1), lambda: Counter.calls


def in_a_stranger():
    """This one changes its statistics without a new version."""
    norm = nn.InstanceNorm1d(1, momentum=1e-3, track_running_stats=True).to(DEVICE)
    return lambda x: norm(torch.ones_like(x)[None, :1]), lambda: round(
        1e3 * norm.running_mean.item()
    )


def in_an_iterator():
    numbers = itertools.count()
    return lambda x: next(numbers), lambda: int(repr(numbers)[6:-1])


def in_a_file():
    file = io.StringIO()
    return lambda x: print(file=file), file.tell


def in_a_log():
    logger, kept = logging.Logger("block"), logging.handlers.BufferingHandler(100)
    logger.addHandler(kept)
    return lambda x: logger.warning("ran"), lambda: len(kept.buffer)


class Calling(Block):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        self.action(x)
        return super().forward(x)


def pair(action):
    model = nn.Sequential(Calling(action), Calling(id), nn.Linear(128, 10))
    return model, *stack(samples=128)[1:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: (lambda x: count_call(), lambda: CALLS),
        lambda: (lambda x: LOG.append(1), lambda: len(LOG)),
        lambda: (lambda x: TOTAL.add_(1), TOTAL.item),
        lambda: (lambda x: TALLY.__iadd__(1), TALLY.item),
        in_a_closure,
        rebound_in_a_closure,
        in_a_class,
        pytest.param(in_a_stranger, marks=needs_values),
        in_an_iterator,
        in_a_file,
        in_a_log,
    ],
)
def test_a_side_effect_outside_a_block_happens_once(make):
    action, read = make()
    before = read()
    with wrapped(pair(action)) as (model, *rest):
        forcing(Keeping.recompute)(model)
        train(model, *rest, steps=2)
        assert [*executor_of(model).choices.keeping.values()][:2] == [
            Keeping.keep if make in (in_an_iterator, in_a_file, in_a_log) else Keeping.recompute,
            Keeping.recompute,
        ]
    assert read() - before == 2


def test_a_side_effect_that_starts_late_happens_once():
    seen, due, total, large = set(), {}, torch.zeros(()), torch.zeros(1 << 19)

    def action(x):
        if "add" in due:
            seen.add(len(seen))
        if "write" in due:
            total.add_(1)
        if "write much" in due:
            large.add_(1)

    with wrapped(pair(action)) as (model, *rest):
        forcing(Keeping.recompute)(model)
        train(model, *rest, steps=1)
        due["add"] = True
        train(model, *rest, steps=2)
        assert (
            seen == {0, 1}
            and Keeping.keep not in [*executor_of(model).choices.keeping.values()][:2]
        )
        due["write"] = True
        train(model, *rest, steps=2)
        assert total == 2
        due["write much"] = True
        train(model, *rest, steps=2)
        assert large[0] == 2


@needs_values
def test_a_write_that_only_the_batch_sets_off_is_refused_by_name():
    large = torch.zeros(1 << 19)

    with wrapped(pair(lambda x: large.add_(1) if x.max() > 2 else None)) as (model, *rest):
        forcing(Keeping.recompute)(model)
        train(model, *rest, steps=2)
        with pytest.raises(vramgov.Error, match=r"`large`.*would write twice"):
            model(rest[1]["x"] + 2)


def test_a_block_is_recomputed_with_the_settings_that_it_ran_with():
    class Scaled(Block):
        def forward(self, x):
            return super().forward(x * SETTINGS.factor * FACTOR.get())

    def loss_of(model, batch):
        SETTINGS.factor, token = 2.0, FACTOR.set(3.0)
        loss = models.classify_images(model, batch) / 1000
        SETTINGS.factor = 1.0
        FACTOR.reset(token)
        return loss

    prepare = forcing(Keeping.recompute)
    assert_trains_alike((*stack(Scaled, 128)[:2], loss_of), "min", prepare=prepare)
    assert prepare.used


def test_a_profiler_goes_on_after_the_measured_step():
    with wrapped(stack(samples=128)) as (model, *rest), cProfile.Profile() as profile:
        train(model, *rest, steps=1)
    assert any(getattr(entry.code, "co_name", "") == "adam" for entry in profile.getstats())


def halve(layer):
    layer.weight.data.mul_(0.5)


def halve_a_row(layer):
    layer.weight[0].data.data.mul_(0.5)


def assign(layer):
    layer.weight.data = layer.weight.data / 2


def halve_all(layer):
    for weight in layer.parameters():
        weight.data.mul_(0.5)


def halve_openly(layer):
    with torch.no_grad():
        next(layer.parameters()).mul_(0.5)


@pytest.mark.parametrize("first", [1, 2])
@pytest.mark.parametrize("write", [halve, halve_a_row, assign, halve_all, halve_openly])
def test_a_write_to_a_streamed_weight_is_kept(write, first):
    class Late(Block):
        steps = 0

        def forward(self, x):
            self.steps += 1
            if self.steps >= first:
                write(self.up)
            return super().forward(x)

    made = nn.Sequential(Late(), Late(), nn.Linear(128, 10)), *stack(samples=128)[1:]
    assert_trains_alike(made, "min", prepare=forcing(Keeping.offload, Home.streamed))
    assert "data" not in vars(torch.Tensor)


@needs_values
@pytest.mark.parametrize("write", [halve, lambda layer: layer.weight.mul_(0.5)])
def test_a_write_in_inference_mode_is_kept_and_planned_for(write):
    with wrapped(pair(id)) as (model, optimizer, batch, loss_of):
        train(model, optimizer, batch, loss_of, steps=1)
        before, planner = model[0].up.weight.detach().clone(), executor_of(model).planner
        model[0].action = lambda x: write(model[0].up)
        with torch.inference_mode():
            model(batch["x"])
        assert model[0].up.weight.equal(before / 2)
        model[0].action = id
        train(model, optimizer, batch, loss_of, steps=1)
        assert executor_of(model).planner is not planner


def test_weights_that_are_swapped_for_a_pass():
    def swapped(layer, x):
        kept, layer.weight.data = layer.weight.data, layer.weight.data.sign() / 100
        result = layer(x) + x @ layer.weight.T.clone() + (x[:1] * layer.weight).mean()
        layer.weight.data = kept
        return result

    class Binary(Block):
        def forward(self, x):
            return self.down(swapped(self.up, x))

    assert_trains_alike(stack(Binary, 128), "min")


@pytest.mark.parametrize("home", [Home.device, Home.streamed])
@pytest.mark.parametrize("write", [halve, assign])
def test_a_write_through_data_that_starts_late_happens_once_under_recomputation(write, home):
    class Late(Block):
        steps = 0

        def forward(self, x):
            self.steps += 1
            if self.steps == 2:
                write(self.up)
            return super().forward(x)

    prepare = forcing(Keeping.recompute, home)
    assert_trains_alike(stack(Late, 128), "min", prepare=prepare)
    assert prepare.used


def test_attributes_and_views_of_a_weight_follow_it():
    class CheckpointManager(Block):
        def forward(self, x):
            self.down.weight.uses = getattr(self.down.weight, "uses", 0) + 1
            return super().forward(x + self.row) / self.down.weight.uses

    made = stack(CheckpointManager, 128)

    def make_optimizer(model):
        for block in model[:4]:
            block.row = block.up.weight.detach()[0]
        return models.momentum(model)

    assert_trains_alike(
        made, "min", make_optimizer, prepare=forcing(Keeping.recompute, Home.streamed)
    )
