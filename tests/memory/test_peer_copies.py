"""Copies between cards without peer access."""

from ctypes import c_int

import pytest
import torch

import vramgov
from support.cuda_calls import (
    INVALID_VALUE,
    call,
    create,
    on_device,
    read_device,
    status,
)
from support.gpu import needs_cuda_torch
from support.memory_helpers import MIB
from support.processes import (
    Worker,
    card_with_segments,
    on_card,
    runs_in,
)

ON_DEVICE, ON_HOST = 1, 2


TWO_CARDS = [card_with_segments(expandable, count=2) for expandable in (False, True)]


@pytest.fixture
def quiet(capfd):
    yield
    assert "vramgov:" not in capfd.readouterr().err


def mapped(location, readers):
    size = 2 * MIB
    start = create("cuMemAddressReserve", size, 0, 0, 0)
    call("cuMemMap", start, size, 0, create("cuMemCreate", size, (c_int * 8)(1, 0, location), 0), 0)
    for reader in readers:
        call("cuMemSetAccess", start, size, (c_int * 3)(ON_DEVICE, reader, 3), 1)
    return start


@on_card(count=2)
def test_mapped_memory_needs_the_peer_call():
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
    values = torch.arange(1000.0)
    tensors = [torch.empty(16 * MIB, device=index)[8 * MIB :][:1000] for index in (0, 1)]
    for source, target in tensors, reversed(tensors):
        values += 1
        source.copy_(values)
        assert source.to(target.device).cpu().equal(values)
        assert target.copy_(source).cpu().equal(values)
        assert source.clone().cpu().equal(values)
    return tensors


@needs_cuda_torch
@runs_in(*TWO_CARDS)
def test_reserved_tensors_move_between_cards(quiet):
    with vramgov.reserve("256MiB", device=0):
        move_both_ways()
        torch.cuda.empty_cache()
        with vramgov.reserve("256MiB", device=1):
            move_both_ways()
    torch.cuda.empty_cache()


@needs_cuda_torch
@runs_in(*TWO_CARDS, Worker("pinned", {"count": 2, "lacks": ["host_pages"]}))
def test_spilled_tensors_move_between_cards(quiet):
    for device in 0, "0,1":
        with vramgov.limit(304 * MIB, spill="1GiB", device=device) as limit:
            tensors = move_both_ways()
            assert limit.spilled_bytes >= 60 * MIB
        del tensors
        torch.cuda.empty_cache()
