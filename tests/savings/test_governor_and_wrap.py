"""A governor, alone or in an adapter, finishes what `wrap` finishes in the same budgets."""

import gc

import pytest
import torch
from torch import nn

import vramgov
from support import savings_models as models
from support.processes import on_card
from support.savings_models import MIB, Block, adamw
from support.training import held_bytes, sgd
from vramgov import _torch
from vramgov._adapters.framework_governor import FrameworkGovernor

pytestmark = on_card(scope="package")


def mean_square(model, batch):
    return model(batch).square().mean()


def blocks(count=3, width=1024):
    return nn.Sequential(*(Block(width) for _ in range(count)))


def long_sample():
    return blocks(), [torch.rand(1, 8192, 1024)] * 2, mean_square


def growing_samples():
    return blocks(), [torch.rand(1, length, 1024) for length in (2048, 12000, 9000)], mean_square


def large_weights():
    return blocks(2, 2048), [torch.rand(1, 64, 2048)] * 2, mean_square


def coupled_batch():
    batch = {"x": torch.rand(8, 3, 256, 256), "y": torch.randint(4, (8, 256, 256))}
    return models.UNet(), [batch] * 2, models.classify_images


def printing_function():
    def loss_of(model, batch):
        print("A step begins.")
        return mean_square(model, batch)

    return *long_sample()[:2], loss_of


def by_wrap(model, optimizer, batches, loss_of, **budgets):
    try:
        vramgov.wrap(model, optimizer, **budgets)
        for batch in batches:
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        vramgov.unwrap(model)


def by_governor(model, optimizer, batches, loss_of, **budgets):
    with vramgov.Governor(model, optimizer, **budgets) as governor:
        for batch in batches:
            governor.step(batch, lambda part: loss_of(model, part))


def by_adapter(model, optimizer, batches, loss_of, **budgets):
    governor = FrameworkGovernor(model, optimizer, None, budgets)
    try:
        for batch in batches:
            governor.loss(batch, lambda part: loss_of(model, part), 1.0)[0].backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        governor.close()


def empty_the_card():
    gc.collect()
    _torch.free_cublas_workspaces()
    torch.cuda.empty_cache()


def run(loop, job, room_mib, host_budget):
    empty_the_card()
    budget_bytes = held_bytes() + room_mib * MIB
    with torch.device("cuda"):
        model, batches, loss_of = job()
    loop(model, adamw(model), batches, loss_of, budget=budget_bytes, host_budget=host_budget)


def least_room_mib_of_wrap(job, host_budget):
    too_little, enough = 0, 2048
    while enough - too_little > 32:
        middle = (too_little + enough) // 2
        try:
            run(by_wrap, job, middle, host_budget)
            enough = middle
        except (vramgov.DoesNotFit, torch.OutOfMemoryError):
            too_little = middle
    assert enough < 2048
    return enough


@pytest.mark.parametrize(
    ("job", "host_budget"),
    [
        (long_sample, None),
        (large_weights, None),
        (coupled_batch, "400MiB"),
        (growing_samples, "300MiB"),
        (printing_function, "300MiB"),
    ],
)
def test_the_least_budget_of_wrap_is_enough(job, host_budget):
    room_mib = least_room_mib_of_wrap(job, host_budget)
    for loop in by_governor, by_adapter:
        run(loop, job, room_mib, host_budget)


def fragmenting(model, batch):
    """It needs 450 MiB, and with fixed segments 700."""
    large = batch.new_empty(300 * MIB, dtype=torch.uint8)
    del large
    pinning = batch.new_empty(50 * MIB, dtype=torch.uint8)
    return mean_square(model, batch) + batch.new_empty(400 * MIB, dtype=torch.uint8)[0] + pinning[0]


@pytest.mark.parametrize("loop", [by_governor, by_adapter])
@pytest.mark.parametrize("has_budget", [False, True])
def test_fragments_refuse_no_step(loop, has_budget):
    empty_the_card()
    model, size_bytes = nn.Linear(4, 4).cuda(), held_bytes() + 600 * MIB
    with vramgov.limit(size_bytes):
        budget = size_bytes if has_budget else None
        loop(model, sgd(model), [torch.rand(1, 4)] * 2, fragmenting, budget=budget, savings=False)
    assert not _torch.uses_expandable_segments()


def test_a_governor_with_room_and_no_budget_leaves_the_segments_fixed():
    model = nn.Linear(4, 4).cuda()
    with vramgov.Governor(model, sgd(model)) as governor:
        governor.step(torch.rand(2, 4), lambda batch: mean_square(model, batch))
        assert not _torch.uses_expandable_segments()
        governor.budget = "4GiB"
        assert _torch.uses_expandable_segments()


def test_the_users_own_allocator_settings_are_kept():
    def settings():
        return torch.cuda.memory._snapshot()["allocator_settings"]

    model = nn.Linear(4, 4).cuda()
    try:
        for text, expands in ("max_split_size_mb:64", True), ("expandable_segments:False", False):
            torch._C._accelerator_setAllocatorSettings(text)
            before = settings()
            with vramgov.Governor(model, sgd(model), budget="4GiB"):
                assert settings() == before | {"expandable_segments": expands}
            assert settings() == before
    finally:
        torch._C._accelerator_setAllocatorSettings("")


@on_card(lacks=["host_pages"])
def test_a_driver_that_could_no_longer_spill_keeps_fixed_segments_until_they_fail():
    model = nn.Linear(4, 4).cuda()
    with vramgov.Governor(model, sgd(model), budget=held_bytes() + 600 * MIB) as governor:
        assert not _torch.uses_expandable_segments()
        assert governor.step(torch.rand(1, 4), lambda x: fragmenting(model, x)).retries == 1
        assert _torch.uses_expandable_segments()
