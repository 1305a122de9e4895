"""Turns what the user named into a function that builds the model on the CPU."""

import ast
import importlib
import inspect
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._core import InvalidInput
from ..pickling import unpack
from ..request import EstimateRequest
from . import memory_guard, quantization


@dataclass
class BuiltModel:
    model: nn.Module
    inputs: Any = None  # an example batch
    loss: Callable[[Any], torch.Tensor] | None = None
    loose: list[torch.Tensor] = field(default_factory=list)  # for the device, beside the weights
    notes: list[str] = field(default_factory=list)
    quantized: quantization.Quantization | None = None


# It takes the dtype that is asked for, and may ignore it.
Builder = Callable[[torch.dtype | None], BuiltModel]


def builder(request: EstimateRequest, config: dict[str, Any]) -> Builder:
    """Does the imports, so that the function is quick."""
    if request.source == "live":
        unpack(request.live)
        return lambda dtype: BuiltModel(*unpack(request.live))
    if request.source == "factory":
        return _from_factory(request.name)
    if "pretrained_cfg" in config and "model_type" not in config:
        timm = importlib.import_module("timm")
        options = {"num_classes": config.get("num_classes"), **config.get("model_args", {})}
        return lambda dtype: BuiltModel(timm.create_model(config["architecture"], **options))
    fields = dict(config)
    given = fields.pop("quantization_config", None)
    source = _from_transformers if "model_type" in config else _from_diffusers
    build = memory_guard.bounded(source(request.name, fields))
    return _with_quantization(build, given, config) if given else build


def _with_quantization(build: Builder, given: Any, config: dict[str, Any]) -> Builder:
    how = quantization.from_config(given)
    rest = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), torch.half)

    def build_for_quantizing(dtype: torch.dtype | None) -> BuiltModel:
        built = build(dtype or rest)
        built.quantized = how
        if how is None:
            built.notes.append(
                f"The config does not give the sizes of its {given.get('quant_method')} weights, "
                "so they count in full. Give -d nf4, int8 or fp8 for a nearer figure."
            )
        return built

    return build_for_quantizing


def _from_diffusers(name: str, fields: dict[str, Any]) -> Builder:
    import diffusers

    model_class = getattr(diffusers, str(fields["_class_name"]), None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise InvalidInput(
            f"diffusers {diffusers.__version__} has no model {fields['_class_name']!r}, which the "
            f"config of {name} names. For a pipeline, give its folder."
        )
    factory: Any = model_class
    return lambda dtype: BuiltModel(nn.Module.to(factory.from_config(fields), dtype))


def _from_transformers(name: str, fields: dict[str, Any]) -> Builder:
    import transformers

    kind = fields["model_type"]
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        hint = (
            "Its own code is never run unasked: build it in a function, and give module:function."
        )
        raise InvalidInput(
            f"transformers {transformers.__version__} does not know the model type {kind!r} of "
            f"{name}. {hint if 'auto_map' in fields else 'Check it, or upgrade transformers.'}"
        )
    notes = []
    if _stop_skipping_layers(fields):
        notes.append("LayerDrop is off: some step will skip no layer.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        read = memory_guard.bounded(transformers.AutoConfig.from_pretrained)
        config = read(folder, trust_remote_code=False)
    _fill_in_token_ids(config)

    model_class: Any
    if not config.architectures:
        notes.append("The config names no architecture, so this is the model without a head.")
        model_class = transformers.MODEL_MAPPING[type(config)]
    elif (model_class := getattr(transformers, str(config.architectures[0]), None)) is None:
        raise InvalidInput(
            f"transformers {transformers.__version__} has no class {config.architectures[0]!r}, "
            f'which "architectures" names in the config of {name}.'
        )
    return lambda dtype: BuiltModel(
        _torch.module_from_config(model_class, config, dtype or torch.float32), notes=list(notes)
    )


def _fill_in_token_ids(config: Any) -> None:
    """A joined encoder and decoder leaves these to the training script. Any token takes as much."""
    if (decoder := getattr(config, "decoder", None)) is not None:
        for key in ("pad_token_id", "decoder_start_token_id"):
            if getattr(config, key, None) is None:
                setattr(config, key, getattr(decoder, key, None) or 0)


def _stop_skipping_layers(fields: dict[str, Any]) -> bool:
    skipping = [key for key, value in fields.items() if str(key).endswith("layerdrop") and value]
    fields.update(dict.fromkeys(skipping, 0.0))
    inner = [_stop_skipping_layers(value) for value in fields.values() if isinstance(value, dict)]
    return bool(skipping) or any(inner)


def _from_factory(name: str) -> Builder:
    where, _, rest = (part.strip() for part in name.partition(":"))
    path, bracket, arguments = rest.partition("(")
    try:
        call: Any = ast.parse(f"factory({arguments if bracket else ')'}", mode="eval").body
        args = [ast.literal_eval(argument) for argument in call.args]
        kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise InvalidInput(
            f"the arguments in {name} must be plain values, as in f(8, a='b')."
        ) from None

    if where == "timm":  # its names are no attributes, and may have dots
        factory: Any = importlib.import_module("timm").create_model
        args.insert(0, path.strip())
    else:
        factory = _look_up(where, path.strip())
    if (
        where.startswith("torchvision")
        and "weights_backbone" in inspect.signature(factory).parameters
    ):
        kwargs.setdefault("weights_backbone", None)  # which it would download

    def build(dtype: torch.dtype | None) -> BuiltModel:
        model = factory(*args, **kwargs)
        if not isinstance(model, nn.Module):
            raise InvalidInput(f"{name} gave a {type(model).__name__}, not a torch.nn.Module.")
        return BuiltModel(model)

    return build


def _look_up(where: str, path: str) -> Any:
    if where.endswith(".py"):
        sys.path.insert(0, str(Path(where).resolve().parent))
        where = Path(where).stem
    module = importlib.import_module(where)
    try:
        factory = reduce(getattr, path.split("."), module)
    except AttributeError:
        raise InvalidInput(f"the module {where} has no {path!r}.") from None
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InvalidInput(f"{where}:{path} must be a class or a function that makes the model.")
    return factory
