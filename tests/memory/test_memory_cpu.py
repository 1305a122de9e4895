"""The CPU's hooks. They are process-wide, so the tests have processes of their own."""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import vramgov
from support.memory_helpers import MIB, eventually
from support.processes import (
    Worker,
    runs_in,
)
from vramgov import _core, _memory

pytestmark = runs_in(Worker("cpu"))

CPU = torch.device("cpu")
ALIVE_AT_EXIT = []


@pytest.mark.parametrize(("device", "part"), [("meta", "CPU or a CUDA"), ("cuda:99", "index")])
@runs_in(None)
def test_an_unusable_device_is_named(device, part):
    with pytest.raises(vramgov.InvalidInput, match=f"{device}.*{part}"):
        _memory.attach(torch.device(device))


@runs_in(None)
def test_attaching_without_torchs_library_names_the_cause():
    code = "from vramgov import _core; _core.CpuMemory.attach()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Error: torch's libc10.so is not loaded" in done.stderr


def block(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8).fill_(1)


def status_bytes(key):
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024


def sampler_threads():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(path.read_text())
    return names.count("vramgov\n")


@contextlib.contextmanager
def opened(memory, keep_free_bytes=0):
    memory.open(keep_free_bytes)
    try:
        yield
    finally:
        memory.set_limit(_core.UNLIMITED)
        memory.close()


@pytest.fixture(scope="module")
def memory():
    """Attached late: tensors from before count, once each, and are credited however they go."""
    torch.set_num_threads(min(2, os.cpu_count()))
    weight = torch.ones(MIB, requires_grad=True)
    weight.mul(2).sum().backward()
    array = np.ones(MIB, np.uint8)
    held = [weight, weight[5:], torch.from_numpy(array[100:]), torch.from_numpy(array)]
    held += [torch.ones(100).to_sparse(), torch.ones(9, device="meta"), torch.nn.LazyLinear(3)]
    del weight
    memory = _memory.attach(CPU)
    assert memory is _memory.attach(torch.device("cpu:0"))
    before = memory.usage().allocated_bytes
    held.clear()
    assert before - memory.usage().allocated_bytes == 9 * MIB + 1200
    yield memory
    # The interpreter exits with the sampler running and tensors of each kind alive.
    memory.open(None)
    ALIVE_AT_EXIT.extend([block(MIB), block(1), torch.from_numpy(np.ones(9))])
    memory.adopt(ALIVE_AT_EXIT)


def test_the_limit_is_exact(memory):
    for context in (contextlib.nullcontext(), opened(memory)):
        with context:
            memory.restart_peak()
            base = memory.usage().allocated_bytes
            memory.set_limit(base + 3 * MIB + 7)
            held = [block(3 * MIB), block(7)]
            with pytest.raises(RuntimeError, match="DefaultCPUAllocator: can't allocate memory"):
                torch.empty(1, dtype=torch.uint8)
            held.clear()
            memory.set_limit(_core.UNLIMITED)
            usage = memory.usage()
            assert (usage.allocated_bytes, usage.peak_bytes) == (base, base + 3 * MIB + 7)
            assert usage.refused_bytes == base + 3 * MIB + 8
            memory.restart_peak()
            assert (memory.usage().peak_bytes, memory.usage().refused_bytes) == (base, 0)


def test_adopted_storages_count_once(memory):
    base = memory.usage().allocated_bytes
    with opened(memory), tempfile.NamedTemporaryFile() as file:
        file.truncate(2 * MIB)
        ours = [block(MIB), block(100)]
        aliases = [torch.from_numpy(each.numpy()[10:]) for each in ours]
        foreign = torch.from_numpy(np.ones(MIB, np.uint8))
        mapped = torch.from_file(file.name, size=2 * MIB, dtype=torch.uint8)
        for _ in range(2):
            memory.adopt([*ours, *aliases, foreign, mapped, foreign[1:], torch.empty(0)])
            assert memory.usage().allocated_bytes == base + 4 * MIB + 100
        view = foreign[:1]
        del ours, aliases, foreign, mapped
        assert memory.usage().allocated_bytes == base + MIB
        del view
        assert memory.usage().allocated_bytes == base


def test_memory_really_goes_back(memory):
    with opened(memory):
        for give_back in (memory.release_cache, lambda: memory.set_limit(8 * MIB)):
            block(256 * MIB)
            before, resident = memory.usage(), status_bytes("RssAnon")
            assert before.reserved_bytes >= 256 * MIB > before.allocated_bytes
            give_back()
            assert resident - status_bytes("RssAnon") > 200 * MIB
            assert memory.usage().reserved_bytes <= 24 * MIB
            assert memory.usage().releases > before.releases


def test_a_steady_step_keeps_its_pages_and_its_values(memory):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 4096), torch.nn.GELU())
    inputs = torch.randn(2560, 16)

    def step():
        model.zero_grad()
        model(inputs).square().mean().backward()
        return model[0].bias.grad.tolist()

    memory.restart_peak()
    plain = step()
    with opened(memory):
        memory.set_limit(memory.usage().peak_bytes)
        step(), step()
        before = memory.usage()
        assert [step(), step()] == [plain, plain]
        assert memory.usage().releases == before.releases
        assert memory.usage().reserved_bytes == before.reserved_bytes


def test_opening_is_counted(memory):
    with opened(memory):
        with opened(memory):
            survivor = block(64 * MIB)
        block(64 * MIB)
        assert sampler_threads() == 1
        assert memory.usage().reserved_bytes >= 128 * MIB
    assert eventually(lambda: sampler_threads() == 0)
    assert survivor.min() == 1
    del survivor
    assert memory.usage().reserved_bytes == memory.usage().allocated_bytes


def test_an_idle_cache_gives_way(memory):
    with opened(memory, keep_free_bytes=_core.UNLIMITED):
        block(64 * MIB)
        assert eventually(lambda: memory.usage().reserved_bytes < 8 * MIB)


def test_an_impossible_size_fails_as_in_plain_torch(memory):
    with opened(memory), pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(1 << 59, dtype=torch.uint8)


class Large(torch.utils.data.Dataset):
    def __init__(self):
        self.table = block(4 * MIB)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return int(block(32 * MIB)[-1] + self.table.min()) + index, sampler_threads()


def test_loader_workers_have_no_limit_and_no_sampler(memory):
    done = threading.Event()

    def churn():
        while not done.is_set():
            torch.empty(MIB // 4)

    with opened(memory):
        loader = torch.utils.data.DataLoader(
            Large(), batch_size=None, num_workers=2, multiprocessing_context="fork"
        )
        memory.set_limit(memory.usage().allocated_bytes + 8 * MIB)
        thread = threading.Thread(target=churn)
        thread.start()
        try:
            assert list(loader) == [[2 + index, 0] for index in range(4)]
        finally:
            done.set()
            thread.join()


@runs_in(Worker("cpu", scope="function"))
def test_a_rationed_address_space_means_no_cache():
    limit_bytes = status_bytes("VmSize") + 4096 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
    memory = _memory.attach(CPU)
    test_the_limit_is_exact(memory)
    with opened(memory):
        block(64 * MIB)
        assert memory.usage().reserved_bytes == memory.usage().allocated_bytes
