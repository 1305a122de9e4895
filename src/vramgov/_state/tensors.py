"""Copies of tensors' values, made in advance or just before the first write."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch, dryrun
from .._core import Walk

# Smaller tensors are always copied, since BatchNorm changes its own without a new version.
SMALL_BYTES = 1 << 20
# Of one that requires a gradient, such as a running total of losses.
_SMALL_ACTIVATION_BYTES = 4 << 10
_like_parameters: Any = WeakIdKeyDictionary()


def treat_as_parameters(tensors: Iterable[Tensor]) -> None:
    """They are not copied in advance, however small: a weight's scales, for instance."""
    _like_parameters.update(dict.fromkeys(tensors))


class _JoinedCopy:
    """Small tensors of one type on one device, which are quickest to copy joined."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._shapes = [tensor.shape for tensor in tensors]
        self.values = _torch.joined(tensors)
        self._parts: list[Tensor] = []

    def parts(self) -> list[Tensor]:
        if not self._parts:
            pieces = self.values.split([shape.numel() for shape in self._shapes])
            self._parts = [*map(Tensor.view, pieces, self._shapes)]
        return self._parts

    def is_reshaped(self) -> bool:
        kind = self.values.dtype, self.values.device
        return any(
            tensor.shape != shape or (tensor.dtype, tensor.device) != kind
            for tensor, shape in zip(self.tensors, self._shapes, strict=True)
        )

    def differing(self) -> list[tuple[Tensor, Tensor]]:
        if not self.is_reshaped() and _has_same_bits(_torch.joined(self.tensors), self.values):
            return []
        pairs = zip(self.tensors, self.parts(), strict=True)
        return [(tensor, values) for tensor, values in pairs if not _has_same_bits(tensor, values)]

    def restore(self) -> None:
        # A comparison would wait for the GPU. On the CPU, a tensor may be mapped read-only.
        if self.values.is_cuda and not self.is_reshaped():
            _torch.overwrite_each(self.tensors, self.parts())
        else:
            for tensor, values in self.differing():
                _put(tensor, values)


@dataclass
class _Copy:
    owner: Tensor
    target: Tensor  # the owner's memory as it was laid out, or a part of a subclass
    values: Tensor


class TensorCopies:
    """The caller hides its operators from autograd and from modes."""

    def __init__(self, walk: Walk, written_before: set[int]) -> None:
        self._walk = walk
        self._written_before = written_before  # ids, which the tracker keeps from step to step
        self._next_record = 0
        self._joined_copies: list[_JoinedCopy] = []
        self._copies: list[_Copy] = []
        self.copied: set[int] = set()  # ids of tensors
        self.computed: list[Tensor] = []  # that have a graph
        self.is_watched = False  # `before_write` is called for every write
        self._seen_written: dict[int, Tensor] = {}
        self._by_storage: dict[int, list[Tensor]] | None = None
        self._whole_storages: set[int] = set()
        self._views: set[tuple[object, ...]] = set()
        self._data: _torch.DataAliases | None = None

    def update(self, assigns_data: bool) -> None:
        """Takes in the tensors that the walk has found since the last call."""
        walk, first = self._walk, self._next_record
        self._next_record, self._by_storage = walk.size(), None
        if assigns_data:
            self._data = self._data or _torch.DataAliases()
            self._data.add(tensor for _, tensor in walk.tensors(0, only_buffers=False))
        small = []
        for index, tensor in walk.tensors(first, only_buffers=True):
            most_bytes = SMALL_BYTES
            if tensor.requires_grad:
                most_bytes = _SMALL_ACTIVATION_BYTES
                self.computed += [tensor] * (not tensor.is_leaf)
            is_small = _torch.is_dense(tensor) and 0 < tensor.nbytes <= most_bytes
            if is_small and tensor not in _like_parameters:
                small.append(tensor)
            elif self._written_before and self._place(index) in self._written_before:
                self._copy(tensor)
        self.copy_together(small)
        if self._written_before:
            for _, tensor in walk.tensors(first, only_buffers=False):
                if id(tensor) in self._written_before:
                    self._copy(tensor)

    def copy_together(self, tensors: list[Tensor]) -> None:
        alike = defaultdict(list)
        for tensor in tensors:
            alike[tensor.dtype, tensor.device].append(tensor)
        self._joined_copies += map(_JoinedCopy, alike.values())
        self.copied.update(map(id, tensors))

    def as_they_are_now(self) -> "TensorCopies":
        """Copies of the same tensors."""
        now = TensorCopies(self._walk, self._written_before)
        now.copy_together([tensor for joined in self._joined_copies for tensor in joined.tensors])
        for copy in self._copies:
            now._copy(copy.owner)
        if self._data:
            now._data = _torch.DataAliases()
            now._data.add(self._data.tensors)
        return now

    def copied_tensors(self) -> list[Tensor]:
        small = (tensor for joined in self._joined_copies for tensor in joined.tensors)
        return [*small, *(copy.owner for copy in self._copies)]

    def _place(self, index: int) -> int:
        """A buffer that is replaced in each step is known by where it is."""
        _, _, _, parent, key = self._walk.describe(index)
        holder = self._walk.describe(parent)[2] if parent >= 0 else None
        return hash((id(holder), key if isinstance(key, str) else None))

    def _copy(self, tensor: Tensor) -> None:
        parts = _torch.plain_parts(tensor) if id(tensor) not in self.copied else []
        self._copies += [_Copy(tensor, part, part.clone()) for part in parts]
        if parts:
            self.copied.add(id(tensor))

    def sharing_memory_with(self, tensor: Tensor) -> list[Tensor]:
        """Among those that the walk has found."""
        if self._by_storage is None:
            self._by_storage = defaultdict(list)
            for _, known in self._walk.tensors(0, only_buffers=False):
                self._by_storage[_torch.memory_id(known)].append(known)
        return self._by_storage.get(_torch.memory_id(tensor), [])

    def before_write(self, tensor: Tensor) -> None:
        memory = _torch.memory_id(tensor)
        if memory in self._whole_storages:
            return
        owners = self.sharing_memory_with(tensor)
        for owner in owners:
            if id(owner) not in self.copied:
                self._copy(owner)
                self._remember(owner)
            self._seen_written[id(owner)] = owner
            if _torch.fills_its_storage(owner):
                self._whole_storages.add(memory)
        if memory in self._whole_storages or id(tensor) in self.copied:
            return
        view = (memory, *_torch.extent(tensor))
        if view not in self._views:
            self._copy(tensor)
            self._views.add(view)
            if not owners:
                self._seen_written[id(tensor)] = tensor

    def _remember(self, tensor: Tensor) -> None:
        self._written_before.add(id(tensor))
        if not isinstance(tensor, torch.nn.Parameter):
            self._written_before.add(self._place(self._walk.record_of(tensor)))

    def new_versions(self) -> list[Tensor]:
        return [self._walk.describe(index)[1] for index in self._walk.written(accept=False)]

    def written(self) -> Iterator[Tensor]:
        """Some may come twice."""
        yield from self._seen_written.values()
        yield from self.new_versions()
        yield from self._data.assigned() if self._data else ()
        for joined in self._joined_copies:
            yield from (tensor for tensor, _ in joined.differing())

    def uncopied_writes(self) -> list[Tensor]:
        """From now on, these are copied."""
        safe = self.copied
        if self.is_watched and self._data:  # no write to their old memory has gone unseen
            safe = safe | {*map(id, self._data.assigned())}
        lost = [tensor for tensor in self.new_versions() if id(tensor) not in safe]
        for tensor in lost:
            self._remember(tensor)
        return lost

    def restore(self) -> None:
        if self._data:
            self._data.restore()
        for copy in reversed(self._copies):  # where they overlap, the first has the older values
            if copy.owner.shape != copy.target.shape and _torch.is_dense(copy.owner):
                _torch.assign_data(copy.owner, copy.target)
            _torch.data_of(copy.target).copy_(copy.values)
        for joined in reversed(self._joined_copies):
            joined.restore()
        self._seen_written.clear()
        self._whole_storages.clear()

    def bytes_on(self, device: torch.device) -> int:
        copies = [joined.values for joined in self._joined_copies] + [
            copy.values for copy in self._copies
        ]
        return sum(copy.nbytes for copy in copies if copy.device.type == device.type)


def _put(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) == (values.shape, values.dtype, values.device):
        _torch.overwrite_each([tensor], [values])
    else:
        _torch.assign_data(tensor, values.clone())


def _has_same_bits(tensor: Tensor, values: Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (values.shape, values.dtype, values.device):
        return False
    if tensor.is_cuda and dryrun.active():
        return True
    return torch.equal(_bytes(tensor), _bytes(values))


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
