"""The simulated clock, on a card with an RTX 4090's rates and a link of 10 GB/s."""

import threading
from contextlib import contextmanager

import psutil
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.gpu import needs_cuda_torch
from support.processes import on_card
from vramgov import _core, dryrun
from vramgov._dryrun import clock

pytestmark = [needs_cuda_torch, on_card(memory="RTX 4090", link="10 gb/s")]

HALF, SINGLE, MEMORY, LINK, HOST = 165.2e12, 82.6e12, 1008e9, 10e9, 40e9
SIZE = 16384
PRODUCT_SECONDS = 2 * SIZE**3 / HALF
COPY_BYTES = 400_000_000
COPY_SECONDS = COPY_BYTES / LINK


@contextmanager
def takes(seconds, rel=0.01):
    torch.cuda.synchronize()
    clock.wait_until(began := dryrun.counters().simulated_seconds)
    yield began
    assert dryrun.counters().simulated_seconds - began == approx(seconds, rel=rel)


def on_gpu(*shape, dtype=torch.bfloat16, **options):
    return torch.empty(shape, dtype=dtype, device="cuda", **options)


def multiply():
    return on_gpu(SIZE, SIZE) @ on_gpu(SIZE, SIZE)


def offloaded(elements, dtype=torch.float32):
    buffer = _core.LowerTier.beneath(gpu=True).take(elements * dtype.itemsize, 0, False, 0)
    return torch.from_numpy(buffer).view(dtype)


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.fixture(scope="module")
def pinned():
    return torch.empty(COPY_BYTES, dtype=torch.uint8, pin_memory=True)


@pytest.mark.parametrize(
    ("dtype", "rate"), [(torch.half, HALF), (torch.float, SINGLE), (torch.double, SINGLE / 64)]
)
def test_a_product_takes_its_arithmetic_over_the_rate_of_its_dtype(dtype, rate):
    left, right = on_gpu(3, 8192, 4096, dtype=dtype), on_gpu(3, 4096, 6144, dtype=dtype)
    seconds = 2 * 8192 * 4096 * 6144 / rate
    with takes(seconds):
        left[0] @ right[0]
    with takes(3 * seconds):
        left @ right
    with takes(seconds):
        F.linear(left[0], right[0].T, on_gpu(6144, dtype=dtype))


def test_a_thin_product_takes_its_bytes():
    with takes(2 * SIZE * 4 * SIZE / MEMORY):
        on_gpu(2, SIZE) @ on_gpu(SIZE, 4 * SIZE)


def test_a_convolution_and_its_gradients_take_their_arithmetic():
    images = on_gpu(64, 512, 64, 64, requires_grad=True)
    filters = on_gpu(1024, 256, 3, 3, requires_grad=True)
    seconds = 2 * (64 * 1024 * 64 * 64) * (256 * 3 * 3) / HALF
    with takes(seconds):
        outputs = F.conv2d(images, filters, padding=1, groups=2)
    with takes(2 * seconds):
        torch.autograd.grad(outputs, (images, filters), outputs.detach())


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_takes_its_arithmetic(backend, is_causal):
    parts = [on_gpu(2, 8, 32768, 64, requires_grad=True) for _ in range(3)]
    seconds = 4 * 2 * 8 * 32768**2 * 64 / HALF / (1 + is_causal)
    with takes(seconds), sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        outputs = F.scaled_dot_product_attention(*parts, is_causal=is_causal)
    with takes(2.5 * seconds, rel=0.02):
        torch.autograd.grad(outputs, parts, outputs.detach())


def test_elementwise_kernels_take_their_bytes():
    first, second = on_gpu(SIZE, SIZE), on_gpu(SIZE, SIZE)
    for other in (second, second.T):
        with takes(3 * first.nbytes / MEMORY):
            first * other
    with takes(3 * first.nbytes / MEMORY):
        torch._foreach_add_([first], [second])


def test_kernels_that_sweep_rows_take_their_bytes():
    rows = on_gpu(SIZE, SIZE, dtype=torch.float)
    with takes(3 * rows.nbytes / MEMORY):
        rows.log_softmax(-1)
    with takes(2 * rows.nbytes / MEMORY):
        F.layer_norm(rows, [SIZE])
    with takes(2.25 * rows.nbytes / MEMORY):
        F.dropout(rows)


@pytest.mark.parametrize("rows", [1, 64, 512, 8192])
def test_a_4_bit_product_takes_at_least_its_arithmetic_and_its_weights(rows):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    packed, state = bitsandbytes.functional.quantize_4bit(on_gpu(SIZE, SIZE), quant_type="nf4")
    inputs, before = on_gpu(rows, SIZE), dryrun.counters().kernel_seconds
    bitsandbytes.matmul_4bit(inputs, packed.t(), state)
    least = max(2 * rows * SIZE**2 / HALF, packed.nbytes / MEMORY)
    dequantizing = 2.5 * SIZE**2 / MEMORY
    assert (
        0.99 * least < dryrun.counters().kernel_seconds - before < 1.01 * least + 2 * dequantizing
    )


def test_a_kernel_reads_mapped_host_memory_at_the_rate_of_the_link(pinned):
    class Mapped:
        __cuda_array_interface__ = {  # noqa: RUF012
            "shape": (COPY_BYTES // 4,),
            "typestr": "<f4",
            "data": (pinned.data_ptr(), False),
            "version": 2,
        }

    mapped = torch.as_tensor(Mapped(), device="cuda")
    with takes(COPY_SECONDS):
        mapped * 2
    with takes(COPY_SECONDS):
        on_gpu(2, 10_000, dtype=torch.float) @ mapped.view(10_000, -1)


@pytest.mark.parametrize(
    ("order", "seconds"),
    [
        ("one stream", PRODUCT_SECONDS + COPY_SECONDS),
        ("stream wait", PRODUCT_SECONDS + COPY_SECONDS),
        ("host wait", PRODUCT_SECONDS + COPY_SECONDS),
        ("no wait", PRODUCT_SECONDS),
        ("query", PRODUCT_SECONDS),
    ],
)
def test_a_copy_overlaps_a_kernel_unless_something_orders_them(pinned, order, seconds):
    side = torch.cuda.current_stream() if order == "one stream" else torch.cuda.Stream()
    with takes(seconds):
        with torch.cuda.stream(side):
            pinned.to("cuda", non_blocking=True)
        arrived = side.record_event()
        waits = {"stream wait": arrived.wait, "host wait": arrived.synchronize}
        (waits | {"query": arrived.query}).get(order, lambda: None)()
        multiply()


def test_streams_share_the_processors_and_each_direction_of_the_link(pinned):
    def on_two_streams(*functions):
        for function in functions:
            with torch.cuda.stream(torch.cuda.Stream()):
                function()

    there, back = on_gpu(COPY_BYTES, dtype=torch.uint8), torch.empty_like(pinned, pin_memory=True)
    upload, download = lambda: there.copy_(pinned, True), lambda: back.copy_(there, True)
    with takes(2 * PRODUCT_SECONDS):
        on_two_streams(multiply, multiply)
    with takes(2 * COPY_SECONDS):
        on_two_streams(upload, upload)
    with takes(COPY_SECONDS):
        on_two_streams(upload, download)


def test_a_copy_that_is_queued_later_may_use_the_link_first(pinned):
    with takes(PRODUCT_SECONDS + COPY_SECONDS):
        multiply()
        pinned.to("cuda", non_blocking=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            pinned.to("cuda", non_blocking=True)


def test_only_a_pageable_copy_blocks_the_host(pinned):
    for source, blocked in ((pinned, 0), (torch.empty(COPY_BYTES, dtype=torch.uint8), 1)):
        with takes(COPY_SECONDS) as began:
            source.to("cuda", non_blocking=True)
        assert clock.now() - began == approx(blocked * COPY_SECONDS, abs=1e-4)


def test_the_host_is_at_most_a_queue_of_launches_ahead():
    small = on_gpu(8)
    for launches, blocked in ((1000, False), (1100, True)):
        torch.cuda.synchronize()
        began = clock.now()
        multiply()
        for _ in range(launches):
            small.neg_()
        assert (clock.now() - began > PRODUCT_SECONDS) == blocked


def test_events_and_counters_give_the_times(pinned):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = dryrun.counters()
    start.record()
    multiply()
    pinned.to("cuda", non_blocking=True)
    end.record()
    end.synchronize()
    after = dryrun.counters()
    assert start.elapsed_time(end) / 1000 == approx(PRODUCT_SECONDS + COPY_SECONDS, rel=0.01)
    assert after.kernel_seconds - before.kernel_seconds == approx(PRODUCT_SECONDS)
    assert after.to_device_seconds - before.to_device_seconds == approx(COPY_SECONDS)
    assert after.to_host_seconds == before.to_host_seconds


def test_work_beside_the_main_timeline_delays_it_only_through_a_wait():
    weights, ends = offloaded(250_000_000), []
    seconds = 2 * weights.nbytes / HOST

    def work():
        with clock.beside(began):
            computed.synchronize()
            weights.mul_(2)
            ends.append(clock.now())

    with takes(PRODUCT_SECONDS + 2 * seconds) as began:
        multiply()
        computed = torch.cuda.current_stream().record_event()
        in_a_thread(work)
        in_a_thread(work)
    assert clock.now() - began < 1e-4
    clock.wait_until(ends[0])
    assert clock.now() - began == approx(PRODUCT_SECONDS + seconds, rel=0.01)


def stepping(optimizer, **options):
    def step(weights, gradient, *state):
        steps = [[torch.ones(())]] * (optimizer != "sgd")
        lists = {"adam": [state[:1], state[1:], []], "adamw": [state[:1], state[1:], []]}
        own = lists.get(optimizer, [state[:1]])
        function = getattr(torch, f"_fused_{optimizer}_")
        function([weights], [gradient], *own, *steps, weight_decay=0, maximize=False, **options)

    return step


ADAM = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
SGD = {"momentum": 0.9, "dampening": 0, "nesterov": False, "is_first_step": False}
HOST_WORK = {
    "adam": (stepping("adam", lr=0.1, **ADAM), 7),
    "adamw": (stepping("adamw", lr=torch.tensor(0.1), **ADAM), 7),
    "sgd": (stepping("sgd", lr=0.1, **SGD), 5),
    "adagrad": (stepping("adagrad", lr=0.1, lr_decay=0, eps=1e-8), 5),
    "norm": (lambda *tensors: torch._foreach_norm(tensors), 4),
    "mul": (lambda *tensors: torch._foreach_mul_(tensors, torch.tensor(0.5)), 8),
    "add": (lambda first, second, *_: first.add_(second), 3),
    "copy": (lambda first, second, *_: first.copy_(second), 2),
    "convert": (lambda first, *_: first.bfloat16().mul_(2), 2.5),
}


@pytest.mark.parametrize("name", HOST_WORK)
def test_host_work_on_offloaded_tensors_takes_its_bytes_and_no_ram(name):
    work, passes = HOST_WORK[name]
    tensors = [offloaded(100_000_000) for _ in range(4)]
    kept, resident_bytes = [], psutil.Process().memory_info().rss
    with takes(passes * tensors[0].nbytes / HOST):
        in_a_thread(lambda: kept.append(work(*tensors)))
    assert psutil.Process().memory_info().rss - resident_bytes < 100_000_000


def test_host_work_on_other_tensors_is_charged_and_done():
    weights = torch.ones(1_000_000, requires_grad=True)
    weights.grad = torch.ones_like(weights)
    with takes(3 * weights.nbytes / HOST):
        torch.optim.SGD([weights], lr=0.25, fused=True).step()
    assert (weights == 0.75).all()
