"""The real host sensor, with a real second process. Limits of control groups are in core/."""

import time

import pytest
import torch

from support.memory_helpers import MIB, eventually, neighbour
from support.processes import (
    Worker,
    runs_in,
)
from vramgov import _memory

pytestmark = [pytest.mark.alone, runs_in(Worker("cpu"))]

SIZE = 512 * MIB
# Other programs run on this machine too, so each check needs only one quiet try.
TOLERANCE = 48 * MIB


@pytest.fixture(scope="module")
def memory():
    memory = _memory.attach(torch.device("cpu"))
    memory.open(None)
    return memory


def test_taking_and_freeing_show_at_once(memory):
    def shows():
        before = memory.supply()
        hold(SIZE)
        during = memory.supply()
        hold(0)
        errors = (
            before.now_bytes - during.now_bytes - SIZE,
            before.now_bytes - memory.supply().now_bytes,
            max(SIZE - (during.alone_bytes - during.now_bytes), 0),
        )
        return max(map(abs, errors)) < TOLERANCE

    with neighbour("host") as hold:
        assert eventually(shows)


def test_a_spike_between_readings_is_noticed(memory):
    def noticed():
        memory.supply()
        hold(SIZE)
        time.sleep(0.05)
        hold(0)
        supply = memory.supply()
        return abs(supply.now_bytes - supply.low_bytes - SIZE) < TOLERANCE

    with neighbour("host") as hold:
        assert eventually(noticed)


def test_our_own_tensors_move_no_figure(memory):
    def steady():
        supplies = [memory.supply()]
        held = torch.empty(SIZE, dtype=torch.uint8)
        supplies.append(memory.supply())
        held.fill_(1)
        supplies.append(memory.supply())
        del held
        memory.release_cache()
        supplies.append(memory.supply())
        figures = [figure for each in supplies[1:] for figure in (each.now_bytes, each.low_bytes)]
        return all(abs(figure - supplies[0].now_bytes) < TOLERANCE for figure in figures)

    assert eventually(steady)
