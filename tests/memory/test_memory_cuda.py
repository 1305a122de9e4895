"""The CUDA hooks and the card's sensor."""

import os
import threading
import time

import pytest
import torch

from support.memory_helpers import MIB, eventually, neighbour
from support.processes import (
    EXPANDABLE_CARD,
    Worker,
    card_with_segments,
    on_card,
    runs_in,
)
from vramgov import _core, _memory, dryrun

pytestmark = [pytest.mark.whole_gpu, runs_in(card_with_segments(False), EXPANDABLE_CARD)]

CUDA = torch.device("cuda")
ALIVE_AT_EXIT = []
# A real driver rounds, and keeps page tables.
TOLERANCE = 0 if dryrun.active() else 64 * MIB


def block(size_bytes, device=CUDA):
    return torch.empty(size_bytes, dtype=torch.uint8, device=device)


def assert_agrees(memory, index=0):
    usage = memory.usage()
    assert usage.allocated_bytes == torch.cuda.memory_allocated(index)
    assert usage.reserved_bytes == torch.cuda.memory_reserved(index)


@pytest.fixture(scope="module")
def memory():
    """Attached late: segments from before count, and are credited, in part too."""
    expandable = "expandable_segments:True" in os.environ["PYTORCH_CUDA_ALLOC_CONF"]
    held = [block(size) for size in (100, 300 * MIB, 64 * MIB, 5 * MIB)]
    assert {each["is_expandable"] for each in torch.cuda.memory_snapshot()} == {expandable}
    memory = _memory.attach(CUDA)
    assert memory.exact
    assert memory is _memory.attach(torch.device("cuda:0"))
    while held:
        assert_agrees(memory)
        del held[len(held) // 2]
        torch.cuda.empty_cache()
    assert memory.usage().reserved_bytes == 0
    assert memory.usage().releases > 0
    yield memory
    # The interpreter exits with the sampler running and a tensor alive.
    memory.open(None)
    ALIVE_AT_EXIT.append(block(MIB))


def test_going_over_is_torchs_own_error(memory):
    memory.restart_peak()
    memory.set_limit(200 * MIB)
    try:
        held = block(100 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(500 * MIB)
        assert memory.usage().refused_bytes == 600 * MIB
        assert_agrees(memory)
        block(60 * MIB)
        block(80 * MIB)  # torch makes room by emptying its cache
        assert torch.cuda.memory_reserved() <= 200 * MIB
    finally:
        memory.set_limit(_core.UNLIMITED)
    del held
    block(500 * MIB)
    assert_agrees(memory)


def test_our_peak_is_not_torchs(memory):
    block(400 * MIB)
    record = torch.cuda.max_memory_allocated()
    memory.restart_peak()
    block(40 * MIB)
    assert (memory.usage().peak_bytes, memory.usage().refused_bytes) == (40 * MIB, 0)
    assert torch.cuda.max_memory_allocated() == record >= 400 * MIB


def test_a_lower_limit_empties_the_cache(memory):
    block(400 * MIB)
    releases = memory.usage().releases
    memory.set_limit(100 * MIB)
    memory.set_limit(_core.UNLIMITED)
    assert torch.cuda.memory_reserved() == memory.usage().reserved_bytes == 0
    assert memory.usage().releases > releases


def test_a_full_card_is_no_refusal(memory):
    memory.restart_peak()
    with pytest.raises(torch.OutOfMemoryError):
        block(torch.cuda.mem_get_info()[0] + 512 * MIB)
    assert memory.usage().refused_bytes == 0
    assert_agrees(memory)


def test_threads_keep_the_limit(memory):
    def work(seed):
        held = []
        for size in torch.randint(
            1, 60 * MIB, (200,), generator=torch.Generator().manual_seed(seed)
        ):
            try:
                held = [*held[-2:], block(int(size))]
            except torch.OutOfMemoryError:
                held.clear()

    memory.restart_peak()
    torch.cuda.reset_peak_memory_stats()
    memory.set_limit(160 * MIB)
    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    memory.set_limit(_core.UNLIMITED)
    assert memory.usage().refused_bytes > 0
    assert memory.usage().peak_bytes == torch.cuda.max_memory_allocated()
    assert torch.cuda.max_memory_reserved() <= 160 * MIB
    assert_agrees(memory)


def test_our_own_churn_moves_no_figure(memory):
    memory.open(None)
    before = memory.supply()
    assert before.alone_bytes == before.now_bytes
    assert before.keep_free_bytes == 128 * MIB
    if dryrun.active():
        assert (before.overhead_bytes, before.now_bytes) == (300 * MIB, (8192 - 300) * MIB)
    deadline = time.monotonic() + 0.3
    while time.monotonic() < deadline:
        block(1000 * MIB)
        memory.release_cache()
    after = memory.supply()
    memory.close()
    assert before.now_bytes - after.low_bytes <= TOLERANCE
    assert abs(after.overhead_bytes - before.overhead_bytes) <= TOLERANCE


def test_a_neighbour_is_seen(memory):
    alone = memory.supply()
    with neighbour("card") as hold:
        idle = memory.supply()
        hold(1024 * MIB)
        busy = memory.supply()
        assert abs(idle.now_bytes - busy.now_bytes - 1024 * MIB) <= TOLERANCE
        assert busy.alone_bytes >= alone.now_bytes - TOLERANCE
        assert abs(busy.overhead_bytes - alone.overhead_bytes) <= TOLERANCE

        def spike_is_noticed():
            memory.supply()
            hold(1024 * MIB)
            time.sleep(0.05)
            hold(0)
            supply = memory.supply()
            return supply.now_bytes - supply.low_bytes >= 1024 * MIB - TOLERANCE

        hold(0)
        memory.open(None)
        assert eventually(spike_is_noticed)
        memory.close()
    assert eventually(lambda: (supply := memory.supply()).alone_bytes == supply.now_bytes)


def test_healthy_steps_never_wait_for_the_device(memory):
    model = torch.nn.Linear(512, 512, device=CUDA)

    def step():
        memory.set_limit(memory.supply().now_bytes)
        memory.restart_peak()
        model(torch.ones(64, 512, device=CUDA)).sum().backward()
        return memory.usage().releases, dryrun.synchronisations() if dryrun.active() else None

    memory.open(None)
    assert len({step() for _ in range(10)}) == 1
    memory.close()
    memory.set_limit(_core.UNLIMITED)
    assert_agrees(memory)


@on_card(scope="function")
def test_falling_back_on_torchs_own_cap():
    torch.cuda.set_per_process_memory_fraction(0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
        with pytest.warns(RuntimeWarning, match="its backend is cudaMallocAsync"):
            memory = _memory.attach(CUDA)
    assert not memory.exact
    memory.open(None)
    before = memory.supply()
    block(400 * MIB)
    assert memory.usage().peak_bytes == 400 * MIB
    assert abs(memory.supply().low_bytes - before.now_bytes) <= TOLERANCE
    memory.set_limit(200 * MIB)
    assert (memory.usage().reserved_bytes, memory.usage().releases) == (0, 1)
    memory.restart_peak()
    held = block(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(500 * MIB)
    assert memory.usage().refused_bytes > 200 * MIB
    assert memory.usage().peak_bytes == held.nbytes
    assert torch.cuda.max_memory_allocated() == 400 * MIB
    memory.set_limit(_core.UNLIMITED)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)
    memory.close()


@runs_in(*(Worker(fault, {fault: True}) for fault in ("foreign_pids", "nvml_denied")))
def test_unknown_overhead_is_an_allowance():
    memory = _memory.attach(CUDA)
    alone = memory.supply()
    assert (alone.overhead_bytes, alone.alone_bytes) == (768 * MIB, alone.now_bytes)
    with neighbour("card") as hold:
        hold(2048 * MIB)
        busy = memory.supply()
    assert busy.now_bytes == alone.now_bytes - (2048 + 300) * MIB
    assert (busy.overhead_bytes, busy.alone_bytes) == (768 * MIB, (8192 - 768) * MIB)


@pytest.fixture
def neighbour_on_device_0():
    with neighbour("card", {**os.environ, "CUDA_VISIBLE_DEVICES": "0"}) as hold:
        hold(1024 * MIB)
        yield


@on_card(count=3, env={"CUDA_VISIBLE_DEVICES": "2,0"})
def test_devices_are_told_apart(neighbour_on_device_0):
    """The machine's device 0 is our device 1."""
    quiet = _memory.attach(torch.device("cuda:0"))
    held = block(300 * MIB, "cuda:1")
    shared = _memory.attach(torch.device("cuda:1"))
    assert quiet.supply().alone_bytes == quiet.supply().now_bytes
    assert shared.supply().alone_bytes - shared.supply().now_bytes == (1024 + 300) * MIB
    assert quiet.supply().overhead_bytes == shared.supply().overhead_bytes == 300 * MIB
    quiet.set_limit(100 * MIB)
    block(200 * MIB, "cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        block(200 * MIB, "cuda:0")
    del held
    shared.release_cache()
    assert_agrees(quiet, 0)
    assert_agrees(shared, 1)
