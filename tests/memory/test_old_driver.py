"""`limit` and `reserve` with a driver that has no virtual memory."""

import pytest
import torch

import vramgov
from memory.test_limits import UNIT, block, refused
from support.memory_helpers import MIB
from support.processes import (
    on_card,
)
from vramgov import _memory


@on_card(lacks=["virtual_memory"], count=2)
def test_limits_spill_to_pinned_memory_and_reservations_are_refused():
    with pytest.raises(vramgov.Error, match="no virtual memory"):
        vramgov.reserve("1GiB")
    with vramgov.limit(300 * MIB + 2 * UNIT, spill=2 * UNIT) as limit:
        assert not _memory.attach(torch.device("cuda:1")).native.has_context
        for device in ("cuda:0", "cuda:1"):
            held = [block(UNIT, device) for _ in range(4)]
            assert limit.spilled_bytes >= 2 * UNIT
            held[-1][:3] = torch.tensor([1, 2, 3])
            assert held[-1][:3].tolist() == [1, 2, 3]
            with refused():
                block(UNIT, device)
    del held
    with vramgov.limit(300 * MIB + UNIT, device=1):
        block(2 * UNIT, "cuda:0")
        with refused():
            block(2 * UNIT, "cuda:1")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    with pytest.raises(vramgov.Error, match="no host-located pages, which expandable segments"):
        vramgov.limit("1GiB", spill="1GiB")
