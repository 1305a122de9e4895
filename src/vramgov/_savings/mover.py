"""Copies between the device and the lower tier. On a card they run beside the computation."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import _core, _torch

Ready = torch.cuda.Event | None  # when a copy has arrived


class Mover:
    """Device memory is always allocated and freed in the order of the computing stream, which waits
    for a copy before it uses or frees its tensor."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.time_copies: Callable[[int, float, bool], None] | None = None
        self._streams = [torch.cuda.Stream(device) for _ in range(2 * self.on_gpu)]
        self._sending: deque[tuple[Tensor, Ready]] = deque()
        self.set_window(0)

    def set_window(self, window_bytes: int) -> None:
        self.finish_sending()
        self.window_bytes = window_bytes
        self.schedule = _core.Schedule(window_bytes)

    def is_lower(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and (self.on_gpu or _core.is_in_file_buffer(tensor.data_ptr()))

    def lower_like(self, tensor: Tensor) -> Tensor:
        with _torch.unobserved():
            strides = torch.empty_like(tensor, device="meta").stride()
            if self.on_gpu:
                return torch.empty_strided(
                    tensor.shape, strides, dtype=tensor.dtype, device="cpu", pin_memory=True
                )
            flat = torch.from_numpy(_core.file_buffer(tensor.nbytes)).view(tensor.dtype)
            return _torch.data_of(flat.as_strided(tensor.shape, strides))

    def copy_to_lower(self, tensor: Tensor) -> Tensor:
        """It has arrived when this returns."""
        with _torch.unobserved():
            if tensor.is_cpu:
                return self.lower_like(tensor).copy_(tensor)
            copy = self.send(tensor)[0]
        self.synchronize()
        return copy

    def send(self, tensor: Tensor, to: Tensor | None = None) -> tuple[Tensor, Ready]:
        to = self.lower_like(tensor) if to is None else to
        ready = self._copy(to, tensor, 0, None)
        if ready is not None:
            self._sending.append((tensor, ready))
            for _ in range(min(self.schedule.send(tensor.nbytes), len(self._sending))):
                self.wait(self._sending[0][1])
                self._sending.popleft()
        return to, ready

    def fetch(self, tensor: Tensor, sent: Ready = None) -> tuple[Tensor, Ready]:
        """The caller must `wait` before it uses the copy, or drops it."""
        with _torch.unobserved():
            to = torch.empty_like(tensor, device=self.device, requires_grad=False)
        return to, self._copy(to, tensor, 1, sent)

    def wait(self, ready: Ready) -> None:
        if ready is not None:
            torch.cuda.current_stream(self.device).wait_event(ready)

    def finish_sending(self) -> None:
        """The computing stream waits, and the host does not."""
        if self._sending:
            self.wait(self._sending[-1][1])
            self._sending.clear()
            self.schedule.forget_sends()

    def finish_fetching(self) -> None:
        """Afterwards the host may overwrite what has been fetched."""
        for stream in self._streams[1:]:
            stream.synchronize()

    def synchronize(self) -> None:
        """Afterwards the host may read and write what is in the lower tier."""
        self.finish_sending()
        for stream in self._streams:
            stream.synchronize()

    def clock(self) -> float:
        if not self.on_gpu:
            return time.thread_time()  # which other processes do not lengthen
        torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _copy(self, to: Tensor, source: Tensor, direction: int, after: Ready) -> Ready:
        with _torch.unobserved(), self._timed(source.nbytes, is_fetch=direction == 1):
            if not self.on_gpu:
                to.copy_(source)
                return None
            stream = self._streams[direction]
            stream.wait_stream(torch.cuda.current_stream(self.device))
            if after is not None:
                stream.wait_event(after)
            with torch.cuda.stream(stream):
                to.copy_(source, non_blocking=True)
            ready: Ready = stream.record_event()
            return ready

    @contextmanager
    def _timed(self, size_bytes: int, is_fetch: bool) -> Iterator[None]:
        began = self.clock() if self.time_copies else 0.0
        yield
        if self.time_copies:
            self.time_copies(size_bytes, self.clock() - began, is_fetch)
