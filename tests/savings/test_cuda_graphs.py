"""torch.compile with CUDA graphs, imitated on the CPU.

torch's own `cudagraphify_impl` decides whether a call is recorded. What it records here keeps the
rules of a graph pool: outputs and gradients lie in static buffers that the next generation
overwrites, and the pool is freed only by a reset.
"""

import copy
from contextlib import closing

import pytest
import torch
from torch._inductor import cudagraph_trees
from torch.nn import functional as F

import vramgov
from support.graph_pool import Pool
from support.training import (
    assert_match,
    at_most,
    cpu_only,
    gradients,
    held_bytes,
    mlp,
    relative_error,
    sgd,
    table,
)
from vramgov._adapters.framework_governor import FrameworkGovernor

pytestmark = cpu_only


@pytest.fixture
def pool(monkeypatch):
    torch.compiler.reset()
    pool = Pool()
    monkeypatch.setattr(cudagraph_trees, "cudagraphify", pool.record)
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", pool.reset)
    monkeypatch.setattr(cudagraph_trees, "mark_running_backward", lambda _: None, raising=False)
    monkeypatch.setattr(cudagraph_trees.local, "tree_manager_containers", pool.containers)
    yield pool
    torch.compiler.reset()


def loss_of(model, batch):
    logits = model(batch["x"])
    return F.cross_entropy(logits, batch["y"]), logits


def plain_gradients(model, batches):
    model.zero_grad()
    for batch in batches:
        loss_of(model, batch)[0].backward()
    return gradients(model)


def test_the_imitation_spoils_plain_accumulation(pool):
    model, batches = mlp(6, 7, 5), [table(4), table(4)]
    spoiled = plain_gradients(pool.compile(copy.deepcopy(model)), batches)
    assert not relative_error(spoiled, plain_gradients(model, batches)) < 0.01


@pytest.mark.parametrize("loss_inside", [False, True])
def test_whole_batches_replay_and_micro_batches_do_not(pool, loss_inside):
    model = mlp(6, 7, 5)
    twin, inner = copy.deepcopy(model), model if loss_inside else pool.compile(model)
    function = lambda batch: loss_of(inner, batch)  # noqa: E731
    function = pool.compile(function) if loss_inside else function
    optimizer, actual, expected = sgd(twin), [], []
    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        for samples in 4, 4, 12, 4, 12:
            batch, replays, launches = table(samples), pool.replays, pool.launches
            result = governor.step(batch, function)
            assert (pool.replays > replays) == (samples == 4) and pool.launches > launches
            actual += [result.loss, result.extras]
            expected += loss_of(twin, batch)
            plain_gradients(twin, [batch])
            optimizer.step()
    assert_match([*actual, *model.parameters()], [*expected, *twin.parameters()])


def test_outputs_of_map_outlive_the_next_replay(pool):
    model = mlp(6, 7, 5)
    compiled, batches = pool.compile(model), [table(samples)["x"] for samples in (4, 12, 4)]
    with vramgov.Governor(model, policy=at_most(4)) as governor:
        outputs = [governor.map(batch, compiled) for batch in batches]
    assert pool.replays == 2
    assert_match(outputs, map(model, batches))


def test_a_framework_accumulates_over_replays(pool):
    model = mlp(6, 7, 5)
    twin, compiled, batches = copy.deepcopy(model), pool.compile(model), [table(4), table(4)]
    with closing(FrameworkGovernor(model, sgd(model), None, {})) as governor:
        for batch in batches:
            governor.loss(batch, lambda part: loss_of(compiled, part), 1.0)[0].backward()
    assert pool.replays == 4
    assert_match(gradients(model), plain_gradients(twin, batches))


@pytest.mark.parametrize("room_mib", [1, -8])
def test_the_pool_is_freed_when_memory_is_short(pool, room_mib):
    """With room left, an allocation fails. With none, a replay would not notice the budget."""
    model = mlp(6, 7, 5)
    twin, compiled, pool.extra_bytes = copy.deepcopy(model), pool.compile(model), 32 << 20
    optimizer = sgd(twin)

    def function(batch):
        torch.empty(max(room_mib, 0) * (4 << 20), dtype=torch.uint8)
        return loss_of(compiled, batch)

    with vramgov.Governor(model, sgd(model), savings=False) as governor:
        for step in range(3):
            result = governor.step(batch := table(4), function)
            assert sum(result.pieces) == 4 and bool(pool.buffers) == (step == 0)
            governor.budget = governor.budget or held_bytes() + (room_mib << 20)
            plain_gradients(twin, [batch])
            optimizer.step()
    assert_match(model.parameters(), twin.parameters())
