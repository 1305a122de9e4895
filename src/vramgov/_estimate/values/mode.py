"""Follows the small tensors of a job, such as masks, lengths and indices, beside the dry run.

A function mode, since under a dispatch mode autograd works out of place and takes more memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .calls import Call
from .contents import (
    DROPPED,
    MOST_ELEMENTS,
    Contents,
    Doubt,
    Layout,
    contents_of,
    is_on_device,
    is_real,
    layout_of,
    remember,
    set_contents,
)
from .hiding import hide_from_fast_paths
from .reads import Reads
from .restoring import remember_restored_storages
from .rules import Rule, rule_for

_PLAIN, _IGNORE = Rule.PLAIN, Rule.IGNORE


class Values(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.reads = Reads()
        self.on_convolution: Callable[[int], None] = lambda size_bytes: None
        self._rules: dict[Any, Rule] = {}
        hide_from_fast_paths(self)
        remember_restored_storages()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = self._rules.get(func)
        if rule is None:
            rule = self._rules[func] = rule_for(func)
        if rule is _IGNORE:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if rule is not _PLAIN or "out" in kwargs:
            return self._special(rule, func, args, kwargs)
        result = func(*args, **kwargs)
        if type(result) is not Tensor or not result.requires_grad:
            self._follow(result, func, args, kwargs)
        return result

    def _special(self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        reads = self.reads
        if rule is Rule.READ and any(map(is_on_device, args)):
            return reads.read(func, *args, **kwargs)
        if rule is Rule.INTEGER and is_on_device(args[0]):
            return reads.integer(func, args[0])
        if rule is Rule.SUPPRESSION and is_on_device(args[0]):
            reads.doubt(Doubt.COMPARED)
            kept = torch.arange(len(args[0]), device=args[0].device)
            remember(kept, partial(torch.arange, len(kept)), Doubt.COMPARED)
            return kept
        if rule is Rule.HOST_LENGTHS:  # the kernel would fetch them itself
            lengths = (
                reads.read(Tensor.clone, one) if is_on_device(one) else one for one in args[2:]
            )
            args = (*args[:2], *lengths)
        elif rule is Rule.CLASSES and is_on_device(args[0]) and len(args) + len(kwargs) == 1:
            kwargs = {"num_classes": int(reads.read(Tensor.max, args[0])) + 1}
        elif rule is Rule.EMBEDDING and func is torch.nn.functional.embedding:
            reads.check_indices(args[0], len(args[1]))

        result = func(*args, **kwargs)
        if (out := kwargs.get("out")) is not None:
            _forget(out)
        if rule is Rule.WRITE:
            self._write(func, args, kwargs)
        elif rule is Rule.GATHER and is_on_device(args[1]) and args[1].numel():
            whole, own = args[:2]
            parts = whole if isinstance(whole, list) else [whole.view(-1, *own.shape)]
            for part in parts:
                self._write(Tensor.copy_, (part, own), {})
        elif rule is Rule.CONVOLUTION and result.is_cuda:
            operands = filter(is_on_device, (*args[:2], *kwargs.values(), result))
            self.on_convolution(sum(one.numel() for one in operands) * result.element_size())
        elif rule is Rule.CONVERT and isinstance(result, Tensor) and args:
            self._convert(result, args[0])
        elif rule is Rule.LIKE and is_on_device(result):
            self._follow(result, partial(_like, func, result.shape, result.dtype), args[1:], kwargs)
        elif rule is Rule.EMPTY:
            self._follow(result, partial(torch.zeros, ()), (), {})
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
                return  # the rest of a long list is no different
            real = is_real(tensor.dtype)
            if real and (tensor.requires_grad or _is_unknown(args)):
                continue
            if _is_view(tensor, args):
                return
            if real and tensor.numel() > MOST_ELEMENTS:
                if not _any_unknown(args, kwargs):
                    set_contents(tensor, DROPPED)
                continue
            call = call or Call(func, args, kwargs, self.reads.lopsided)
            is_guess = call.reads_unknown_reals
            if is_guess and rule in (Rule.FINITE, Rule.NOT_FINITE):
                set_contents(tensor, rule is Rule.FINITE)
            elif is_guess and rule is Rule.COMPARE and tensor.numel() > 1:
                remember(tensor, partial(torch.ones, ()), Doubt.COMPARED)
            elif not (is_guess and real) and tensor.numel() <= MOST_ELEMENTS:
                doubt = Doubt.COMPARED if is_guess and rule is Rule.COMPARE else Doubt.NONE
                remember(tensor, partial(call.part, part), doubt, call)

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        target = args[0] if args else None
        if isinstance(target, Tensor) and target.is_cpu:
            if any(map(is_on_device, args)) and target.numel() <= MOST_ELEMENTS:
                Call(func, (None, *args[1:]), kwargs, self.reads.lopsided).run(target)
        elif not is_on_device(target) or target.requires_grad:
            _forget(target)
        elif isinstance(before := contents_of(target), Contents):
            call = Call(func, args, kwargs, self.reads.lopsided)
            fill = partial(_fill_in_place, call, before, layout_of(target))
            is_guess = is_real(target.dtype) and call.reads_unknown_reals
            set_contents(target, None if is_guess else Contents(target, fill, Doubt.NONE, call))
        elif before is not None and (before is not DROPPED or _any_unknown(args, kwargs)):
            _forget(target)

    def _convert(self, result: Tensor, source: Any) -> None:
        if result is source or isinstance(source, torch.nn.Parameter):
            return
        if not (result.is_cpu and is_on_device(source)):
            self._follow(result, partial(torch.as_tensor, dtype=result.dtype), (source,), {})
        elif source.numel() <= MOST_ELEMENTS:
            result.data.copy_(self.reads.read(torch.as_tensor, source))
        elif not _is_unknown([source]):
            self.reads.branch(Doubt.UNKNOWN)


def _forget(value: Any) -> None:
    for one in value if isinstance(value, tuple | list) else [value]:
        if is_on_device(one):
            set_contents(one, None)


def _is_view(tensor: Tensor, args: Any) -> bool:
    if contents_of(tensor) is not None:
        return True
    first = args[0] if args else None
    return is_on_device(first) and first.untyped_storage() is tensor.untyped_storage()


def _is_unknown(args: Any) -> bool:
    """Most of a model's operators end here, before the cost of keeping their arguments."""
    first = args[0] if args else None
    if type(first) in (list, tuple) and first:
        first = first[0]
    return is_on_device(first) and is_real(first.dtype) and contents_of(first) is None


def _any_unknown(args: Any, kwargs: dict[str, Any]) -> bool:
    groups = (one if type(one) in (list, tuple) else [one] for one in (*args, *kwargs.values()))
    return any(_is_unknown([one]) for group in groups for one in group)


def _like(func: Any, shape: torch.Size, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    return func(torch.empty(shape, dtype=dtype), *args, **kwargs)


def _fill_in_place(call: Call, before: Contents, layout: Layout, data: Tensor) -> None:
    data.copy_(before.data())
    call.run(layout.over(data))
