"""Copies between cards without peer access. This file runs its checks as a script, on the GPU."""

import sys
from ctypes import c_int
from pathlib import Path

import pytest

import vramgov
from dryrun.test_dryrun import MIB, needs_cuda_torch
from dryrun.test_dryrun_host import INVALID_VALUE, call, create, on_device, read_device, status

SCRIPT = Path(__file__)
ON_DEVICE, ON_HOST = 1, 2


def test_mapped_memory_needs_the_peer_call(make_gpu):
    make_gpu(count=2).run_python(SCRIPT, args=["copy_mapped_memory"])


@needs_cuda_torch
@pytest.mark.parametrize("expandable", [False, True])
def test_reserved_and_spilled_tensors_move_between_cards(make_gpu, expandable):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    done = make_gpu(count=2).run_python(SCRIPT, env, args=["move_reserved", "move_spilled"])
    assert "vramgov:" not in done.stderr


@needs_cuda_torch
def test_tensors_spilled_to_pinned_memory_move_between_cards(make_gpu):
    done = make_gpu(count=2, lacks=["host_pages"]).run_python(SCRIPT, args=["move_spilled"])
    assert "vramgov:" not in done.stderr


def mapped(location, readers):
    size = 2 * MIB
    start = create("cuMemAddressReserve", size, 0, 0, 0)
    call("cuMemMap", start, size, 0, create("cuMemCreate", size, (c_int * 8)(1, 0, location), 0), 0)
    for reader in readers:
        call("cuMemSetAccess", start, size, (c_int * 3)(ON_DEVICE, reader, 3), 1)
    return start


def copy_mapped_memory():
    here = on_device(0)
    call("cudaSetDevice", 1)
    there, back = on_device(7), on_device(0)
    call("cudaMemcpyAsync", here, there, 8, 3, 0)
    assert read_device(here) == b"\7" * 8
    for location in ON_DEVICE, ON_HOST:
        start = mapped(location, [0])
        for pair in (start, there), (there, start):
            assert status("cudaMemcpyAsync", *pair, 8, 3, 0) == INVALID_VALUE
            assert status("cudaMemcpy", *pair, 8, 3) == INVALID_VALUE
            assert status("cuMemcpyAsync", *pair, 8, 0) == INVALID_VALUE
        assert status("cudaMemcpyPeerAsync", start, 1, there, 1, 8, 0) == INVALID_VALUE
        call("cudaMemcpyPeerAsync", start, 0, there, 1, 8, 0)
        call("cudaMemset", back, 0, 8)
        call("cudaMemcpyPeerAsync", back, 1, start, 0, 8, 0)
        assert read_device(back) == b"\7" * 8
    shared = mapped(ON_HOST, [0, 1])
    call("cudaMemcpyAsync", shared, there, 8, 3, 0)
    assert read_device(shared) == b"\7" * 8


def move_both_ways():
    """Each card's tensor lies inside its segment, past the start."""
    import torch

    values = torch.arange(1000.0)
    tensors = [torch.empty(16 * MIB, device=index)[8 * MIB :][:1000] for index in (0, 1)]
    for source, target in tensors, reversed(tensors):
        values += 1
        source.copy_(values)
        assert source.to(target.device).cpu().equal(values)
        assert target.copy_(source).cpu().equal(values)
        assert source.clone().cpu().equal(values)
    return tensors


def empty_cache():
    import torch

    torch.cuda.empty_cache()


def move_reserved():
    with vramgov.reserve("256MiB", device=0):
        move_both_ways()
        empty_cache()
        with vramgov.reserve("256MiB", device=1):
            move_both_ways()
    empty_cache()


def move_spilled():
    for device in 0, "0,1":
        with vramgov.limit(304 * MIB, spill="1GiB", device=device) as limit:
            tensors = move_both_ways()
            assert limit.spilled_bytes >= 60 * MIB
        del tensors
        empty_cache()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
