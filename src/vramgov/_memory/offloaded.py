"""Makes a tensor in host memory behave as if it were on the GPU.

It reports that device. Views, copies and casts of it stay in host memory and report the same. A few
cheap operators run where it is, so that clipping and a scaler move nothing. For all others it is
fetched, and written back if they change it.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch
from . import host_operators, host_queue
from .fetching import before_write, call_on_device, in_host_memory

T = TypeVar("T", bound=Tensor)
Function = Callable[..., Any]
Route = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

_WITHOUT_VALUES = {
    *("size", "stride", "dim", "ndimension", "numel", "nelement", "element_size", "__len__"),
    *("storage_offset", "is_contiguous", "is_floating_point", "is_complex", "is_signed"),
    *("is_conj", "is_neg", "is_inference", "is_same_size", "is_set_to", "is_shared", "_is_view"),
    *("dim_order", "result_type", "requires_grad_", "retain_grad", "detach_", "__dir__"),
    *("register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type", "__delete__"),
}
_CONVERSIONS = {"to", "cuda", "cpu", "type", "type_as", "float", "double", "half", "bfloat16"}


class _Behaviour(_torch.Offloaded):
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make a parameter with the class of another."""
        if not (args and _torch.is_offloaded(args[0])):
            return cls.plain_type.__new__(cls.plain_type, *args, **kwargs)
        made = cls.plain_type.__new__(cls.plain_type, in_host_memory(args[0]), *args[1:], **kwargs)
        return _like(made, args[0])

    # Methods, since a wrapper's class calls them with `__torch_function__` turned off.
    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if self.plain_type is not Tensor:
            return self.plain_type.__deepcopy__(self, memo)
        return _kept_on_host(copy.deepcopy(_plain_twin(self), memo), self)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        kind = self.plain_type
        return kind.__reduce_ex__(_plain_twin(self) if kind is Tensor else self, protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = _routes.get(func) or _routes.setdefault(func, _route_for(func))
        if _torch.is_abstract_run() and route is not _get:
            route = _directly
        return route(func, args, kwargs or {})


_torch.never_compile(_Behaviour.__torch_function__)
_routes: dict[Function, Route] = {}


def report_on(tensor: T, device: torch.device) -> T:
    """In place. It must be a CPU tensor."""
    tensor.__class__ = _torch.offloaded_type(_Behaviour, _torch.type_of(tensor), device)  # type: ignore[assignment]
    _wrap_hooks(tensor)
    return tensor


def report_truly(tensor: Tensor) -> None:
    """In place, also for its gradient."""
    if _torch.is_offloaded(tensor):
        before_write(tensor)
        _torch.report_like(tensor, None)
        if tensor.is_leaf and tensor.grad is not None:
            report_truly(tensor.grad)


def hold_patches(user: object) -> Callable[[], None]:
    """For the parts of torch that look at a tensor without asking its class."""
    releases = ExitStack()
    releases.callback(_torch.grouping_patch.hold(user))
    releases.callback(_functions_patch.hold(user))
    return releases.close


_functions_patch = _torch.around_autograd_functions(call_on_device)


def _route_for(func: Function) -> Route:
    name = getattr(func, "__name__", "")
    if getattr(func, "namespace", None) == "aten":
        return _operator
    if not str(getattr(func, "__module__", None) or "torch").startswith("torch"):
        return call_on_device
    if name in _SPECIAL:
        return _SPECIAL[name]
    if name in _WITHOUT_VALUES:
        return _directly
    if name in _CONVERSIONS:
        return _convert
    if name.endswith("_like") or name.startswith("new_"):
        return _make_like
    if _torch.names_a_view(name):
        return _view
    return host_operators.route_for(func) or call_on_device


def _directly(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.without_subclasses():
        return func(*args, **kwargs)


def _like(result: Any, source: Any) -> Any:
    for part in result if type(result) in (tuple, list) else (result,):
        if type(part) in (Tensor, torch.nn.Parameter) and part.is_cpu:
            _torch.report_like(part, source)
    return result


def _get(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, tensor = func.__self__.__name__, args[0]
    if name == "device":
        return tensor.reported_device
    if name in ("is_cuda", "is_cpu"):
        return name == f"is_{tensor.reported_device.type}"
    with _torch.without_subclasses():
        value = func(tensor)
    return _like(value, tensor) if isinstance(value, Tensor) else value


def _set(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    name, (tensor, value) = func.__self__.__name__, args
    is_gradient = name in ("grad", "_grad") and isinstance(value, Tensor)
    if is_gradient and not _torch.is_in_host_memory(value):
        value = value.cpu()
    _directly(func, (tensor, value), kwargs)
    if name == "data":
        _torch.report_like(tensor, value)


def _view(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    source: Any = args[0] if args else kwargs.get("input")
    if not _torch.is_offloaded(source):
        return _directly(func, args, kwargs)
    if func.__name__ not in ("detach", "view", "__getitem__"):  # others may copy
        host_queue.wait_for(source)
    return _like(_directly(func, args, kwargs), source)


def _index(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    parts = args[1] if type(args[1]) is tuple else (args[1],)
    is_view = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    return (_view if is_view else call_on_device)(func, args, kwargs)


def _clone(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    source = args[0] if args else kwargs["input"]
    host_queue.wait_for(source)
    return _kept_on_host(_directly(func, args, kwargs), source)


def _kept_on_host(result: Tensor, source: Tensor) -> Tensor:
    """It may outlive the savings, and be assigned to a parameter's `.data` then."""
    if _torch.has_storage(result):
        _torch.data_patch.hold(result.untyped_storage())
    _like(result, source)
    return result


def _empty_on_device(value: Any) -> Any:
    if not _torch.is_offloaded(value):
        return value
    with _torch.unobserved():
        return torch.empty([0] * value.ndim, dtype=value.dtype, device=value.reported_device)


def _convert(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """An empty tensor shows what is asked for."""
    source, empty = args[0], _empty_on_device(args[0])
    arguments = empty, *map(_empty_on_device, args[1:])
    if empty is source:
        return func(*arguments, **kwargs)
    with _torch.unobserved():
        target = func(*arguments, **kwargs)
    if not isinstance(target, Tensor):  # the name of its type
        return target
    stays = target.device == empty.device
    is_copy = (
        not stays
        or kwargs.get("copy", False)
        or (len(args) > 3 and args[-1] is True and target is not empty)
    )
    layout: dict[str, Any] = {"memory_format": kwargs.get("memory_format") or torch.preserve_format}
    if target is empty and "memory_format" not in kwargs:
        return source
    host_queue.wait_for(source)
    with _torch.without_subclasses():
        place = source.device if stays else target.device
        result = Tensor.to(source, place, target.dtype, copy=is_copy, **layout)
    return _kept_on_host(result, source) if stays and result is not source else result


def _make_like(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if not args or not _torch.is_offloaded(args[0]) or any(map(torch.is_tensor, args[1:])):
        return call_on_device(func, args, kwargs)
    device = kwargs.get("device")
    return _directly(
        func, args, kwargs | {"device": args[0].reported_device if device is None else device}
    )


def _memory_of(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    host_queue.wait_for(args[0])
    return _directly(func, args, kwargs)


def _pointer_to(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    before_write(args[0])
    return _directly(func, args, kwargs)


def _plain_twin(tensor: Tensor) -> Tensor:
    twin = in_host_memory(tensor).requires_grad_(tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin


def _operator(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd's own reach a dispatch mode with the tensors as they really are."""
    return (_directly if _torch.in_backward() else call_on_device)(func, args, kwargs)


def _describe(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    fetched = in_host_memory(args[0]).to(args[0].reported_device)
    return func(fetched.requires_grad_(args[0].requires_grad), **kwargs)


def _differentiate(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.around_backward(_torch.with_subclasses).applied():
        result = _directly(func, args, kwargs)
    if func is torch.autograd.grad:
        inputs = args[1] if type(args[1]) in (tuple, list) else (args[1],)
        for gradient, tensor in zip(result, inputs, strict=False):
            _like(gradient, tensor)
    return result


def _register_hook(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    handle = _directly(func, args, kwargs)
    _wrap_hooks(args[0])
    return handle


def _wrap_hooks(tensor: Tensor) -> None:
    """Autograd gives them the gradient in host memory, and wants the result there."""
    hooks = _torch.gradient_hook_table(tensor)
    for key, hook in hooks.items():
        if getattr(hook, "func", None) is not _call_hook:
            hooks[key] = functools.update_wrapper(
                partial(_call_hook, weakref.ref(tensor), hook), hook
            )


def _call_hook(owner: Callable[[], Tensor | None], hook: Function, gradient: Any) -> Any:
    if gradient is None or not _torch.is_offloaded(tensor := owner()):
        return hook(gradient)
    result = hook(_like(gradient.view_as(gradient), tensor))
    if not isinstance(result, Tensor):
        return result
    with _torch.without_subclasses():
        return result.to(gradient.device).view_as(result)


_SPECIAL: dict[str, Route] = {
    "__get__": _get,
    "__set__": _set,
    "__getitem__": _index,
    "clone": _clone,
    "untyped_storage": _memory_of,
    "storage": _memory_of,
    "_typed_storage": _memory_of,
    "data_ptr": _pointer_to,
    "get_device": lambda func, args, _: func(_empty_on_device(args[0])),
    "is_pinned": lambda *_: False,
    "record_stream": lambda *_: None,
    "share_memory_": lambda _, args, __: args[0],
    "pin_memory": call_on_device,
    "__repr__": _describe,
    "backward": _differentiate,
    "grad": _differentiate,
    "register_hook": _register_hook,
}
