"""Notices writes to the tensors that a recomputation will read and that have no copy."""

import weakref
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, dryrun
from .mover import Mover


class _Memory(NamedTuple):
    """A range of a storage, which this does not keep alive."""

    storage: "weakref.ref[torch.UntypedStorage]"
    begin: int
    end: int

    @staticmethod
    def of(tensor: Tensor) -> "_Memory | None":
        if not _torch.is_plain(tensor):
            return None
        return _Memory(weakref.ref(tensor.untyped_storage()), *_torch.byte_span(tensor))

    def overlaps(self, other: "_Memory | None") -> bool:
        """An object has one plain weak reference, so this holds after the storage has died."""
        if other is None or other.storage is not self.storage:
            return False
        return self.begin < other.end and other.begin < self.end


class _DataUse(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    memory: _Memory | None
    counter: Tensor | None  # of the alias's version; none for an assignment

    @property
    def writes(self) -> int:
        return 1 if self.counter is None else _torch.version(self.counter)


class DataLog(_torch.DataListener):
    """Every use of `.data` while this lives. Each alias has a version of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: list[_DataUse] = []

    def after_access(self, tensor: Tensor, alias: Tensor) -> None:
        with _torch.unobserved():
            if (memory := _Memory.of(alias)) is not None:
                counter = _torch.version_counter(alias)
                self._uses.append(_DataUse(weakref.ref(tensor), memory, counter))

    def before_assignment(self, tensor: Tensor) -> None:
        self._uses.append(_DataUse(weakref.ref(tensor), None, None))

    def mark(self) -> dict[int, int]:
        return {index: writes for index, use in enumerate(self._uses) if (writes := use.writes)}

    def writes_since(self, mark: dict[int, int]) -> list[_DataUse]:
        now = self.mark()
        return [self._uses[index] for index in now if now[index] != mark.get(index)]


class _Operand:
    """It keeps only a parameter alive, so that an activation can leave the device."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        self._parameter = tensor if isinstance(tensor, nn.Parameter) else None
        self._memory = _Memory.of(tensor) if self._parameter is None else None
        self._counter = _torch.version_counter(tensor) if self._memory else tensor
        self._version = _torch.version(tensor)
        self.checksum: int | None = None

    def has_new_version(self) -> bool:
        return _torch.version(self._counter) != self._version

    def is_written_by(self, use: _DataUse) -> bool:
        if (tensor := self.tensor()) is not None and use.tensor() is tensor:
            return use.counter is not None or self._parameter is not None
        memory = self._memory if self._parameter is None else _Memory.of(self._parameter)
        return use.memory is not None and use.memory.overlaps(memory)

    def has_new_checksum(self) -> bool:
        tensor = self._parameter
        if tensor is None or self.checksum is None:
            return False
        return _checksum(tensor) != self.checksum


class Operands:
    """A write shows in a tensor's version, in that of an alias from `.data`, or in a checksum."""

    def __init__(self, log: DataLog, tensors: Iterable[Tensor]) -> None:
        self._log, self._mark = log, log.mark()
        with _torch.unobserved():
            self._operands = [*map(_Operand, tensors)]

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """They have copies now."""
        copied = set(map(id, tensors))
        self._operands = [known for known in self._operands if id(known.tensor()) not in copied]

    def add_checksums(self, parameters: Iterable[Tensor]) -> None:
        """For a write through an older alias or a pointer, which nothing else shows."""
        wanted = {id(tensor) for tensor in parameters if _torch.is_dense(tensor)}
        for operand in self._operands if wanted and not dryrun.active() else ():
            if id(tensor := operand.tensor()) in wanted and tensor is not None:
                with _torch.unobserved():
                    operand.checksum = _checksum(tensor)

    def written(self, except_through_data: Collection[Tensor] = ()) -> list[Tensor | None]:
        """Since this was made, or through `.data` since `start_again`. None for a dead one."""
        uses = self._log.writes_since(self._mark)
        excepted = set(map(id, except_through_data))
        with _torch.unobserved():
            return [
                operand.tensor()
                for operand in self._operands
                if operand.has_new_version()
                or operand.has_new_checksum()
                or (id(operand.tensor()) not in excepted and any(map(operand.is_written_by, uses)))
            ]

    def share_memory_with(self, tensor: Tensor, excepted: Collection[Tensor]) -> bool:
        with _torch.unobserved():
            memory, skipped = _torch.memory_id(tensor), set(map(id, excepted))
            alive = (operand.tensor() for operand in self._operands)
            return any(
                other is not None and id(other) not in skipped and _torch.memory_id(other) == memory
                for other in alive
            )

    def start_again(self) -> None:
        self._mark = self._log.mark()


class Backups:
    """Copies of tensors that a kernel may write through a pointer, which changes no version."""

    def __init__(self, tensors: list[Tensor], mover: Mover) -> None:
        with _torch.unobserved():
            self._copies = [
                (tensor, _checksum(tensor), mover.copy_aside(tensor))
                for tensor in (() if dryrun.active() else tensors)
                if _torch.is_dense(tensor) and tensor.numel() and not mover.is_lower(tensor)
            ]

    def restore(self) -> bool:
        """Says whether any has been written."""
        with _torch.unobserved():
            written = [entry for entry in self._copies if _checksum(entry[0]) != entry[1]]
            for tensor, _, copy in written:
                _torch.data_of(tensor).copy_(copy)
        self._copies.clear()
        return bool(written)


def _checksum(tensor: Tensor) -> int:
    """Of every byte between its first element and its last."""
    memory = _Memory.of(tensor)
    assert memory is not None
    return _torch.checksum(_torch.bytes_of(tensor.untyped_storage())[memory.begin : memory.end])
