"""One or more forward passes and their backward pass, run under one plan."""

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core, _torch
from .._batch.tree import tensors_in
from .._core import Keeping
from .._state import StateTracker
from .._torch.layout import layout_of
from .copies import WeightCopies
from .dropped import DroppedActivations, Packed, still_held
from .heads import HeadCalls
from .logits import Logits
from .operands import DataLog, Operands
from .profiling_store import ProfilingStore
from .recompute import KnownBehaviour, NotRepeatable, RecomputableCall, try_recomputing
from .saved import SavedParts, SavedTensor, SavedTensors
from .storage import ManagedStorage, can_move, is_plain

BlockCall = tuple[nn.Module, int]  # a block, and how often it has been called before
_SENDING = (Keeping.offload, Keeping.recompute_from_lower)
_RECOMPUTING = (Keeping.selective, Keeping.recompute, Keeping.recompute_from_lower)


@dataclass
class BlockChoices:
    """A block call that they do not know is offloaded, and chunked if it can be."""

    keeping: dict[BlockCall, Keeping] = field(default_factory=dict)
    chunked: set[BlockCall] = field(default_factory=set)
    eager: set[BlockCall] = field(default_factory=set)
    needs_hooks: bool = True
    may_chunk: bool = True


@dataclass
class BlockFacts:
    """What is known of the blocks under any plan."""

    output_layers: set[nn.Module]
    tracker: StateTracker
    behaviours: dict[BlockCall, KnownBehaviour] = field(
        default_factory=lambda: defaultdict(KnownBehaviour)
    )


class _Pass:
    """It lives as long as the graph of one forward pass."""


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast's cache would keep a cast of each weight on the device until its context ends."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


class Iteration:
    """Only its graph keeps it alive."""

    def __init__(
        self,
        choices: BlockChoices,
        copies: WeightCopies,
        facts: BlockFacts,
        profiler: _core.Profiler | None,
        store: ProfilingStore | None,
        on_end: Callable[["Iteration"], None],
    ) -> None:
        self._choices = choices
        self._copies = copies
        self._mover = copies.mover
        self._facts = facts
        self.profiler = profiler
        self._store = store  # the profiled step's
        self._packed: list[Packed] = []  # in the block call that is being profiled
        self._tried: dict[int, Operands] = {}  # by block call, until the backward pass
        self._data_log: DataLog | None = None
        # Before autograd has saved any view of them.
        recomputed = {
            block_call[0] for block_call, kept in choices.keeping.items() if kept in _RECOMPUTING
        }
        self._aliased = [
            weight
            for block in recomputed
            for weight in block.parameters()
            if not copies.is_away(weight) and _torch.has_other_owners(weight)
        ]
        self._on_end = on_end
        self.calls: list[BlockCall] = []
        self.is_over = False
        self._call_counts: Counter[nn.Module] = Counter()
        self._keeping = Keeping.offload if profiler else Keeping.keep
        # What the backward pass will need, last first.
        self._needed: list[Callable[[], ManagedStorage | None]] = []
        self._passes: list[weakref.ref[_Pass]] = []
        self._pass = _Pass()
        self._heads = HeadCalls(copies, profiler, store)
        self._saved = SavedTensors()
        self._queue = copies.offload_queue
        self._user_hook: Any = None  # packs saved tensors, and was set around this forward pass
        self.reached: nn.Module | None = None  # by the backward pass

    @property
    def goes_on(self) -> bool:
        """Not if its first result was dropped without a backward pass, as in an evaluation."""
        return not self.is_over and all(reference() is not None for reference in self._passes[:1])

    @property
    def has_skipped_savings(self) -> bool:
        return self._store is not None and self._store.has_skipped

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._passes.append(weakref.ref(self._pass))
        _torch.watch_data(self._saved, True)
        hook = _torch.saving_hook()
        is_ours = isinstance(getattr(hook, "__self__", None), Iteration)
        self._user_hook = None if is_ours else hook
        if self._store:
            self._store.begin_forward()
        try:
            if self._choices.needs_hooks and not self._user_hook:
                with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                    yield
            else:
                yield
            self._queue.flush()
        finally:
            self._pass, self._user_hook = _Pass(), None
            self._mover.finish_sending()
            if self.profiler:
                self.profiler.end_forward()

    def discard(self) -> None:
        """Frees what it has saved, whoever still holds its graph."""
        self.is_over = True
        _torch.watch_data(self._saved, False)
        self._saved.discard()
        self._heads.discard()
        self._packed.clear()

    def call_block(self, block: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_checkpointed = _torch.saving_hook() not in (None, self._pack, self._user_hook)
        if is_checkpointed or _torch.is_transformed():  # by the model itself
            return forward(*args, **kwargs)
        self._queue.flush()
        block_call, index = (block, self._call_counts[block]), len(self.calls)
        self._call_counts[block] += 1
        self.calls.append(block_call)
        is_known = block_call in self._choices.keeping
        self._keeping = self._choices.keeping.get(block_call, Keeping.offload)
        if self._user_hook:  # which must get every saved tensor, once
            self._keeping = Keeping.keep
        if self.profiler:
            self.profiler.begin_call()

        is_chunked = (
            block_call in self._choices.chunked if is_known else block in self._facts.output_layers
        )
        is_chunked &= self._choices.may_chunk and not self._user_hook
        if is_chunked and self._heads.may_be_lazy(block, args):
            is_eager, watch = (
                block_call in self._choices.eager,
                partial(self._watch, self._pass, index),
            )
            return self._heads.lazy_logits(block, args[0], index, is_eager, watch)
        with nullcontext() if self._keeping is Keeping.keep else _without_cached_casts():
            if self.profiler:
                outputs = self._profiled_call(self.profiler, block, forward, args, kwargs)
            elif self._keeping in _RECOMPUTING:
                outputs = self._recomputed(block, forward, args, kwargs)
            else:
                outputs = forward(*args, **kwargs)
        self._queue.flush()
        self._watch(self._pass, index, *tensors_in(outputs, into_objects=True))
        return outputs

    def _call(self, block: nn.Module, forward: Any, args: Any, kwargs: Any) -> RecomputableCall:
        self._data_log = self._data_log or DataLog()
        return RecomputableCall(block, forward, args, kwargs, self._facts.tracker, self._data_log)

    def _recomputed(self, block: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        writes, place, kept = self._copies.writes, len(self._needed), list[ManagedStorage]()
        unforeseen, before = writes.unforeseen, dict[Tensor, Tensor]()

        @contextmanager
        def again() -> Iterator[None]:
            helds, kept[:] = [*kept], []
            with writes.as_before(before), self._copies.in_use(helds):
                yield

        call, writes.before = self._call(block, forward, args, kwargs), before
        known = self._facts.behaviours[self.calls[-1]]
        try:
            is_selective, first = (
                self._keeping is Keeping.selective,
                self._saved.checking_recomputed(),
            )
            outputs = call.checkpointed(is_selective, known, before, first, again)
        except NotRepeatable as effect:
            if before:
                raise call.failure(f"it has used its weights' `.data` before {effect}") from None
            # The step is measured again, since the plan no longer knows this call.
            del self._choices.keeping[self.calls[-1]]
            self._keeping = Keeping.offload
        finally:
            writes.before = None
        if self._keeping is Keeping.offload:
            return forward(*args, **kwargs)
        self._copies.collect_writes()
        written = call.written_operand(except_through_data=before) or call.before.cannot_rewind()
        if written or writes.unforeseen > unforeseen:
            raise _core.Error(
                f"A {call.name} has written to {written or 'its weights'}, which it did not do in "
                "the first step, and recomputing it would write twice. Do that outside `forward`."
            )
        call.operands.start_again()
        call.operands.add_checksums(self._aliased)
        kept[:], self._needed[place:place] = self._copies.for_recomputation()
        return outputs

    def _profiled_call(
        self, profiler: _core.Profiler, block: nn.Module, forward: Any, *arguments: Any
    ) -> Any:
        call, writes = self._call(block, forward, *arguments), self._copies.writes.count
        has_parts = any(True for _ in block.children())
        for tensor in call.inputs:
            if can_move(tensor, self._mover.device):
                profiler.is_input(self._number(profiler, tensor.untyped_storage()))
        began, self._packed = self._mover.clock(), []
        with call.before.guard(lambda _: None) if has_parts else nullcontext():
            outputs = call.run(*call.inputs)
        self._queue.flush()
        profiler.end_call(self._mover.clock() - began - call.before.guard_seconds)
        found = None
        packed, self._packed = self._packed, []
        self._copies.collect_writes()
        store = self._store
        assert store is not None
        helds = still_held(packed)
        saved_bytes = sum(held.size_bytes for held in helds)
        is_needed = has_parts and not store.can_skip_saving(saved_bytes)
        if is_needed and self._copies.writes.count == writes:
            known = self._facts.behaviours[self.calls[-1]]
            found = try_recomputing(call, known, outputs, self._mover)
        for tensor in call.tensors_in_other_arguments() if found else ():
            if is_plain(tensor) and tensor.device == self._mover.device:
                profiler.is_retained(self._number(profiler, tensor.untyped_storage()))
        profiler.set_recompute_cost(found or _core.RecomputeCost(0, 0, 0, 0))
        if not found:
            store.require_room_for_later_blocks(block, saved_bytes)
            return outputs
        call.operands.start_again()
        self._tried[len(self.calls) - 1] = copy.copy(call.operands)
        if store.should_recompute(saved_bytes) and helds:
            DroppedActivations(block, call, packed, self._store_input, store, self._copies)
        return outputs

    def _check_tried(self, profiler: _core.Profiler) -> None:
        """Plain PyTorch lets the program write to what a block has read and not saved."""
        while self._tried:
            index, operands = self._tried.popitem()
            if operands.written():
                profiler.cannot_recompute(index)

    def _store_input(self, tensor: Tensor) -> ManagedStorage | None:
        assert self._store is not None
        if not can_move(tensor, self._mover.device):
            return None
        held = self._hold(tensor)[0]
        if held.source is None:
            held.snapshot(tensor)
            self._queue.remove(held)
            self._store.put_now(held)
        return held

    def _watch(self, of_pass: _Pass, index: int, *tensors: Tensor) -> None:
        for tensor in tensors:
            if type(tensor) in (Tensor, Logits) and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._reach, of_pass, index))

    def _reach(self, of_pass: _Pass, index: int, _: Any) -> None:
        if self.is_over:
            return
        self._heads.reached(index)
        is_first, self.reached = self.reached is None, self.calls[index][0]
        if is_first:
            if self.profiler:
                self._check_tried(self.profiler)
            self._queue.flush()
            self._queue.clear()
            _torch.after_backward(self._end)
            self._copies.drop()
            needed = [
                found for held in reversed(self._needed) if (found := held()) and found.is_away
            ]
            self._copies.expect(list(dict.fromkeys(needed)))
            self._needed.clear()
        if self.profiler:
            if _torch.keeps_graph():
                self.profiler.retains_graph()
            self.profiler.begin_backward(index)

    def _end(self) -> None:
        self.is_over = True
        _torch.watch_data(self._saved, False)
        self._copies.expect([])
        self._heads.close()
        self._mover.synchronize()
        self._on_end(self)

    @_torch.not_compiled(recursive=True)
    def _pack(self, tensor: Tensor) -> SavedTensor | SavedParts:
        if type(tensor) is not Tensor and (parts := SavedParts.of(tensor, self._pack)):
            return parts
        self._queue.flush()
        held, is_new = self._hold(tensor) if can_move(tensor, self._mover.device) else (None, False)
        if self.profiler and not tensor.is_nested:
            reference = weakref.ref(held) if held and is_new else None
            self._packed.append(Packed(tensor.shape, tensor.dtype, reference))
        if held is None:
            return self._saved.add(tensor, None)
        if held.source is None:
            if self.profiler:
                held.number = number = self._number(self.profiler, tensor.untyped_storage())
                self.profiler.saved(number)
                held.on_fetch = partial(self.profiler.fetching, number)
            # The last block call that saves a storage decides where it waits.
            if self._keeping in _SENDING:
                self._queue.add(held, self._store.put_now if self._store else ManagedStorage.let_go)
            else:
                self._queue.remove(held)
        elif self.profiler and held.number >= 0:
            self.profiler.saved(held.number)
        self._needed.append(weakref.ref(held))
        return self._saved.add(tensor, held)

    def _hold(self, tensor: Tensor) -> tuple[ManagedStorage, bool]:
        """Also says whether nothing had held it before."""
        storage = tensor.untyped_storage()
        held = ManagedStorage.of(storage)
        if held is not None and held.source is not None:
            return held, False
        is_new = held is None or not held.has_values_of(tensor)
        if held is None or is_new:
            held = ManagedStorage(self._mover, storage.nbytes())
        held.save(storage)
        return held, is_new

    @_torch.not_compiled(recursive=True)
    def _unpack(self, saved: SavedTensor | SavedParts) -> Any:
        if isinstance(saved, SavedParts):
            return saved.unpack(self._unpack)
        tensor = saved.unpack()
        if not (held := saved.held):
            return tensor
        self._queue.remove(held)
        self._copies.used(held)
        profiler = self.profiler
        if (
            profiler
            and held.number >= 0
            and not torch.is_grad_enabled()
            and profiler.unpacked(held.number)
        ):
            # A slice is a storage of its own, which dies when the operator is done with it.
            storage = tensor.untyped_storage()[:]
            weakref.finalize(storage, profiler.spent, held.number).atexit = False
            weakref.finalize(saved, profiler.mark).atexit = False
            with _torch.unobserved():
                return layout_of(tensor).over(_torch.bytes_of(storage))
        return tensor

    @staticmethod
    def _number(profiler: _core.Profiler, storage: Any) -> int:
        if getattr(storage, "vramgov_profile", (None,))[0] is not profiler:
            number = profiler.add_storage(storage.nbytes())
            storage.vramgov_profile = profiler, number
            weakref.finalize(storage, profiler.died, number).atexit = False
        return int(storage.vramgov_profile[1])
