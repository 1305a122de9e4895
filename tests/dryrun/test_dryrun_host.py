"""The dry-run GPU's host side. Functions marked `@child` run on the card, by way of this file."""

import ctypes
import mmap
import resource
import subprocess
import sys
from ctypes import byref, c_int64, c_size_t, c_void_p, memset, string_at
from importlib.util import find_spec

import pytest

import vramgov
from dryrun.test_dryrun import GIB, MIB, OUT_OF_MEMORY, needs_cuda_torch
from vramgov import dryrun

INVALID_VALUE = 1
PAGE = 4096
POISON = b"\xff"
CHILDREN = {}


def child(function):
    CHILDREN[function.__name__] = function
    return function


def command(function):
    return [sys.executable, "-X", "faulthandler", __file__, function.__name__]


def run(function, **options):
    with dryrun.Card(**options) as card:
        done = card.run(command(function), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def status(name, *args):
    """Calls the stand-in. Integers go as 64 bits."""
    wide = (c_size_t(arg) if isinstance(arg, int) else arg for arg in args)
    return getattr(ctypes.CDLL(None), name)(*wide)


def call(name, *args):
    assert status(name, *args) == 0, name


def create(name, *args):
    made = c_void_p()
    call(name, byref(made), *args)
    return made.value


def pinned(size):
    return create("cudaHostAlloc", size, 0)


def on_device(value, size=8):
    start = create("cudaMalloc", size)
    call("cudaMemset", start, value, size)
    return start


def new_stream(*, blocking=False):
    return create("cudaStreamCreateWithFlags", not blocking)


def record(stream):
    event = create("cudaEventCreate")
    call("cudaEventRecord", event, stream)
    return event


def copy(to, source, size, stream=0):
    call("cudaMemcpyAsync", to, source, size, 4, stream)


def download(value, stream, size=8):
    host = pinned(size)
    copy(host, on_device(value, size), size, stream)
    return host


def read_device(start, size=8):
    back = ctypes.create_string_buffer(size)
    call("cudaMemcpy", back, start, size, 4)
    return back.raw


def address_of(mapping):
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def host_figures():
    total, taken = c_int64(), c_int64()
    call("vramgov_dryrun_host", byref(total), byref(taken))
    return total.value, taken.value


@pytest.mark.parametrize("name", ["host_memory", "pinned_limit"])
@pytest.mark.parametrize("value", ["much", -1, 1.5, True])
def test_a_bad_host_size_is_named(name, value):
    with pytest.raises(vramgov.InvalidInput, match=name):
        dryrun.Card(**{name: value})


def test_the_host_needs_memory_but_need_not_pin():
    with pytest.raises(vramgov.InvalidInput, match="host_memory"):
        dryrun.Card(host_memory=0)
    run(pin_nothing, pinned_limit=0)


@child
def pin_nothing():
    assert status("cudaHostAlloc", byref(c_void_p()), 1, 0) == OUT_OF_MEMORY


def test_counters_need_the_card():
    with pytest.raises(vramgov.Error, match="only on the dry-run GPU"):
        dryrun.counters()


@pytest.mark.parametrize(
    "options",
    [{"pinned_limit": "10MiB"}, {"host_memory": "10MiB", "pinned_limit": "1GiB"}],
)
def test_every_kind_of_pinned_memory_shares_one_limit(options):
    run(pin_every_way, **options)


@child
def pin_every_way():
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
    assert dryrun.counters() == dryrun.Counters(0, 0, 0, 5 * size, 0, 0)


def test_processes_share_the_host():
    run(pin_beside_another, host_memory="16GiB", pinned_limit="3GiB")


@child
def pin_beside_another():
    pinned(2 * GIB)
    subprocess.run(command(pin_the_rest), check=True)
    assert host_figures() == (16 * GIB, 2 * GIB)


@child
def pin_the_rest():
    assert host_figures() == (16 * GIB, 2 * GIB)
    assert status("cudaHostAlloc", byref(c_void_p()), GIB + 1, 0) == OUT_OF_MEMORY
    pinned(GIB)
    assert (host_figures()[1], dryrun.counters().pinned_bytes) == (3 * GIB, GIB)


@child
def copies_stay_within_their_pinned_block():
    host, device = pinned(100), on_device(0, 200)
    assert status("cudaMemcpyAsync", host + 1, device, 100, 4, 0) == INVALID_VALUE
    assert status("cudaMemcpy", device, host, 101, 4) == INVALID_VALUE
    copy(device, host, 100)
    copy(host, device, 60)
    copy(device, device + 100, 100)
    assert dryrun.counters() == dryrun.Counters(100, 60, 100, 100, 0, 0)


@child
def each_wait_delivers():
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


@child
def other_waits_do_not_deliver():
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


@child
def default_streams_wait_for_blocking_ones():
    blocking = new_stream(blocking=True)
    for copied_on, awaited in (blocking, 0), (0, blocking), (2, 0):
        host = download(7, copied_on)
        call("cudaSetDevice", 1)
        call("cudaStreamSynchronize", 0)
        assert string_at(host, 8) == POISON * 8
        call("cudaSetDevice", 0)
        call("cudaStreamSynchronize", awaited)
        assert string_at(host, 8) == b"\7" * 8


@child
def a_later_copy_keeps_its_poison():
    host = download(1, 0)
    first = record(0)
    copy(host + 4, on_device(2), 4)
    call("cudaEventSynchronize", first)
    assert string_at(host, 8) == b"\1" * 4 + POISON * 4
    call("cudaStreamSynchronize", 0)
    assert string_at(host, 8) == b"\1" * 4 + b"\2" * 4


@child
def the_drivers_copy_of_one_word_can_be_polled():
    earlier, slot = download(1, 0), pinned(12)
    call("cuMemcpyAsync", slot, on_device(7), 4, 0)
    call("cuMemcpyAsync", slot + 4, on_device(7), 8, 0)
    assert (string_at(slot, 12), string_at(earlier, 8)) == (b"\7" * 4 + POISON * 8, POISON * 8)


@child
def a_long_copy_touches_one_page():
    size = MIB + 1
    host, device = pinned(size), on_device(0, size)
    memset(host, 9, size)
    call("cudaMemset", device, 7, 2 * PAGE)
    copy(host, device, size)
    assert string_at(host, size) == POISON * PAGE + b"\x09" * (size - PAGE)
    call("cudaStreamSynchronize", 0)
    assert string_at(host, size) == b"\7" * PAGE + b"\x09" * (size - PAGE)


@child
def ordered_reuse_of_a_buffer_is_no_race():
    stream, other, device = new_stream(), new_stream(), on_device(0)
    host = download(7, stream)
    call("cudaStreamWaitEvent", other, record(stream), 0)
    copy(device, host, 8, other)
    copy(host, on_device(5), 8, other)
    assert read_device(device) == b"\7" * 8
    call("cudaStreamSynchronize", other)
    assert string_at(host, 8) == b"\5" * 8


@child
def true_values_arrive_with_their_copy():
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


@child
def unawaited_copies_take_bounded_memory():
    host, device = pinned(GIB), on_device(0, MIB)
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for offset in range(0, GIB, MIB):
        copy(host + offset, device, MIB)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 300 * 1024
    assert (string_at(host, 1), string_at(host + GIB - 1, 1)) == (b"\0", POISON)


@pytest.mark.parametrize(
    "function",
    [
        copies_stay_within_their_pinned_block,
        each_wait_delivers,
        other_waits_do_not_deliver,
        default_streams_wait_for_blocking_ones,
        a_later_copy_keeps_its_poison,
        the_drivers_copy_of_one_word_can_be_polled,
        a_long_copy_touches_one_page,
        ordered_reuse_of_a_buffer_is_no_race,
        true_values_arrive_with_their_copy,
        unawaited_copies_take_bounded_memory,
    ],
)
def test_copies(function):
    assert run(function, count=2).stderr == ""


@child
def refill_a_source():
    host = pinned(8)
    copy(on_device(0), host, 8)
    memset(host, 1, 8)
    assert dryrun.counters().races == 1
    call("cudaStreamSynchronize", 0)
    memset(host, 2, 8)


@child
def read_on_another_stream():
    device = on_device(0)
    copy(device, download(7, new_stream()), 8, new_stream())
    assert read_device(device) == POISON * 8


@child
def work_on_a_destination():
    host = download(0, 0, 4 * MIB)
    assert status("vramgov_dryrun_host_work", host + 3 * MIB, 10, 0) == 1
    call("cudaStreamSynchronize", 0)
    call("vramgov_dryrun_host_work", host, 4 * MIB, 1)
    assert dryrun.counters().host_work_bytes == 4 * MIB + 10


@child
def work_on_a_source():
    host = pinned(16)
    copy(on_device(0), host, 8)
    call("vramgov_dryrun_host_work", host, 8, 0)
    call("vramgov_dryrun_host_work", host + 8, 8, 1)
    assert status("vramgov_dryrun_host_work", host + 7, 1, 1) == 1


@child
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
    (line,) = run(function).stderr.splitlines()
    assert line.startswith(f"vramgov: race on the dry-run GPU: {what} pinned memory")


@needs_cuda_torch
def test_torch_sees_late_copies_and_the_pinned_limit():
    assert "vramgov:" not in run(copy_with_torch, pinned_limit="64MiB").stderr


@child
def copy_with_torch():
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


def test_managed_memory_oversubscribes_the_card():
    run(use_managed_memory, memory="1GiB", pinned_limit=0)


@child
def use_managed_memory():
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
        assert [create("cuPointerGetAttribute", 8, each) for each in (start, device)] == [1, None]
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
def test_paged_optimizers_step():
    assert "vramgov:" not in run(step_paged_optimizers, memory="1GiB").stderr


@child
def step_paged_optimizers():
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


if __name__ == "__main__":
    CHILDREN[sys.argv[1]]()
