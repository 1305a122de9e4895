"""Sets a model and its optimizer up the way a job's options say."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from ... import _torch
from ..._core import InvalidInput, JobOptions
from ..._savings.blocks import repeated_blocks
from ..hollow import building
from . import eight_bit
from .sources import Builder, BuiltModel

# Beside int8 weights, the rest of a model is in fp16.
DTYPES = {"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16, "int8": torch.half}
_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adam-fused": partial(torch.optim.Adam, fused=True),
    "8-bit": eight_bit.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "sgd-plain": torch.optim.SGD,
    "adafactor": torch.optim.Adafactor,
}


class HostModelCache:
    """Keeps the last model's host side, since a search mostly changes only the batch."""

    def __init__(self, build: Builder, lora_targets: tuple[str, ...]) -> None:
        self._build = build
        self._lora_targets = lora_targets
        self._built: dict[tuple[object, ...], BuiltModel] = {}
        self._tensors: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []

    def model_for(self, job: JobOptions) -> BuiltModel:
        key = (job.dtype, job.checkpointing, job.lora_rank)
        built = self._built.pop(key, None) or on_host(self._build, job, self._lora_targets)
        tables = (
            table for module in built.model.modules() for table in _torch.tensor_tables(module)
        )
        slots = [
            (table, *item) for table in tables for item in table.items() if item[1] is not None
        ]
        self._built, self._tensors = {}, []
        is_plain = not any(nn.parameter.is_lazy(tensor) or tensor.is_cuda for _, _, tensor in slots)
        # FSDP2 replaces the tensors by shards, and the whole ones would stay on the device.
        if is_plain and not built.loose and not job.parallel:
            self._built = {key: built}
            self._tensors = [(table, name, tensor, tensor.data) for table, name, tensor in slots]
        return built

    def take_back(self, is_unchanged: bool) -> None:
        """Frees the device. A model that carries tensors from step to step is not used again."""
        for table, name, tensor, data in self._tensors:
            tensor.grad, tensor.data, table[name] = None, data, tensor
        if not is_unchanged:
            self._built, self._tensors = {}, []


def on_host(build: Builder, job: JobOptions, lora_targets: tuple[str, ...]) -> BuiltModel:
    dtype = DTYPES.get(job.dtype)
    with building():
        built = build(dtype)
        model = built.model
        if dtype and next(model.parameters(), torch.empty(0)).dtype != dtype:
            model.to(dtype)
        if job.dtype == "int8":
            if not job.inference and not job.lora_rank:
                raise InvalidInput("int8 weights cannot be trained. Add --inference or --lora.")
            eight_bit.quantize(model, output_layer(model))
        if job.checkpointing:
            _checkpoint(model)
        if job.lora_rank:
            _add_lora(model, job.lora_rank, lora_targets)
    return built


def name_of(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


def optimizer_for(model: nn.Module, job: JobOptions) -> Optimizer | None:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable and not job.inference:
        raise InvalidInput("the model has no trainable parameters. Did you mean --inference?")
    return None if job.optimizer == "none" else _OPTIMIZERS[job.optimizer](trainable)


def _checkpoint(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif blocks := repeated_blocks(model):
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    else:
        raise InvalidInput(f"checkpointing needs repeated blocks; {type(model).__name__} has none.")


def import_lora() -> None:
    """peft imports the libraries of other layer types when it makes its first."""
    _add_lora(nn.Sequential(nn.Linear(1, 1)), 1, ())


def _add_lora(model: Any, rank: int, targets: tuple[str, ...]) -> None:
    import peft

    kind = getattr(getattr(model, "config", None), "model_type", "")
    names = [*targets] or peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind)
    if not names or names == ["all-linear"]:
        head = output_layer(model)
        names = [
            name
            for name, module in model.named_modules()
            if module is not head and type(module).__name__ in ("Linear", "Int8Linear", "Conv1D")
        ]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=rank, target_modules=[*names], init_lora_weights=False), model
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # as get_peft_model does


def output_layer(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
