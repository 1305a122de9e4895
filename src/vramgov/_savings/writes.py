"""Notices what a forward pass writes to weights, and carries it from our copies to them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch, dryrun
from .._torch.layout import layout_of
from .held import Held, is_plain
from .mover import Mover
from .weights import Weights

_COMPARED_BYTES = 1 << 20


@dataclass
class _Loan:
    parameter: Tensor
    tensor: Tensor  # whose version counts the writes
    version: int
    values: Tensor | None  # the whole copy; none if the parameter's own memory was lent
    holder: Callable[[], Tensor | None]  # alive while the user's code can still write


class Writes:
    """`.data` has a version of its own, so while this is a `_torch.DataWatcher` it hands that out.

    `copy_of` gives a parameter's copy on the device, and `forget` drops the one that there is.
    """

    def __init__(
        self,
        weights: Weights,
        mover: Mover,
        copy_of: Callable[[Tensor], Tensor],
        forget: Callable[[Tensor], None],
    ) -> None:
        self.count = 0  # of writes, and of uses of `.data`
        self.unforeseen = 0  # writes of which `as_before` knows nothing
        self.before: dict[Tensor, Tensor] | None = None  # takes weights before `.data` is used
        self.always_compares = False  # the model's code may write through a pointer
        self._weights = weights
        self._mover = mover
        self._copy_of = copy_of
        self._forget = forget
        self._loans: list[_Loan] = []
        self._source_of: Any = WeakIdKeyDictionary()

    @property
    def has_loans(self) -> bool:
        return bool(self._loans)

    def lend(self, parameter: Tensor, copy: Tensor) -> None:
        self._source_of[copy] = parameter
        copy.__dict__ = vars(parameter)  # for code that keeps attributes on a weight
        self._loans.append(_Loan(parameter, copy, _torch.version(copy), copy, lambda: None))

    def get_data(self, tensor: Tensor) -> Tensor | None:
        parameter = self._parameter_behind(tensor)
        if parameter is None:
            return None
        self._foresee(parameter)
        if tensor is parameter:
            tensor = self._copy_of(parameter)
        alias, values = _torch.data_of(tensor), None
        is_copied = self._weights.is_copied(parameter)
        if is_copied and _torch.storage_id(alias) == _torch.storage_id(parameter):
            self._forget(parameter)
        elif is_copied:
            is_whole = tensor in self._source_of
            with _torch.unobserved():
                values = alias if is_whole else layout_of(parameter).over(alias)
        with _torch.unobserved():
            ours = alias.detach()  # it shares the version
            values = ours if values is alias else values
        self._loans.append(_Loan(parameter, ours, _torch.version(ours), values, weakref.ref(alias)))
        return alias

    def set_data(self, tensor: Tensor, value: Tensor) -> bool:
        is_parameter = tensor in self._weights.group_of
        parameter = tensor if is_parameter else self._source_of.get(tensor)
        if parameter is None or parameter not in self._weights.group_of:
            return False
        self._forget(parameter)
        self._foresee(parameter)
        if not self._weights.is_copied(parameter):
            return False
        self._loans = [one for one in self._loans if one.parameter is not parameter]
        # In new memory, since a view that autograd has saved goes on seeing the old.
        self._replace(parameter, value)
        return is_parameter

    def collect(self, by_value: bool = False) -> None:
        """A write through a pointer or numpy shows only `by_value`."""
        for loan in self._loans:
            parameter, values = loan.parameter, loan.values
            is_compared = values is loan.tensor and not dryrun.active()
            is_compared = is_compared and (by_value or self.always_compares or _is_exported(loan))
            if _torch.version(loan.tensor) != loan.version or (
                is_compared and _differs(loan.tensor, parameter)
            ):
                loan.version = _torch.version(loan.tensor)
                self._note(parameter)
                self.unforeseen += loan.tensor in self._source_of
                if values is not None:
                    self._mover.synchronize()
                    with _torch.unobserved():
                        _torch.data_of(parameter).copy_(values)

    def recall(self, parameter: Tensor | None = None, for_good: bool = False) -> None:
        """Lets go of the copies, or of one, after `collect`."""
        self._loans = [
            one
            for one in self._loans
            if (parameter is not None and one.parameter is not parameter)
            or (one.holder() is not None and not for_good)
        ]

    @contextmanager
    def as_before(self, before: dict[Tensor, Tensor]) -> Iterator[None]:
        """Those weights have their old values, in memory that is thrown away afterwards."""
        now = {one: _torch.data_of(one) for one in before}
        for one, old in before.items():
            self._replace(one, old)
        try:
            yield
        finally:
            for one, data in now.items():
                _torch.set_data(one, data)

    def _replace(self, parameter: Tensor, values: Tensor) -> None:
        if self._weights.is_away(parameter):
            _torch.set_data(parameter, self._mover.copy_to_lower(values))
        else:
            _torch.set_data(parameter, values.detach().to(parameter.device, copy=True))

    def _foresee(self, parameter: Tensor) -> None:
        self._note(parameter)
        if self.before is not None and parameter not in self.before:
            self.before[parameter] = self._mover.copy_aside(parameter)

    def _note(self, parameter: Tensor) -> None:
        self.count += 1
        self._weights.group_of[parameter].may_move = False

    def _parameter_behind(self, tensor: Tensor) -> Any:
        known = self._weights.group_of
        for one in tensor, self._source_of.get(tensor), _torch.base(tensor):
            if one is not None and one in known:
                return one
        if (held := _held(tensor)) and held.source in known:
            return held.source
        if not is_plain(tensor):
            return None
        storage = _torch.storage_id(tensor)
        lent = (one for one in self._loans if _torch.storage_id(one.tensor) == storage)
        return next((one.parameter for one in lent), None)


def _is_exported(loan: _Loan) -> bool:
    """numpy makes a storage fixed in size."""
    return loan.tensor.is_cpu and not loan.tensor.untyped_storage().resizable()


def _held(tensor: Tensor) -> Held | None:
    return Held.of(tensor.untyped_storage()) if is_plain(tensor) else None


def _differs(copy: Tensor, parameter: Tensor) -> bool:
    """Bit by bit, which is quick and works for every type."""
    if layout_of(copy) != layout_of(parameter):
        return False
    with _torch.unobserved():
        pairs = zip(_words(copy), _words(parameter), strict=True)
        return not all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pairs)


def _words(tensor: Tensor) -> list[Tensor]:
    parts = _torch.bytes_of(tensor.untyped_storage())[: tensor.nbytes].split(_COMPARED_BYTES)
    return [one if len(one) % 8 else one.view(torch.int64) for one in parts]
