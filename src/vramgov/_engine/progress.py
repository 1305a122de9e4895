"""Where an attempt is, in case it runs out of memory there, and its peak so far."""

from .. import _core
from .._batch.batch import Batch, Cut
from .._memory import Memory


class Progress:
    def __init__(self, memory: Memory, batch: Batch, trains: bool) -> None:
        self._memory, self._batch, self._trains = memory, batch, trains
        self.phase, self.samples, self.shape = "start of the step", 0, _core.Shape(0, 0, False)
        self.peak_bytes = self.peak_spilled_bytes = 0

    def enter(
        self, phase: str, samples: int = 0, elements: int = 0, accumulating: bool = False
    ) -> None:
        self.phase, self.samples = phase, samples
        self.shape = _core.Shape(samples, elements, accumulating and self._trains)
        self.restart_peak()

    def enter_batch(self, batch: Batch) -> None:
        self.enter("forward pass", batch.samples, batch.elements_per_sample)

    def enter_micro_batch(self, cut: Cut, accumulating: bool = False) -> None:
        batch, leaves = self._batch, self._batch.tree.leaves
        trimmed: int = sum(
            leaves[i].numel() // leaves[i].shape[1] * (leaves[i].shape[1] - width)
            for i, width in cut.widths.items()
        )
        elements = batch.elements_per_sample - trimmed // batch.samples
        self.enter("forward pass", len(cut.rows), elements, accumulating)

    def restart_peak(self) -> None:
        usage = self._memory.usage()
        self.peak_bytes = max(self.peak_bytes, usage.peak_bytes)
        self.peak_spilled_bytes = max(self.peak_spilled_bytes, usage.peak_spilled_bytes)
        self._memory.restart_peak()
