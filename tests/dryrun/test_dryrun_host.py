"""The dry-run GPU's host side."""

import ctypes
import mmap
import resource
import subprocess
from ctypes import byref, c_int64, c_void_p, memset, string_at
from dataclasses import astuple
from importlib.util import find_spec

import pytest

import vramgov
from dryrun.test_dryrun import GIB, MIB, run
from support.call import python_calling
from support.cuda_calls import (
    INVALID_VALUE,
    OUT_OF_MEMORY,
    address_of,
    call,
    copy,
    create,
    download,
    host_figures,
    new_stream,
    on_device,
    pinned,
    read_device,
    record,
    status,
)
from support.gpu import needs_cuda_torch
from support.processes import (
    Worker,
    on_card,
    runs_in,
)
from vramgov import dryrun

PAGE = 4096
POISON = b"\xff"


@pytest.fixture
def stderr(capfd):
    return lambda: capfd.readouterr().err


@pytest.fixture
def quiet(stderr):
    yield
    assert stderr() == ""


two_devices = on_card(count=2, scope="function")


@pytest.mark.parametrize("name", ["host_memory", "pinned_limit"])
@pytest.mark.parametrize("value", ["much", -1, 1.5, True])
def test_a_bad_host_size_is_named(name, value):
    with pytest.raises(vramgov.InvalidInput, match=name):
        dryrun.Card(**{name: value})


def test_the_host_needs_memory():
    with pytest.raises(vramgov.InvalidInput, match="host_memory"):
        dryrun.Card(host_memory=0)


@on_card(pinned_limit=0)
def test_the_host_need_not_pin():
    assert status("cudaHostAlloc", byref(c_void_p()), 1, 0) == OUT_OF_MEMORY


def test_counters_need_the_card():
    with pytest.raises(vramgov.Error, match="only on the dry-run GPU"):
        dryrun.counters()


@runs_in(
    Worker("pinned limit", {"pinned_limit": "10MiB"}),
    Worker("small host", {"host_memory": "10MiB", "pinned_limit": "1GiB"}),
)
def test_every_kind_of_pinned_memory_shares_one_limit():
    size = 2 * MIB
    pageable = mmap.mmap(-1, 3 * size)
    start = address_of(pageable)
    on_host = (ctypes.c_int * 8)(1, 0, 2, 0)
    first, second = pinned(size), create("cuMemHostAlloc", size, 0)
    call("cudaHostRegister", start, size, 0)
    call("cuMemHostRegister_v2", start + size, size, 0)
    handle = create("cuMemCreate", size, on_host, 0)
    out = byref(c_void_p())
    assert status("cudaHostAlloc", out, 1, 0) == OUT_OF_MEMORY
    assert status("cuMemHostAlloc", out, 1, 0) == OUT_OF_MEMORY
    assert status("cudaHostRegister", start + 2 * size, 1, 0) == OUT_OF_MEMORY
    assert status("cuMemHostRegister_v2", start + 2 * size, 1, 0) == OUT_OF_MEMORY
    assert status("cuMemCreate", out, size, on_host, 0) == OUT_OF_MEMORY
    assert dryrun.counters().pinned_bytes == 5 * size
    call("cudaFreeHost", first)
    call("cuMemFreeHost", second)
    call("cudaHostUnregister", start)
    call("cuMemHostUnregister", start + size)
    call("cuMemRelease", handle)
    assert astuple(dryrun.counters())[:6] == (0, 0, 0, 5 * size, 0, 0)


@on_card(host_memory="16GiB", pinned_limit="3GiB")
def test_processes_share_the_host():
    pinned(2 * GIB)
    subprocess.run(python_calling(pin_the_rest), check=True)
    assert host_figures() == (16 * GIB, 2 * GIB)


def pin_the_rest():
    assert host_figures() == (16 * GIB, 2 * GIB)
    assert status("cudaHostAlloc", byref(c_void_p()), GIB + 1, 0) == OUT_OF_MEMORY
    pinned(GIB)
    assert (host_figures()[1], dryrun.counters().pinned_bytes) == (3 * GIB, GIB)


@two_devices
def test_copies_stay_within_their_pinned_block(quiet):
    host, device = pinned(100), on_device(0, 200)
    assert status("cudaMemcpyAsync", host + 1, device, 100, 4, 0) == INVALID_VALUE
    assert status("cudaMemcpy", device, host, 101, 4) == INVALID_VALUE
    copy(device, host, 100)
    copy(host, device, 60)
    copy(device, device + 100, 100)
    assert astuple(dryrun.counters())[:6] == (100, 60, 100, 100, 0, 0)


@two_devices
def test_each_wait_delivers(quiet):
    callback = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: seen.append(string_at(host, 8)))
    seen = []
    waits = (
        lambda: call("cudaStreamSynchronize", stream),
        lambda: call("cuStreamSynchronize", stream),
        lambda: call("cudaStreamQuery", stream),
        lambda: call("cudaEventSynchronize", record(stream)),
        lambda: call("cudaEventQuery", record(stream)),
        lambda: call("cudaDeviceSynchronize"),
        lambda: call("cuCtxSynchronize"),
        lambda: (call("cudaStreamDestroy", stream), call("cudaDeviceSynchronize")),
        lambda: call("cudaFree", on_device(0)),
        lambda: call("cudaFreeHost", pinned(8)),
        lambda: call("cudaLaunchHostFunc", stream, callback, 0),
        lambda: copy(ctypes.create_string_buffer(8), on_device(0), 8, stream),
    )
    for wait in waits:
        stream = new_stream()
        host = download(7, stream)
        assert string_at(host, 8) == POISON * 8
        wait()
        assert string_at(host, 8) == b"\7" * 8
    assert seen == [b"\7" * 8]
    assert dryrun.synchronisations() == 6


@two_devices
def test_other_waits_do_not_deliver(quiet):
    stream, other = new_stream(), new_stream()
    earlier = record(stream)
    host = download(7, stream)
    call("cudaEventSynchronize", earlier)
    call("cudaStreamSynchronize", other)
    call("cudaStreamSynchronize", 0)
    read_device(on_device(0))
    call("cudaStreamWaitEvent", other, record(stream), 0)
    call("cudaSetDevice", 1)
    call("cudaDeviceSynchronize")
    assert string_at(host, 8) == POISON * 8
    call("cudaStreamSynchronize", other)
    assert string_at(host, 8) == b"\7" * 8


@two_devices
def test_default_streams_wait_for_blocking_ones(quiet):
    blocking = new_stream(blocking=True)
    for copied_on, awaited in (blocking, 0), (0, blocking), (2, 0):
        host = download(7, copied_on)
        call("cudaSetDevice", 1)
        call("cudaStreamSynchronize", 0)
        assert string_at(host, 8) == POISON * 8
        call("cudaSetDevice", 0)
        call("cudaStreamSynchronize", awaited)
        assert string_at(host, 8) == b"\7" * 8


@two_devices
def test_a_later_copy_keeps_its_poison(quiet):
    host = download(1, 0)
    first = record(0)
    copy(host + 4, on_device(2), 4)
    call("cudaEventSynchronize", first)
    assert string_at(host, 8) == b"\1" * 4 + POISON * 4
    call("cudaStreamSynchronize", 0)
    assert string_at(host, 8) == b"\1" * 4 + b"\2" * 4


@two_devices
def test_the_drivers_copy_of_one_word_can_be_polled(quiet):
    earlier, slot = download(1, 0), pinned(12)
    call("cuMemcpyAsync", slot, on_device(7), 4, 0)
    call("cuMemcpyAsync", slot + 4, on_device(7), 8, 0)
    assert (string_at(slot, 12), string_at(earlier, 8)) == (b"\7" * 4 + POISON * 8, POISON * 8)


@two_devices
def test_a_long_copy_touches_one_page(quiet):
    size = MIB + 1
    host, device = pinned(size), on_device(0, size)
    memset(host, 9, size)
    call("cudaMemset", device, 7, 2 * PAGE)
    copy(host, device, size)
    assert string_at(host, size) == POISON * PAGE + b"\x09" * (size - PAGE)
    call("cudaStreamSynchronize", 0)
    assert string_at(host, size) == b"\7" * PAGE + b"\x09" * (size - PAGE)


@two_devices
def test_ordered_reuse_of_a_buffer_is_no_race(quiet):
    stream, other, device = new_stream(), new_stream(), on_device(0)
    host = download(7, stream)
    call("cudaStreamWaitEvent", other, record(stream), 0)
    copy(device, host, 8, other)
    copy(host, on_device(5), 8, other)
    assert read_device(device) == b"\7" * 8
    call("cudaStreamSynchronize", other)
    assert string_at(host, 8) == b"\5" * 8


@two_devices
def test_true_values_arrive_with_their_copy(quiet):
    size = 2 * MIB
    values = bytes(range(256)) * (size // 256)
    host = download(0, 0, size)
    call("vramgov_dryrun_deliver", host, values, size)
    assert string_at(host, size) == POISON * PAGE + bytes(size - PAGE)
    call("cudaStreamSynchronize", 0)
    assert string_at(host, size) == values
    copy(host + 2, on_device(0), 2)
    call("vramgov_dryrun_deliver", host, b"abcdef", 6)
    assert string_at(host, 6) == b"ab\xff\xffef"
    call("cudaStreamSynchronize", 0)
    assert string_at(host, 6) == b"abcdef"


@two_devices
def test_unawaited_copies_take_bounded_memory(quiet):
    host, device = pinned(GIB), on_device(0, MIB)
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for offset in range(0, GIB, MIB):
        copy(host + offset, device, MIB)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 300 * 1024
    assert (string_at(host, 1), string_at(host + GIB - 1, 1)) == (b"\0", POISON)


def refill_a_source():
    host = pinned(8)
    copy(on_device(0), host, 8)
    memset(host, 1, 8)
    assert dryrun.counters().races == 1
    call("cudaStreamSynchronize", 0)
    memset(host, 2, 8)


def read_on_another_stream():
    device = on_device(0)
    copy(device, download(7, new_stream()), 8, new_stream())
    assert read_device(device) == POISON * 8


def work_on_a_destination():
    host = download(0, 0, 4 * MIB)
    assert status("vramgov_dryrun_host_work", host + 3 * MIB, 10, 0) == 1
    call("cudaStreamSynchronize", 0)
    call("vramgov_dryrun_host_work", host, 4 * MIB, 1)
    assert dryrun.counters().host_work_bytes == 4 * MIB + 10


def work_on_a_source():
    host = pinned(16)
    copy(on_device(0), host, 8)
    call("vramgov_dryrun_host_work", host, 8, 0)
    call("vramgov_dryrun_host_work", host + 8, 8, 1)
    assert status("vramgov_dryrun_host_work", host + 7, 1, 1) == 1


def free_a_registered_destination():
    pageable = mmap.mmap(-1, PAGE)
    start = address_of(pageable)
    call("cudaHostRegister", start, PAGE, 0)
    copy(start, on_device(7), 8)
    pageable.close()
    call("cudaHostUnregister", start)


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (refill_a_source, "the host changed"),
        (read_on_another_stream, "another stream reads"),
        (work_on_a_destination, "the host reads"),
        (work_on_a_source, "the host writes"),
        (free_a_registered_destination, "the host freed"),
    ],
)
def test_a_race_is_reported_once(function, what):
    with dryrun.Card() as card:
        (line,) = run(card, function).stderr.splitlines()
    assert line.startswith(f"vramgov: race on the dry-run GPU: {what} pinned memory")


@needs_cuda_torch
@on_card(pinned_limit="64MiB")
def test_torch_sees_late_copies_and_the_pinned_limit(stderr):
    import torch

    values = torch.arange(4.0)
    late = values.cuda().to("cpu", non_blocking=True)
    assert late.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert late.equal(values)
    for step in range(4):
        batch = torch.full((4,), step).pin_memory().cuda(non_blocking=True)
    assert batch.tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True)
    assert "vramgov:" not in stderr()


@on_card(memory="1GiB", pinned_limit=0)
def test_managed_memory_oversubscribes_the_card():
    size = 3 * GIB
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for prefix, allocate in ("cuda", "cudaMallocManaged"), ("cu", "cuMemAllocManaged"):
        assert status(allocate, byref(c_void_p()), 0, 1) == INVALID_VALUE
        assert status(allocate, byref(c_void_p()), 8, 0) == INVALID_VALUE
        start, device = create(allocate, size, 1), on_device(7, 700 * MIB)
        for hint in "MemPrefetchAsync", "MemAdvise":
            call(prefix + hint, start, size, 1, 0, 0)
            assert status(prefix + hint, start + 1, size, 1, 0, 0) == INVALID_VALUE
            assert status(prefix + hint, device, 8, 1, 0, 0) == INVALID_VALUE
        attributes = (c_int64 * 11)()
        call("cudaPointerGetAttributes", attributes, start + 5)
        assert attributes[:3] == [3, start + 5, start + 5]
        assert [create("cuPointerGetAttribute", 8, pointer) for pointer in (start, device)] == [
            1,
            None,
        ]
        memset(start, 9, 2 * PAGE)
        call("cudaMemcpy", device, start, 8, 4)
        assert read_device(device) == b"\x09" * 8
        assert status("cudaMemcpy", start + size - 4, device, 8, 4) == INVALID_VALUE
        call("cudaMemset", start + 1, 0, size - 1)
        assert string_at(start, 2 * PAGE) == b"\x09" + bytes(2 * PAGE - 1)
        call("cudaFree", device)
        call("cudaFree", start)
        assert status("cudaFree", start) == INVALID_VALUE
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 16 * 1024


@needs_cuda_torch
@pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="needs bitsandbytes")
@on_card(memory="1GiB")
def test_paged_optimizers_step(stderr):
    import torch
    from bitsandbytes.optim import PagedAdamW, PagedAdamW8bit

    # The 32-bit state of 512 MiB would not fit beside the weight and its gradient.
    weight = torch.nn.Parameter(torch.empty(64 * MIB, device="cuda"))
    weight.grad = torch.empty_like(weight)
    for kind, dtype in (PagedAdamW, torch.float32), (PagedAdamW8bit, torch.uint8):
        optimizer = kind([weight])
        optimizer.step()
        optimizer.step()
        state = optimizer.state[weight]
        assert (state["step"], state["state1"].is_paged, state["state1"].dtype) == (2, True, dtype)
    assert "vramgov:" not in stderr()
