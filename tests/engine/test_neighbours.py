"""Training beside a neighbour, which on a card is a real second process.

On the CPU its readings are scripted, since any other program on the machine moves the real ones.
memory/test_sensors_host.py has the host's sensor beside a real process.
"""

import contextlib
import copy
import logging
import threading
import time
from functools import partial
from itertools import pairwise

import pytest
import torch

import vramgov
from engine.test_budget import bytes_per_sample, loss_of, network, samples, step
from support.memory_helpers import eventually
from support.processes import also_on_both_allocators
from support.training import DEVICE, assert_match, limited_bytes, plain_step, sgd
from vramgov import _core, _memory
from vramgov.chaos import Neighbour

pytestmark = [also_on_both_allocators, pytest.mark.whole_gpu]


class ScriptedNeighbour:
    ALONE_BYTES = 1 << 40

    def __init__(self):
        self._held_bytes = self._most_bytes = 0

    def hold(self, size_bytes):
        self._held_bytes, self._most_bytes = size_bytes, max(self._most_bytes, size_bytes)

    def supply(self):
        low_bytes, self._most_bytes = self.ALONE_BYTES - self._most_bytes, self._held_bytes
        return _core.Supply(self.ALONE_BYTES - self._held_bytes, low_bytes, self.ALONE_BYTES)


@pytest.fixture
def shared(monkeypatch):
    """A model, a batch, a policy that leaves room for all of it, and a neighbour."""
    model = network()
    x, each = samples(8), bytes_per_sample(model)
    memory = _memory.attach(torch.device(DEVICE))
    with contextlib.ExitStack() as stack:
        if DEVICE == "cuda":
            neighbour = stack.enter_context(Neighbour(0))
        else:
            neighbour = ScriptedNeighbour()
            monkeypatch.setattr(memory, "supply", neighbour.supply)
        memory.release_cache()
        keep_free = int(memory.supply().now_bytes - limited_bytes() - 10 * each)

        def leave_room_for(left, free_bytes=10 * each):
            neighbour.hold(int(free_bytes - left * each))

        yield model, x, keep_free, leave_room_for


def test_wrap_follows_a_neighbour_and_survives_one_that_comes_within_a_step(shared):
    model, x, _, _ = shared
    memory, twin = _memory.attach(torch.device(DEVICE)), copy.deepcopy(model)
    optimizer, x, each = sgd(model), x.to(DEVICE), bytes_per_sample(model)
    memory.release_cache()
    supply = memory.supply()
    free_bytes = supply.now_bytes - supply.keep_free_bytes - limited_bytes()
    leave_room_for = partial(shared[3], free_bytes=free_bytes)
    leave_room_for(40)
    vramgov.wrap(model, optimizer, limited_bytes() + supply.overhead_bytes + 20 * each)
    try:
        peaks = []
        for before, within in pairwise((40, 40, 40, 5, 5, 5, 40, 40, 40, 40)):
            leave_room_for(before)
            optimizer.zero_grad()
            with model[0].register_forward_hook(lambda *_, left=within: leave_room_for(left)):
                loss_of(model, x).backward()
            optimizer.step()
            peaks.append(vramgov.plan_of(model) and vramgov.plan_of(model).peak_bytes)
            memory.release_cache()
        assert peaks[4] < 0.8 * peaks[1] and peaks[-1] > 0.95 * peaks[1], peaks
        assert not memory.usage().spilled_bytes
    finally:
        vramgov.unwrap(model)
    twin_optimizer = sgd(twin)
    for _ in peaks:
        plain_step(twin, twin_optimizer, x, loss_of)
    assert_match(model.parameters(), twin.parameters(), 1e-5)


@pytest.mark.cpu_only
def test_wrap_waits_for_a_neighbour_if_it_cannot_spill(shared, caplog):
    model, x, _, leave_room_for = shared
    optimizer, supply = sgd(model), _memory.attach(torch.device(DEVICE)).supply()
    free_bytes = supply.now_bytes - limited_bytes()
    vramgov.wrap(model, optimizer, "1GiB", host_budget=0)

    def leave():
        eventually(lambda: "Waiting" in caplog.text)
        leave_room_for(40, free_bytes)

    leaving = threading.Thread(target=leave)
    try:
        for _ in range(2):
            plain_step(model, optimizer, x, loss_of)
        leave_room_for(0, free_bytes)
        leaving.start()
        plain_step(model, optimizer, x, loss_of)
        assert "Waiting for memory" in caplog.text
    finally:
        leaving.join()
        vramgov.unwrap(model)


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

        def splits_after_a_spike():
            _memory.attach(torch.device(DEVICE)).release_cache()
            leave_room_for(4.6)
            time.sleep(0.1)
            leave_room_for(10)
            return len(step(governor, model, x).pieces) > 1

        assert eventually(splits_after_a_spike)  # on a busy machine the sampler may get no turn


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
