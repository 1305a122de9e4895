"""Remembers what a forward pass changes, so that a try can be undone."""

import pickle
import random
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .._core import Error, are_identical, format_size
from .attributes import Attributes

# Smaller buffers are always copied, since BatchNorm changes its own without saying so.
ALWAYS_COPIED_BYTES = 1 << 20
# Up to this size, a buffer is copied until a step has left it unchanged.
_COPIED_AT_FIRST_BYTES = 64 << 20
_GENERATORS_KEPT = 64
_NO_ATTRIBUTES = Attributes(())


class RandomState:
    """With `foreign`, also that of Python's and numpy's generators, which is slower to read."""

    def __init__(self, generators: Iterable[torch.Generator], foreign: bool) -> None:
        self._torch = [(generator, generator.get_state()) for generator in generators]
        self._foreign: Any = _foreign_state() if foreign else None

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        if self._foreign:
            random.setstate(self._foreign[0])
            np.random.set_state(self._foreign[1])

    def add(self, generator: torch.Generator) -> None:
        self._torch.append((generator, generator.get_state()))

    def foreign_has_moved(self) -> bool:
        return pickle.dumps(self._foreign) != pickle.dumps(_foreign_state())


def _foreign_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


class _Copies:
    """Of tensors that are alike. Vectors, of which BatchNorm has many, are quickest joined."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._joined = None
        if tensors[0].ndim == 1:
            self._joined = tensors[0].new_empty(sum(map(len, tensors)))
            self.copies = list(self._joined.split(list(map(len, tensors))))
        else:
            self.copies = list(map(torch.empty_like, tensors))

    def save(self) -> None:
        if self._joined is None:
            _torch.copy_each(self.copies, self.tensors)
        else:
            _torch.join_into(self._joined, self.tensors)


class ForwardState:
    """The model's buffers and attributes, other tensors that were written, and the generators."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index])
        self._others: dict[int, Tensor] = {}
        self._changes: dict[int, bool] = {}  # by the id of a large tensor, once known
        self._bound: list[Tensor | None] | None = None
        self._groups: list[_Copies] = []
        self._large: list[tuple[Tensor, int, bool]] = []  # with the version, and whether copied
        self._changing: dict[nn.Module, None] = {}  # modules that were seen to set attributes
        self.attributes = _NO_ATTRIBUTES
        self.random = self.random_state(foreign=False)
        self.rescan()

    def rescan(self) -> None:
        modules = list(self._model.modules())
        self._slots = [
            (table, name) for table in map(_torch.buffer_table, modules) for name in table
        ]
        for value in (value for module in modules for value in vars(module).values()):
            if isinstance(value, torch.Generator):
                self.include_generator(value)
        self._bound = None

    def include(self, tensors: Iterable[Tensor]) -> None:
        """Takes effect at the next `save`."""
        for tensor in tensors:
            if not self._changes.get(id(tensor)):
                self._others[id(tensor)] = tensor
                self._changes[id(tensor)] = True
                self._bound = None

    def include_generator(self, generator: torch.Generator) -> None:
        if generator not in self.generators:
            del self.generators[_GENERATORS_KEPT:]
            self.generators.append(generator)
            self.random.add(generator)

    def random_state(self, foreign: bool = True) -> RandomState:
        return RandomState(self.generators, foreign)

    def buffers(self) -> list[Tensor | None]:
        return [table.get(name) for table, name in self._slots]

    def save(self, thorough: bool = True, foreign_random: bool = True) -> bool:
        """Says whether it had to make room for copies. Unless it is `thorough`, it keeps only the
        attributes of modules that have changed theirs before."""
        self.random = self.random_state(foreign_random or thorough)
        if thorough or self._changing:
            self.attributes = Attributes(self._model.modules() if thorough else self._changing)
        else:
            self.attributes = _NO_ATTRIBUTES
        bound = self.buffers()
        stale = self._bound is None or not are_identical(bound, self._bound)
        if stale:
            self._make_copies(bound)
        for group in self._groups:
            group.save()
        self._large = [(one, _torch.version(one), copied) for one, _, copied in self._large]
        return stale and bool(self._groups)

    def restore(self) -> None:
        self.random.restore()
        self.restore_tensors()

    def _note_attributes(self) -> None:
        for change in self.attributes.changes():
            self._changing[change.module] = None

    def restore_tensors(self) -> None:
        self._note_attributes()
        self.attributes.restore()
        for (table, name), tensor in zip(self._slots, self._bound or (), strict=False):
            table[name] = tensor
        for group in self._groups:
            _torch.copy_each(group.tensors, group.copies)
        for tensor, version, copied in self._large:
            if not copied and _torch.version(tensor) != version:
                self.include([tensor])
                raise Error(
                    f"A try changed a buffer of {format_size(tensor.nbytes)} for the first time, "
                    "and cannot be undone. The weights are as they were; from now on that buffer "
                    "is copied before each step."
                )

    def learn(self) -> None:
        """After a step: notes which modules and large buffers it changed."""
        if self.attributes is not _NO_ATTRIBUTES:
            self._note_attributes()
            self.attributes = _NO_ATTRIBUTES
        for tensor, version, copied in self._large:
            changes = self._changes.get(id(tensor))
            if changes is None and copied:  # a write through `.data` leaves the version as it was
                pairs = (
                    pair
                    for one in self._groups
                    for pair in zip(one.tensors, one.copies, strict=True)
                )
                changes = not tensor.equal(next(copy for one, copy in pairs if one is tensor))
            changes = changes or _torch.version(tensor) != version
            self._changes[id(tensor)] = changes
            if changes != copied:
                self._bound = None

    def _make_copies(self, bound: list[Tensor | None]) -> None:
        tensors = {id(one): one for one in bound if one is not None} | self._others
        self._changes = {key: value for key, value in self._changes.items() if key in tensors}
        self._bound, self._groups, self._large = None, [], []
        alike = defaultdict(list)  # torch copies a list at once only if its tensors are alike
        for key, tensor in tensors.items():
            if tensor.layout != torch.strided or tensor.is_inference() or 0 in tensor.stride():
                continue
            copied = tensor.nbytes <= ALWAYS_COPIED_BYTES
            if not copied:
                copied = self._changes.get(key, tensor.nbytes <= _COPIED_AT_FIRST_BYTES)
                self._large.append((tensor, 0, copied))
            if copied:
                alike[tensor.dtype, tensor.device, tensor.ndim == 1].append(tensor)
        self._groups = list(map(_Copies, alike.values()))
        self._bound = bound
