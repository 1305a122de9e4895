"""Follows the small tensors of a job, such as masks, lengths and indices, beside the dry run.

A function mode, since under a dispatch mode autograd works out of place and takes more memory.
"""

from __future__ import annotations

import abc
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _torch
from ..._torch import modes
from .calls import DeferredCall
from .contents import (
    DROPPED,
    MOST_ELEMENTS,
    Doubt,
    StorageValues,
    contents_of,
    forget,
    is_on_device,
    is_real,
    remember,
    set_contents,
)
from .hiding import hide_from_fast_paths
from .reads import Reads
from .restoring import remember_restored_storages
from .rules import Rule, rule_for

_PLAIN, _IGNORE = Rule.PLAIN, Rule.IGNORE


class Values(torch.overrides.TorchFunctionMode, abc.ABC):
    """One for each process. A subclass decides what to do about values that cannot be known."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self.reads = reads
        self._rules: dict[Any, Rule] = {}
        hide_from_fast_paths(self)
        modes.never_compile(Values.__torch_function__)
        remember_restored_storages()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **kwargs or {})
        rule = self._rules.get(func)
        if rule is None:
            rule = self._rules[func] = rule_for(func)
        if rule is _IGNORE:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if rule is not _PLAIN or "out" in kwargs or "inplace" in kwargs:
            return self._special(Rule.WRITE if kwargs.get("inplace") else rule, func, args, kwargs)
        result = func(*args, **kwargs)
        if type(result) is not Tensor or not result.requires_grad:
            self._follow(result, func, args, kwargs)
        return result

    @abc.abstractmethod
    def _has_room_for(self, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether to follow a call's result."""

    @abc.abstractmethod
    def _write_to_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A call has written from the device into its first argument."""

    @abc.abstractmethod
    def _download(self, result: Tensor, source: Tensor) -> None:
        """A call has made `result` on the host."""

    def _special(self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if rule is Rule.READ and any(map(is_on_device, args)):
            return self.reads.read(func, *args, **kwargs)
        if rule is Rule.CLASSES and args and is_on_device(args[0]) and len(args) + len(kwargs) == 1:
            kwargs = {"num_classes": self.reads.read(_largest, args[0]) + 1}
        # The kernel would fetch them itself. cuDNN's takes them on the GPU, if all are int32.
        if rule is Rule.HOST_LENGTHS and any(
            getattr(it, "dtype", None) is torch.int64 for it in args[1:4]
        ):
            read = partial(self.reads.read, Tensor.clone)
            args = (*args[:2], *(read(it) if is_on_device(it) else it for it in args[2:]))

        result = func(*args, **kwargs)
        if (out := kwargs.get("out")) is not None:
            forget(out)
        if rule is Rule.WRITE or rule is Rule.COPY:
            self._write(func, args, kwargs, rule)
        elif rule is Rule.COPY_EACH:
            for pair in zip(*args[:2], strict=True):
                self._write(Tensor.copy_, pair, {}, Rule.COPY)
        elif rule is Rule.DEEP_COPY:  # of the whole storage
            if is_on_device(args[0]) and is_on_device(result):
                set_contents(result, contents_of(args[0]))
        elif rule is Rule.CONVERT and isinstance(result, Tensor) and args:
            self._convert(result, args[0])
        elif rule is Rule.LIKE and is_on_device(result):
            self._follow(result, partial(_like, func, result.shape, result.dtype), args[1:], kwargs)
        elif rule is Rule.EMPTY:
            self._follow(result, partial(torch.zeros, ()), (), {})
            if is_on_device(result) and isinstance(contents := contents_of(result), StorageValues):
                contents.is_blank = True
        else:
            self._follow(result, func, args, kwargs, rule)
        return result

    def _follow(
        self, result: Any, func: Any, args: Any, kwargs: dict[str, Any], rule: Rule = _PLAIN
    ) -> None:
        """Notes how to work out the tensors that a call made."""
        call = None
        parts = enumerate(result) if isinstance(result, tuple | list) else ((None, result),)
        for part, tensor in parts:
            if not is_on_device(tensor):
                return  # the first items stand for the rest of a long list
            if is_real(tensor.dtype) and (tensor.requires_grad or starts_unknown(args)):
                continue
            if _is_view(tensor, args):
                return
            if self._has_room_for(tensor, args, kwargs):
                call = call or DeferredCall(func, args, kwargs, self.reads)
                self._remember(tensor, call, part, rule)

    def _remember(self, tensor: Tensor, call: DeferredCall, part: int | None, rule: Rule) -> None:
        is_guess = call.reads_unknown_reals
        if is_guess and rule in (Rule.FINITE, Rule.NOT_FINITE):
            set_contents(tensor, rule is Rule.FINITE)
        elif tensor.numel() <= MOST_ELEMENTS and not self._loses_track(tensor, call, rule):
            doubt = Doubt.COMPARED if is_guess and rule is Rule.COMPARE else Doubt.NONE
            remember(tensor, partial(call.part, part), doubt, call)

    def _loses_track(self, tensor: Tensor, call: DeferredCall, rule: Rule) -> bool:
        return is_real(tensor.dtype) and call.reads_unknown_reals

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any], rule: Rule) -> None:
        target = args[0] if args else None
        if isinstance(target, Tensor) and target.is_cpu:
            if any(map(is_on_device, args)) and target.numel() <= MOST_ELEMENTS:
                self._write_to_host(func, args, kwargs)
        elif not is_on_device(target) or target.requires_grad:
            forget(target if args else kwargs.get("tensor"))  # which is how nn.init passes it
        elif isinstance(before := contents_of(target), StorageValues):
            call = DeferredCall(func, args, kwargs, self.reads)
            if self._loses_track(target, call, rule):
                forget(target)
            else:
                fill = partial(_fill_in_place, call, before, _torch.layout_of(target))
                set_contents(target, StorageValues(target, fill, Doubt.NONE, call))
        elif before is not None and (before is not DROPPED or any_unknown(args, kwargs)):
            forget(target)

    def _convert(self, result: Tensor, source: Any) -> None:
        if result is source or isinstance(source, torch.nn.Parameter):
            return
        if result.is_cpu and is_on_device(source):
            self._download(result, source)
        elif result.is_cuda:
            convert = partial(torch.as_tensor, dtype=result.dtype)
            self._follow(result, convert, (source,), {}, Rule.CONVERT)


def starts_unknown(args: Any) -> bool:
    """Most of a model's operators end here, before the cost of keeping their arguments."""
    first = args[0] if args else None
    if type(first) in (list, tuple) and first:
        first = first[0]
    return is_on_device(first) and is_real(first.dtype) and contents_of(first) is None


def any_unknown(args: Any, kwargs: dict[str, Any]) -> bool:
    groups = (
        argument if type(argument) in (list, tuple) else [argument]
        for argument in (*args, *kwargs.values())
    )
    return any(starts_unknown([item]) for group in groups for item in group)


def _is_view(tensor: Tensor, args: Any) -> bool:
    if contents_of(tensor) is not None:
        return True
    first = args[0] if args else None
    return is_on_device(first) and _torch.storage_address(first) == _torch.storage_address(tensor)


def _largest(indices: Tensor) -> int:
    return int(indices.max())


def _like(func: Any, shape: torch.Size, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    return func(torch.empty(shape, dtype=dtype), *args, **kwargs)


def _fill_in_place(
    call: DeferredCall, before: StorageValues, layout: _torch.Layout, data: Tensor
) -> None:
    data.copy_(before.data())
    call.run(layout.over(data))
