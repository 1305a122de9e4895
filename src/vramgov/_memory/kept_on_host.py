"""Models that stay in host memory when a framework moves them to the GPU, until a governor or
`wrap` takes them there as far as they fit."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _torch
from .offloaded import report_truly

Conversion = Callable[[Tensor], Tensor]

_PROBED_TYPES = torch.float32, torch.float64
_targets: "weakref.WeakKeyDictionary[nn.Module, torch.device]" = weakref.WeakKeyDictionary()
_on_return: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakMethod[Callable[[], None]]]" = (
    weakref.WeakKeyDictionary()
)


def keep(model: nn.Module) -> None:
    if model not in _targets:
        _patch.hold(model)
        _targets[model] = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def target_of(model: nn.Module) -> torch.device | None:
    """The GPU for which it, or a part of it, is kept."""
    targets = (_targets.get(module) for module in (model.modules() if _targets else ()))
    return next((target for target in targets if target and target.type == "cuda"), None)


def call_on_return(model: nn.Module, method: Callable[[], None]) -> None:
    """Before the next `model.cpu()`."""
    for module in filter(_targets.__contains__, model.modules()):
        _on_return[module] = weakref.WeakMethod(method)


def move(model: nn.Module, device: torch.device) -> None:
    """`model.to(device)`, also if it is kept."""
    kept = {module: _targets.pop(module) for module in model.modules() if module in _targets}
    try:
        for weight in model.parameters():
            report_truly(weight)
        model.to(device)
    finally:
        _targets.update(dict.fromkeys(kept, device))


def _without_move(module: nn.Module, convert: Conversion) -> Conversion:
    """Notes where the module was to go. A cast that comes with the move still happens."""
    if module not in _targets:
        return convert
    probes = [convert(torch.empty(0, dtype=kind, device="cpu")) for kind in _PROBED_TYPES]
    is_cast = probes[0].dtype == probes[1].dtype
    if not probes[0].is_cuda:
        target = _targets[module]
        if target.type == "cuda" and not convert(torch.empty(0, device=target)).is_cuda:
            _targets[module] = probes[0].device  # it is no mere cast
            if method := _on_return.pop(module, lambda: None)():
                method()
        return convert
    _targets[module] = probes[0].device
    dtype = probes[0].dtype
    return lambda tensor: tensor.to(dtype) if is_cast and tensor.is_floating_point() else tensor


_patch = _torch.before_conversion(_without_move)
