"""Holds a model's weights in bfloat16, while its callers keep the type that they used before.

Each layer casts its own inputs. Autocast around the model would miss a part that is called alone.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from .._batch.tree import Tree

_RECORD = "_vramgov_compact"
_CONVERTED = (torch.float64, torch.float32, torch.float16)


@dataclass
class _Record:
    dtypes: dict[nn.Parameter, torch.dtype]
    hooks: list[RemovableHandle]


def narrow(model: nn.Module) -> None:
    if _RECORD not in vars(model):
        setattr(model, _RECORD, _prepare(model))
    _cast(model, dict.fromkeys(getattr(model, _RECORD).dtypes, torch.bfloat16))


def restore(model: nn.Module) -> None:
    if record := vars(model).get(_RECORD):
        _cast(model, record.dtypes)
        for hook in record.hooks:
            hook.remove()
        delattr(model, _RECORD)


def _prepare(model: nn.Module) -> _Record:
    record = _Record({}, [])
    kept: set[nn.Module] = set()

    def feed(module: nn.Module, dtype: torch.dtype) -> None:
        hook = partial(_cast_inputs, dtype)
        record.hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    for module in model.modules():
        own = {
            parameter: parameter.dtype
            for parameter in module.parameters(False)
            if parameter.dtype in _CONVERTED
        }
        # Running statistics would stall in bfloat16, and these layers take it beside float32.
        has_statistics = hasattr(module, "track_running_stats")
        if module in kept or (has_statistics and set(own.values()) <= {torch.float32}):
            continue
        # Spectral norm and pruning compute a weight together with buffers, which stay wide.
        if is_parametrized(module) or hasattr(module, "weight_orig"):
            kept.update(module.modules())
            feed(module, next(module.parameters(), torch.empty(0)).dtype)
        elif own:
            record.dtypes |= own
            if type(module) is not nn.Embedding:
                feed(module, torch.bfloat16)
    if record.dtypes and all(parameter.dtype != torch.bfloat16 for parameter in model.parameters()):
        dtype = next(iter(record.dtypes.values()))
        record.hooks.append(model.register_forward_hook(partial(_widen_outputs, dtype)))
    return record


def _cast(model: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype]) -> None:
    aliases = defaultdict(list)  # weights may be tied through `.data`
    for parameter, dtype in dtypes.items():
        place = parameter.data_ptr() or id(parameter)
        aliases[dtype, parameter.device, place, parameter.shape, parameter.stride()].append(
            parameter
        )
    for (dtype, *_), parameters in aliases.items():
        data = parameters[0].data.to(dtype)
        for parameter in parameters:
            gradient = None if parameter.grad is None else parameter.grad.to(dtype)
            parameter.grad = None
            parameter.data = data
            parameter.grad = gradient
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _cast_inputs(
    dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not kwargs and len(args) == 1 and getattr(args[0], "dtype", None) is dtype:
        return None
    return _cast_input(dtype, args), {
        key: _cast_input(dtype, argument) for key, argument in kwargs.items()
    }


def _cast_input(dtype: torch.dtype, value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_cast_input(dtype, item) for item in value)
    tensor = value.data if isinstance(value, PackedSequence) else value
    is_other = isinstance(tensor, Tensor) and tensor.dtype != dtype and tensor.is_floating_point()
    return value.to(dtype) if is_other else value


def _widen_outputs(dtype: torch.dtype, _: nn.Module, __: Any, output: Any) -> Any:
    # Logits beside a loss are seldom read, and a wide copy may be the largest tensor of the step.
    has_loss = isinstance(output, Mapping) and output.get("loss") is not None

    def widened(leaf: Any) -> Any:
        is_narrow = type(leaf) is Tensor and leaf.dtype == torch.bfloat16
        return leaf.to(dtype) if is_narrow and not (has_loss and leaf.ndim) else leaf

    tree = Tree(output, "output")
    return tree.build([widened(leaf) for leaf in tree.leaves])
