"""Keeps values with the tensors that vramgov itself moves, unseen by the job's modes.

A mask that came back from the host without them would size its gradient differently. They are
passed on as they are, so nothing is worked out and no host memory is touched.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._torch import modes
from ..._torch.offloaded import type_of
from ..._torch.patches import Patch
from .contents import contents_of, forget, is_on_device, set_contents, set_storage_contents


@cache
def follow_offloading() -> None:
    modes.never_compile(_OwnCopies.__torch_function__)
    modes.enter_when_unobserved(_OwnCopies())
    part_of: Any = torch.UntypedStorage.__getitem__

    def part_with_values(storage: torch.UntypedStorage, index: Any) -> Any:
        part = part_of(storage, index)
        if index == slice(None) and hasattr(storage, "vramgov"):
            set_storage_contents(part, storage.vramgov)
        return part

    Patch(torch.UntypedStorage, "__getitem__", lambda _: part_with_values).install()


class _OwnCopies(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.copy_:
            _pass_on(*args[:2])
        elif func is Tensor.clone and is_on_device(result):
            _pass_on(result, args[0])
        return result


def _pass_on(target: Tensor, source: Any) -> None:
    contents = None
    if _is_whole(source):
        contents = contents_of(source)
    elif _is_on_host(source) and is_on_device(target):
        form, contents = _sent_to(source).get(source.data_ptr(), (None, None))
        contents = contents if form == _form(source) else None
    if contents is not None and _form(source) != _form(target):
        contents = None

    if contents is not None and _is_whole(target):
        set_contents(target, contents)
    elif not _is_on_host(target):
        forget(target)
    elif contents is None:
        _sent_to(target).pop(target.data_ptr(), None)
    else:
        sent = vars(target.untyped_storage()).setdefault("vramgov_sent", {})
        sent[target.data_ptr()] = _form(target), contents


def _sent_to(on_host: Tensor) -> dict[int, Any]:
    """By address, since many tensors may share one block of pinned memory."""
    return getattr(on_host.untyped_storage(), "vramgov_sent", {})


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype


def _is_whole(value: Any) -> bool:
    return is_on_device(value) and value.nbytes == value.untyped_storage().nbytes()


def _is_on_host(value: Any) -> bool:
    return type_of(value) is Tensor and value.is_cpu and value.layout is torch.strided
