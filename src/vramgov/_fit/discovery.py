"""Finds a program's models and optimizers among all that it has made."""

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _torch

_ENGINES = {"deepspeed": "DeepSpeed", "fairscale": "FairScale", "megatron": "Megatron"}


class CannotFit(Exception):
    """Its text names what the program uses."""


@dataclass
class Found:
    """Modules that share parameters are one model."""

    roots: list[nn.Module]
    parameters: set[Tensor]
    device: torch.device
    optimizers: list[Optimizer]
    compiled: list[nn.Module]  # what `torch.compile` has made of it, or of DDP around it


class Registry:
    def __init__(self) -> None:
        # By id, since a module need not be hashable. Both keep the order of their making.
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        for value in gc.get_objects():
            if issubclass(type(value), nn.Module):
                self.add_module(value)
            elif issubclass(type(value), Optimizer) and "param_groups" in vars(value):
                self._optimizers[value] = None

    def add_module(self, module: nn.Module) -> None:
        self._modules[id(module)] = module

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """It replaces one that has stepped its parameters before, as a second stage's does."""
        own = _parameters_of(optimizer)
        for other in [*self._optimizers]:
            if other is not optimizer and other.state and not own.isdisjoint(_parameters_of(other)):
                del self._optimizers[other]
        self._optimizers[optimizer] = None

    def models(self, device_type: str) -> list[Found]:
        modules = [it for it in [*self._modules.values()] if "_modules" in vars(it)]
        for module in modules:
            _require_supported(module)
        children = {id(child) for module in modules for child in module.children()}
        found: list[Found] = []
        for top in (module for module in modules if id(module) not in children):
            for root in _roots_in(top, device_type):
                found = _merged(found, root)
        for model in found:
            pairs = ((optimizer, _parameters_of(optimizer)) for optimizer in [*self._optimizers])
            model.optimizers = [it for it, own in pairs if not own.isdisjoint(model.parameters)]
            model.compiled = [
                module
                for module in modules
                if _torch.is_compiled(module) and _beneath_wrappers(module) in model.roots
            ]
        return found


def _parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _require_supported(module: nn.Module) -> None:
    kind = type(module)
    if engine := _ENGINES.get(kind.__module__.partition(".")[0]):
        raise CannotFit(engine)
    if kind.__name__ == "FullyShardedDataParallel" or _torch.is_fully_sharded(module):
        raise CannotFit("FSDP")
    if isinstance(module, nn.DataParallel) and len(getattr(module, "device_ids", ())) > 1:
        raise CannotFit("DataParallel on several GPUs")
    if getattr(vars(module).get("_hf_hook"), "offload", False) is True:
        raise CannotFit("Accelerate's offloading")


def _beneath_wrappers(module: nn.Module) -> nn.Module:
    while True:
        is_parallel = isinstance(module, DistributedDataParallel | nn.DataParallel)
        inner = vars(module)["_modules"].get("module" if is_parallel else "_orig_mod")
        if inner is None:
            return module
        module = inner


def _roots_in(module: nn.Module, device_type: str) -> Iterator[nn.Module]:
    """The outermost modules that lie wholly on one device, and hold no DDP model."""
    module = _beneath_wrappers(module)
    weights = [*module.parameters()]
    if isinstance(module, torch.jit.ScriptModule) or any(map(nn.parameter.is_lazy, weights)):
        return
    devices = {weight.device for weight in weights}
    cards = sorted(str(device) for device in devices if device.type == "cuda")
    if len(cards) > 1:
        raise CannotFit(f"a model that is spread over {' and '.join(cards)}")
    if any(map(_torch.is_shard, weights)):
        raise CannotFit("sharded weights")
    has_ddp = any(isinstance(part, DistributedDataParallel) for part in module.modules())
    if {device.type for device in devices} == {device_type} and not has_ddp:
        yield module
    elif any(device.type == device_type for device in devices):
        for child in module.children():
            yield from _roots_in(child, device_type)


def _merged(found: list[Found], root: nn.Module) -> list[Found]:
    parameters: set[Tensor] = {*root.parameters()}
    apart = [model for model in found if parameters.isdisjoint(model.parameters)]
    roots = [root]
    for model in (model for model in found if not parameters.isdisjoint(model.parameters)):
        roots[:0] = model.roots
        parameters = parameters | model.parameters
    inner = {id(part) for each in roots for part in each.modules() if part is not each}
    roots = [*{id(each): each for each in roots if id(each) not in inner}.values()]
    return [*apart, Found(roots, parameters, next(iter(parameters)).device, [], [])]
