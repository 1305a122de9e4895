"""Evicts a profiled step's tensors from the device when operators need the memory. An operator
that runs out of memory all the same is repeated."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .. import _core, _torch
from .._batch.tree import tensors_in
from .._memory.oom import is_out_of_memory, release_frames
from .._state import GeneratorState

T = TypeVar("T")


class Evictable(Protocol):
    def evict(self, is_urgent: bool) -> bool:
        """Moves some tensors off the device, and says whether there were any."""

    def withhold_spill(self, is_withheld: bool) -> bool:
        """Says whether the step may spill."""

    def is_crowded(self, operand_bytes: int) -> bool: ...

    def note_parameters(self, parameters: Iterable[Tensor]) -> None:
        """An operator uses these themselves, so they must stay where they are."""

    def before_write(self, tensor: Tensor) -> None: ...

    def before_backward(self, inputs: list[Tensor]) -> None: ...


_evictables: "weakref.WeakSet[Evictable]" = weakref.WeakSet()


def start(evictable: Evictable) -> None:
    """It covers all that the thread runs from now on, the user's loss and other models included."""
    if evictable not in _evictables:
        _evictables.add(evictable)
        weakref.finalize(evictable, stop_if_idle).atexit = False
    _mode.set_active(True)


def stop(evictable: Evictable) -> None:
    _evictables.discard(evictable)
    stop_if_idle()


def stop_if_idle() -> None:
    """Call it after a backward pass too, since that restores the modes which it began with."""
    if not [*_evictables] and not _torch.in_backward():
        _mode.set_active(False)


def before_backward(inputs: list[Tensor]) -> None:
    for evictable in [*_evictables]:
        evictable.before_backward(inputs)


def retrying(run: Callable[[], T]) -> T:
    """`run` must change nothing if it runs out of memory. It spills once nothing can be evicted."""
    evictables = [*_evictables] if _evictables else []
    while evictables:
        may_spill = [evictable.withhold_spill(True) for evictable in evictables]
        try:
            return run()
        except RuntimeError as error:
            if not is_out_of_memory(error, refused=True):
                raise
            if not any(evictable.evict(is_urgent=True) for evictable in evictables):
                if not any(may_spill):
                    raise
                release_frames(error)
                break
            release_frames(error)
        finally:
            for evictable in evictables:
                evictable.withhold_spill(False)
    return run()


def _dispatch(schema: _torch.Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands = [
        operand
        for value in (*args, *kwargs.values())
        for operand in (value if type(value) in (list, tuple) else (value,))
        if type(operand) in (Tensor, nn.Parameter)
    ]
    operand_bytes = sum(operand.numel() * operand.itemsize for operand in operands)
    given = schema.bind(args, kwargs) if schema.written else {}
    for evictable in [*_evictables]:
        for written in tensors_in([given[name] for name in schema.written]):
            evictable.before_write(written)
        evictable.note_parameters(operand for operand in operands if type(operand) is not Tensor)
        while not schema.is_view and evictable.is_crowded(operand_bytes) and evictable.evict(False):
            pass
    # These cannot be repeated. Batch normalisation writes its statistics without saying so.
    if schema.written or not _core.is_transparent(schema.name) or "batch_norm" in schema.name:
        return schema.op(*args, **kwargs)
    if not schema.random:
        return retrying(lambda: schema.op(*args, **kwargs))
    own = schema.bind(args, kwargs).get("generator")
    defaults = torch.default_generator, *torch.cuda.default_generators
    with _torch.unobserved():
        before = GeneratorState([own] if own else defaults)

    def draw() -> Any:
        try:
            return schema.op(*args, **kwargs)
        except RuntimeError:
            before.restore()
            raise

    return retrying(draw)


_mode = _torch.BottomMode(_dispatch)
