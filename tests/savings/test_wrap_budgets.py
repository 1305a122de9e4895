"""`vramgov.wrap` holds its budget, foresees its peak and refuses what cannot fit."""

import pytest
import torch
from torch import nn

import vramgov
from support import savings_models as models
from support.processes import (
    also_on_card,
)
from support.savings_models import (
    MIB,
    Block,
    adamw,
    assert_trains_alike,
    held_bytes,
    memory,
    stack,
    train,
    wrapped,
)
from support.training import DEVICE, cpu_only
from vramgov import _torch
from vramgov._savings.executor import executor_of

pytestmark = also_on_card


@pytest.mark.parametrize("make", [models.gpt2, models.unet])
def test_every_budget_down_to_the_floor_holds_and_the_peak_is_foreseen(make):
    with wrapped(make()) as (model, optimizer, batch, loss_of):
        others_bytes = held_bytes()
        least_bytes = train(model, optimizer, batch, loss_of)
        plain_bytes = vramgov.plan_of(model).plain_peak_bytes
        assert least_bytes - others_bytes < 0.7 * (plain_bytes - others_bytes)
        on_card = DEVICE == "cuda"
        beside_bytes = memory().supply().overhead_bytes + 80 * MIB * on_card
        for share in (1.2, 0.7, 0.4, 0.1, 0.5, 1.2):
            budget_bytes = int(least_bytes + share * (plain_bytes - least_bytes))
            optimizer.zero_grad()
            vramgov.wrap(model, budget=budget_bytes + beside_bytes)
            peak_bytes = train(model, optimizer, batch, loss_of, steps=2)
            plan = vramgov.plan_of(model)
            assert peak_bytes <= budget_bytes + beside_bytes
            assert on_card or 0.97 < plan.peak_bytes / peak_bytes < 1.03
            assert on_card or bool(plan.savings) == (share < 1)


@pytest.mark.skipif(DEVICE != "cuda", reason="only a card has segments")
def test_a_budget_turns_expandable_segments_on_until_unwrap():
    before = _torch.uses_expandable_segments()
    with wrapped(stack(), "4GiB") as (model, optimizer, batch, loss_of):
        train(model, optimizer, batch, loss_of, steps=2)
        assert _torch.uses_expandable_segments()
    assert _torch.uses_expandable_segments() == before


def test_no_budget_takes_cheap_savings_and_prints_them():
    plan = assert_trains_alike(models.gpt2(), None)
    assert plan.peak_bytes < (0.95 if DEVICE == "cpu" else 0.98) * plan.plain_peak_bytes
    assert plan.added_seconds <= plan.plain_seconds / 3
    assert plan.savings[0].what in str(plan) and plan.savings[0].saved_bytes > 0


def test_a_larger_batch_is_measured_again():
    with wrapped(stack(samples=64), None) as (model, optimizer, batch, loss_of):
        train(model, optimizer, batch, loss_of)
        small = vramgov.plan_of(model)
        train(model, optimizer, stack(samples=2048)[1], loss_of)
        assert vramgov.plan_of(model).plain_peak_bytes > small.plain_peak_bytes + 30 * MIB


def test_a_model_larger_than_the_budget_trains_from_the_host():
    model, batch, loss_of = stack(
        lambda: nn.Sequential(*(Block() for _ in range(2)), nn.Tanh()), 16
    )
    model.insert(
        0,
        nn.Sequential(
            nn.Linear(128, 1024), *(nn.Linear(1024, 1024) for _ in range(40)), nn.Linear(1024, 128)
        ),
    )
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    optimizer = models.momentum(model)
    others_bytes = held_bytes() - weight_bytes * (DEVICE == "cpu")
    budget_bytes = others_bytes + memory().supply().overhead_bytes + weight_bytes * 3 // 4
    vramgov.wrap(model, optimizer, budget_bytes, device=DEVICE)
    assert train(model, optimizer, batch, loss_of, steps=2) - others_bytes < weight_bytes * 3 // 4
    vramgov.unwrap(model)
    assert {weight.device.type for weight in model.parameters()} == {DEVICE}


def test_a_budget_below_the_floor_changes_nothing():
    model, batch, loss_of = models.gpt2()
    optimizer = adamw(model.to(DEVICE))
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with pytest.raises(vramgov.DoesNotFit, match=r"floor of at least .* set by"):
        vramgov.wrap(model, optimizer, "1MiB")
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    assert not any("forward" in vars(module) for module in model.modules())
    train(model, optimizer, batch, loss_of, steps=1)


@cpu_only
def test_a_batch_that_cannot_fit_names_the_block():
    with wrapped(stack(models.Coupled, samples=4096), None) as (model, optimizer, batch, loss_of):
        weight_bytes = sum(weight.nbytes for weight in model.parameters())
        vramgov.wrap(model, budget=held_bytes() + weight_bytes + 8 * MIB)
        with pytest.raises(vramgov.DoesNotFit, match=r"ward pass of \d on this batch"):
            loss_of(model, batch).backward()
        train(model, optimizer, stack(samples=16)[1], loss_of)


@cpu_only
def test_a_backward_pass_that_cannot_fit_names_the_block():
    class Greedy(Block):
        def forward(self, x):
            result = super().forward(x)
            if len(x) > 16:
                result.register_hook(lambda gradient: gradient + torch.empty(64 * MIB)[:0].sum())
            return result

    model = nn.Sequential(Greedy(), Greedy(), Block(), Block(), nn.Linear(128, 10))
    made = model, *stack(samples=32)[1:]
    with wrapped(made, held_bytes() + 32 * MIB) as (model, optimizer, batch, loss_of):
        loss, least_mib = loss_of(model, batch), held_bytes() / MIB + 256
        with pytest.raises(vramgov.DoesNotFit, match=r"backward pass of \d") as refusal:
            loss.backward()
        assert least_mib <= refusal.value.needed_bytes / MIB < 1.1 * least_mib
        assert all(weight.grad is None for weight in model.parameters())
        train(model, optimizer, stack(samples=16)[1], loss_of)
        assert vramgov.plan_of(model)


@cpu_only
def test_after_a_planned_backward_pass_has_failed_the_plan_is_leaner():
    with wrapped(stack(), held_bytes() + 64 * MIB) as (model, optimizer, batch, loss_of):
        train(model, optimizer, batch, loss_of, steps=2)
        before, loss = vramgov.plan_of(model), loss_of(model, batch)
        loss.register_hook(lambda _: torch.empty(64 * MIB))
        with pytest.raises(RuntimeError, match="memory"):
            loss.backward()
        del loss
        train(model, optimizer, batch, loss_of, steps=1)
        assert vramgov.plan_of(model).peak_bytes < before.peak_bytes


@cpu_only
def test_another_models_failure_leaves_a_wrapped_one_alone():
    with wrapped(stack(samples=16), held_bytes() + 64 * MIB) as (model, *rest):
        train(model, *rest, steps=2)
        loss = nn.Linear(1, 1)(torch.ones(1))
        loss.register_hook(lambda _: torch.empty(64 * MIB))
        for _ in range(30):  # each would make the plan leaner, down to a refusal
            with pytest.raises(RuntimeError, match="memory"):
                loss.backward()
        assert all(weight.grad is not None for weight in model.parameters())
        train(model, *rest, steps=1)
        assert not vramgov.plan_of(model).savings


def test_thawed_parameters_are_measured():
    made = stack()
    made[0][:4].requires_grad_(False)
    with wrapped(made, "4GiB", models.momentum) as (model, *rest):
        train(model, *rest, steps=2)
        model.requires_grad_(True)
        assert train(model, *rest) == pytest.approx(vramgov.plan_of(model).peak_bytes, rel=0.03)
        planner = executor_of(model).planner
        for is_trained in False, True:  # as a GAN's discriminator is
            model[0].requires_grad_(is_trained)
            train(model, *rest, steps=1)
        assert executor_of(model).planner is planner


def test_a_second_wrapped_model_plans_within_the_first_ones_budget():
    samples, room_bytes = (2048, 40 * MIB) if DEVICE == "cpu" else (16384, 300 * MIB)
    overhead_bytes = memory().supply().overhead_bytes
    most_bytes = held_bytes() + room_bytes
    with wrapped(stack(samples=1), most_bytes + overhead_bytes) as (first, *_):
        with wrapped(stack(samples=samples), "4GiB") as (second, *rest):
            assert train(second, *rest, steps=2) <= most_bytes
            assert vramgov.plan_of(second).savings
            vramgov.unwrap(first)
            assert train(second, *rest, steps=1) > most_bytes
            assert DEVICE == "cpu" or _torch.uses_expandable_segments()


def test_a_governors_budget_holds_beside_a_wrapped_model():
    model = stack()[0].to(DEVICE)
    budget_bytes = held_bytes() + memory().supply().overhead_bytes + 128 * MIB
    with wrapped(stack(samples=1), None):
        with vramgov.Governor(model, adamw(model), budget=budget_bytes) as governor:
            governor.step(torch.rand(8, 128), lambda x: model(x).mean())
            with pytest.raises(RuntimeError, match="memory"):
                torch.empty(64 * MIB, device=DEVICE)
        assert torch.empty(64 * MIB, device=DEVICE).nbytes == 256 * MIB


@pytest.mark.skipif(DEVICE != "cuda", reason="only a card's copies run ahead")
@pytest.mark.parametrize(("casts", "samples"), [(False, 4096), (True, 2048)])
def test_on_a_card_every_budget_holds_and_the_peak_is_within_three_percent(casts, samples):
    def loss_of(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=casts):
            return models.classify_images(model, batch)

    with torch.device(DEVICE):
        model = nn.Sequential(*(Block(1024) for _ in range(6)), nn.Linear(1024, 16384))
        batch = {"x": torch.rand(samples, 1024), "y": torch.zeros(samples, dtype=torch.long)}
    overhead_bytes, windows = memory().supply().overhead_bytes, 0
    with wrapped((model, batch, loss_of)) as (model, *rest):
        least_bytes = train(model, *rest, steps=2)
        for factor in (1.4, 1.7, 2, 2.5, 3, 4, 6, 8):
            vramgov.wrap(model, budget=int(factor * least_bytes) + overhead_bytes)
            peak_bytes = train(model, *rest, steps=2)
            assert memory().usage().reserved_bytes <= factor * least_bytes
            assert vramgov.plan_of(model).peak_bytes == pytest.approx(peak_bytes, rel=0.03)
            windows += executor_of(model).plan.window_bytes > 0
    assert windows
