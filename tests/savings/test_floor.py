"""`DoesNotFit.needed_bytes` is a budget that works, and is near the least that does."""

import gc
import re

import pytest
import torch
from torch import nn

import vramgov
from support import savings_models as models
from support.processes import also_on_card
from support.savings_models import MIB, Block, adamw, held_bytes, memory, stack
from support.training import DEVICE, on_device
from vramgov import _core, _torch
from vramgov._adapters.framework_governor import FrameworkGovernor

pytestmark = also_on_card

SCALE = 1 if DEVICE == "cpu" else 16


def coupled():
    return stack(models.Coupled, samples=2048 * SCALE)


def images():
    model, _, loss_of = models.unet()
    side = 48 if DEVICE == "cpu" else 256
    return (
        model,
        {"x": torch.rand(4, 3, side, side), "y": torch.zeros(4, side, side).long()},
        loss_of,
    )


def wide():
    width = 256 if DEVICE == "cpu" else 2048
    model = nn.Sequential(Block(width), Block(width))
    return model, torch.rand(1, 512 * SCALE, width), lambda model, x: model(x).square().mean()


def by_wrap(model, optimizer, batch, loss_of, budget, finished):
    try:
        vramgov.wrap(model, optimizer, budget)
        for _ in range(3):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            finished.append(True)
    finally:
        vramgov.unwrap(model)


def by_governor(model, optimizer, batch, loss_of, budget, finished, **options):
    with vramgov.Governor(model, optimizer, budget=budget, **options) as governor:
        for _ in range(3):
            finished.append(governor.step(batch, lambda part: loss_of(model, part)))


def without_savings(*arguments):
    by_governor(*arguments, savings=False)


def by_adapter(model, optimizer, batch, loss_of, budget, finished):
    governor = FrameworkGovernor(model, optimizer, None, {"budget": budget})
    try:
        for _ in range(3):
            governor.loss(batch, lambda part: loss_of(model, part), 1.0)[0].backward()
            optimizer.step()
            optimizer.zero_grad()
            finished.append(True)
    finally:
        governor.close()


def base_bytes():
    _torch.release_last_backward(torch.device(DEVICE))
    held = held_bytes()
    memory().release_cache()
    return held + memory().supply().overhead_bytes


def refusal_of(loop, job, room_bytes):
    """Its message and the room that it asks for, or None if three steps have finished."""
    base, finished = base_bytes(), []
    model, batch, loss_of = job()
    model, batch = model.to(DEVICE), on_device(batch)
    try:
        loop(model, adamw(model), batch, loss_of, base + room_bytes, finished)
    except vramgov.DoesNotFit as error:
        assert not finished
        named = re.search(r"Raise the budget to ([\d.]+ \w+)", str(error))[1]
        assert _core.parse_size(named, "size") == error.needed_bytes
        return str(error), error.needed_bytes - base
    return None


@pytest.mark.parametrize(
    ("loop", "job"),
    [
        *((by_wrap, job) for job in (coupled, images, wide)),
        (by_governor, coupled),
        *(pytest.param(by_governor, job, marks=pytest.mark.exhaustive) for job in (images, wide)),
        (by_adapter, coupled),
        (without_savings, coupled),
    ],
)
def test_the_figure_works_at_once_and_a_fifth_less_does_not(loop, job):
    assert refusal_of(loop, job, 2048 * MIB) is None  # which loads the libraries
    _, room_bytes = refusal_of(loop, job, (4 if DEVICE == "cpu" else 60) * MIB)
    assert refusal_of(loop, job, room_bytes) is None
    context_bytes = memory().supply().overhead_bytes
    less_bytes = int((room_bytes + context_bytes) / 1.25) - context_bytes
    _, again_bytes = refusal_of(loop, job, less_bytes)
    assert refusal_of(loop, job, again_bytes) is None


def test_a_smaller_batch_is_named_only_where_it_helps():
    def few_rows():
        width = 512 if DEVICE == "cpu" else 2048
        return nn.Sequential(Block(width), Block(width)), torch.rand(4, width), wide()[2]

    room_bytes = (3 if DEVICE == "cpu" else 60) * MIB
    assert "smaller batch" not in refusal_of(by_wrap, few_rows, room_bytes)[0]
    floor_bytes = refusal_of(by_wrap, coupled, room_bytes)[1]
    assert "smaller batch" in refusal_of(by_wrap, coupled, floor_bytes // 2)[0]
    assert refusal_of(by_wrap, lambda: stack(models.Coupled, 256 * SCALE), floor_bytes // 2) is None


def test_the_figure_covers_the_larger_of_two_models():
    def train(room_bytes):
        base = base_bytes()
        pair = [
            nn.Sequential(models.Coupled(width), models.Coupled(width)).to(DEVICE)
            for width in (32, 128)
        ]
        optimizers = [*map(adamw, pair)]
        try:
            for model, optimizer in zip(pair, optimizers, strict=True):
                vramgov.wrap(model, optimizer, base + room_bytes)
            for _ in range(2):
                for model, optimizer in zip(pair, optimizers, strict=True):
                    width = model[0].up.in_features
                    model(torch.rand(4096 * SCALE, width, device=DEVICE)).mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
        except vramgov.DoesNotFit as error:
            return error.needed_bytes - base
        finally:
            for model in pair:
                vramgov.unwrap(model)
        return None

    room_bytes = train(3 * MIB * SCALE)
    gc.collect()
    assert room_bytes and train(room_bytes) is None


def test_once_a_step_has_passed_a_larger_batch_spills_unless_it_is_far_larger(caplog):
    needed_bytes = refusal_of(by_wrap, coupled, (4 if DEVICE == "cpu" else 60) * MIB)[1]
    budget, (model, _, loss_of) = base_bytes() + needed_bytes, coupled()
    optimizer = adamw(model.to(DEVICE))

    def step(factor):
        loss_of(model, on_device(stack(samples=int(2048 * SCALE * factor))[1])).backward()
        optimizer.step()
        optimizer.zero_grad()

    vramgov.wrap(model, optimizer, budget)
    try:
        for factor in 1, 1.6, 1.6, 1:
            step(factor)
        assert "its steps may spill" in caplog.text and not memory().usage().spilled_bytes
        with pytest.raises(vramgov.DoesNotFit):
            step(4)
        step(1)
    finally:
        vramgov.unwrap(model)
