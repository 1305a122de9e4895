"""Sees every spill of a run. The ledger's own figure starts again with each peak."""

from collections.abc import Iterator
from contextlib import contextmanager

from vramgov._memory import Memory
from vramgov._torch import replaced


@contextmanager
def noting_spills(memory: Memory) -> Iterator[list[int]]:
    spills: list[int] = []
    restart_peak = memory.restart_peak

    def note_and_restart() -> None:
        if spilled_bytes := memory.usage().peak_spilled_bytes:
            spills.append(spilled_bytes)
        restart_peak()

    restart_peak()
    with replaced(memory, restart_peak=note_and_restart):
        yield spills
        note_and_restart()
