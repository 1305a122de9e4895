"""A governor's limit as scopes, and spilling in place of a refusal within one."""

import contextlib
import gc
import os

import pytest
import torch

from support.processes import also_on_both_allocators
from support.training import DEVICE, HAS_VALUES, limited_bytes
from vramgov import _core, _memory
from vramgov._memory.limit import Limit
from vramgov._savings.host_budget import HostBudget, read_host_budget

pytestmark = also_on_both_allocators

MIB = 1 << 20


@pytest.fixture
def memory():
    memory = _memory.attach(torch.device(DEVICE))
    yield memory
    memory.release_cache()


@pytest.fixture
def limit(memory):
    with contextlib.closing(Limit(memory, None)) as limit:
        yield limit


def in_use_bytes(memory):
    gc.collect()
    memory.release_cache()
    memory.restart_peak()
    return limited_bytes()


def block(size_mib, value=0):
    return torch.full((size_mib * MIB,), value, dtype=torch.uint8, device=DEVICE)


def fits(size_mib):
    try:
        block(size_mib)
    except RuntimeError as error:
        assert "memory" in str(error)
        return False
    return True


def open_files_in(folder):
    links = (os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


def test_scopes_nest_and_an_interrupt_ends_them(memory, limit):
    base = in_use_bytes(memory)
    limit.rest(base + 30 * MIB)
    with pytest.raises(KeyboardInterrupt), limit.step():
        assert limit.in_step and fits(100)
        with limit.scope(base + 60 * MIB):
            assert fits(40) and not fits(80)
            with limit.lifted():
                assert fits(80)
            assert not fits(80)
            limit.lift()
            assert fits(80)
            raise KeyboardInterrupt
    limit.lift()
    assert not limit.in_step and fits(20) and not fits(40)


def test_what_fits_is_not_spilled_and_claims_nothing(memory, limit, tmp_path):
    with limit.scope(in_use_bytes(memory) + 64 * MIB):
        limit.allow_spill(1 << 40, str(tmp_path))
        assert fits(40) and fits(60)
        assert not open_files_in(tmp_path)
    assert memory.usage().peak_spilled_bytes == 0


def test_what_is_refused_spills_until_the_scope_ends_and_stays_valid(memory, limit):
    base = in_use_bytes(memory)
    limit.rest(base + 40 * MIB)
    with limit.scope(base + 40 * MIB):
        kept = [block(40, 1)]
        assert not fits(40)
        limit.allow_spill(130 * MIB)
        kept += [block(40, value) for value in (2, 3, 4)]
        assert not fits(40)
    usage = memory.usage()
    assert usage.peak_spilled_bytes == usage.spilled_bytes == 120 * MIB
    del kept[-1]
    memory.release_cache()
    assert not fits(20)
    with limit.lifted():
        for value, tensor in enumerate(kept, 1):
            assert not HAS_VALUES or tensor.min() == tensor.max() == value
        for tensor in kept:
            tensor.untyped_storage().resize_(tensor.nbytes)  # moves it to a new block
            memory.release_cache()
            assert not memory.native.heap.is_spilled(tensor.data_ptr(), tensor.nbytes)
        assert memory.usage().spilled_bytes == 0
        assert not HAS_VALUES or [int(tensor[-1]) for tensor in kept] == [1, 2, 3]


def test_a_pass_that_starts_to_spill_midway_gives_the_same_gradients(memory, limit):
    torch.manual_seed(0)
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    model, x = torch.nn.Sequential(*layers).to(DEVICE), torch.randn(50_000, 64).to(DEVICE)

    def gradients():
        return torch.autograd.grad(model(x).square().mean(), [*model.parameters()])

    expected = gradients()
    model[1].register_forward_hook(lambda *_: limit.allow_spill(limit.spill_room_bytes()))
    with limit.scope(in_use_bytes(memory) + 50 * MIB):
        found = gradients()
    assert memory.usage().peak_spilled_bytes > 50 * MIB
    assert not HAS_VALUES or all(map(torch.equal, found, expected))


def test_the_room_to_spill_is_what_the_host_budget_leaves(memory, limit):
    budget = HostBudget(torch.device(DEVICE), read_host_budget("100MiB", None))
    with contextlib.closing(budget), limit.scope(in_use_bytes(memory)):
        assert limit.spill_room_bytes() == 100 * MIB
        limit.allow_spill(limit.spill_room_bytes())
        kept = block(60)
        assert limit.spill_room_bytes() == 100 * MIB - kept.nbytes
        limit.allow_spill(limit.spill_room_bytes())
        assert fits(40) and not fits(60)


def test_spill_cannot_be_allowed_for_good(limit):
    with pytest.raises(_core.Error, match="inside one of the limit's scopes"):
        limit.allow_spill(MIB)
