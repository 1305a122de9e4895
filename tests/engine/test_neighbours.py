"""Training beside a real second process."""

import copy
import gc
import logging
import threading
import time

import pytest
import torch

import vramgov
from engine.test_budget import bytes_per_sample, loss_of, network, samples, step
from support.processes import (
    also_on_both_allocators,
)
from support.training import DEVICE, assert_match, plain_step, sgd
from vramgov import _memory
from vramgov.chaos import Neighbour

pytestmark = [also_on_both_allocators, pytest.mark.alone]

# RAM moves by tens of MiB on its own, so a sample must be much larger than that.
POSITIONS = 16384


@pytest.fixture
def shared():
    """A model, a batch, a policy that leaves room for all of it, and a neighbour."""
    gc.collect()
    model = network()
    x = samples(8, POSITIONS)
    each = bytes_per_sample(model) * POSITIONS / samples(1).shape[1]
    with Neighbour(0 if DEVICE == "cuda" else None) as neighbour:
        memory = _memory.attach(torch.device(DEVICE))
        memory.release_cache()
        keep_free = int(memory.supply().now_bytes - memory.usage().reserved_bytes - 10 * each)
        yield model, x, keep_free, lambda left: neighbour.hold(int((10 - left) * each))


def test_it_follows_a_neighbour_down_and_up(shared):
    model, x, keep_free, leave_room_for = shared
    twin = copy.deepcopy(model)
    counts = []
    with vramgov.Governor(
        model, sgd(model), policy=vramgov.Policy(keep_free=keep_free)
    ) as governor:
        for room in (10, 2.6, 2.6, *[10] * 10):
            leave_room_for(room)
            counts.append(len(step(governor, model, x).pieces))
            if len(counts) > 3 and counts[-1] == 1:
                break
    assert counts[0] == 1, counts
    assert min(counts[1:3]) >= 3
    assert counts[-1] == 1, counts
    optimizer = sgd(twin)
    for _ in counts:
        plain_step(twin, optimizer, x, loss_of)
    assert_match(model.parameters(), twin.parameters())


def test_a_spike_between_two_steps_is_noticed(shared):
    model, x, keep_free, leave_room_for = shared
    with vramgov.Governor(
        model, sgd(model), policy=vramgov.Policy(keep_free=keep_free)
    ) as governor:
        assert step(governor, model, x).pieces == [8]
        _memory.attach(torch.device(DEVICE)).release_cache()
        leave_room_for(4.6)
        time.sleep(0.1)
        leave_room_for(10)
        assert len(step(governor, model, x).pieces) > 1


def test_it_waits_for_a_neighbour_that_leaves_nothing(shared, caplog):
    model, x, keep_free, leave_room_for = shared

    class Leave(logging.Handler):
        def emit(self, record):
            threading.Timer(0.3, leave_room_for, [10]).start()

    leave_room_for(0)
    impatient = vramgov.Policy(keep_free=keep_free, max_wait="200ms")
    with vramgov.Governor(model, sgd(model), policy=impatient) as governor:
        with pytest.raises(vramgov.DoesNotFit, match="max_wait"):
            step(governor, model, x)

    logging.getLogger("vramgov").addHandler(handler := Leave(logging.WARNING))
    try:
        policy = vramgov.Policy(keep_free=keep_free, max_wait=60)
        with vramgov.Governor(model, sgd(model), policy=policy) as governor:
            assert sum(step(governor, model, x).pieces) == 8
    finally:
        logging.getLogger("vramgov").removeHandler(handler)
    assert "Waiting for memory" in caplog.text
