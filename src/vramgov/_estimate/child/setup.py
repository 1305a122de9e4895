"""Sets a model and its optimizer up the way a job's options say."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from ..._core import InvalidInput, JobOptions
from ..._savings.blocks import repeated_blocks
from ..hollow import building
from . import eight_bit, quantization, quantized_layers
from .diffusion import is_diffusers
from .sources import Builder, BuiltModel

DTYPES = {"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16}
_LINEAR_LAYERS = ("Linear", "Int8Linear", "PackedLinear", "Linear4bit", "Conv1D")
_ATTENTION_OF_DIFFUSERS = ["to_q", "to_k", "to_v", "to_out.0"]
_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adam-fused": partial(torch.optim.Adam, fused=True),
    "8-bit": eight_bit.Adam,
    "paged-adamw": partial(eight_bit.Adam, bits=32, is_paged=True),
    "paged-8-bit": partial(eight_bit.Adam, is_paged=True),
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
            table
            for module in built.model.modules()
            for table in quantized_layers.tensor_tables(module)
        )
        slots = [
            (table, *item)
            for table in tables
            for item in table.items()
            if isinstance(item[1], Tensor)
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
    dtype = dtype_of_floats(job)
    is_frozen = job.inference or job.lora_rank
    if job.dtype in quantization.BY_DTYPE and not is_frozen:
        raise InvalidInput(f"{job.dtype} weights cannot be trained. Add --inference or --lora.")
    with building():
        built = build(dtype)
        model = built.model
        if dtype and next(model.parameters(), torch.empty(0)).dtype != dtype:
            model.to(dtype)
        if built.quantized and (not is_frozen or job.parallel == "fsdp2"):
            cause = "FSDP2 does not shard" if is_frozen else "Without --lora, training cannot take"
            built.notes.append(f"{cause} the config's quantised weights, so they count in full.")
            built.quantized = None
        built.quantized = quantization.BY_DTYPE.get(job.dtype, built.quantized)
        if how := built.quantized:
            rest = next(model.parameters(), torch.empty(0)).dtype
            quantized_layers.quantize(model, output_layer(model), how, rest)
            built.notes += [quantized_layers.PACKED_NOTE.format(how.name)] * (how.layer == "packed")
        if job.checkpointing:
            _checkpoint(model)
        if job.lora_rank:
            _add_lora(model, job.lora_rank, lora_targets)
    built.notes += [eight_bit.PAGED_NOTE] * job.optimizer.startswith("paged")
    return built


def dtype_of_floats(job: JobOptions) -> torch.dtype | None:
    """Beside quantised weights, the rest of a model is in 16 bits."""
    if job.dtype not in quantization.BY_DTYPE:
        return DTYPES.get(job.dtype)
    has_bf16 = job.dtype != "int8" and torch.cuda.get_device_capability() >= (8, 0)
    return DTYPES[job.autocast or ("bf16" if has_bf16 else "fp16")]


def is_imitated(built: BuiltModel, job: JobOptions) -> bool:
    """Whether a part of the job only makes its allocations, so that it has no time."""
    has_stand_ins = built.quantized is not None and built.quantized.layer != "4-bit"
    return has_stand_ins or job.optimizer in ("8-bit", "paged-adamw", "paged-8-bit")


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """All but the output layer."""
    head = output_layer(model)
    return {
        name: module
        for name, module in model.named_modules()
        if module is not head and type(module).__name__ in _LINEAR_LAYERS
    }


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
    elif is_diffusers(model) and hasattr(model, "enable_gradient_checkpointing"):
        model.enable_gradient_checkpointing()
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
    if not names and is_diffusers(model):
        names = _ATTENTION_OF_DIFFUSERS
    if not names or names == ["all-linear"]:
        names = [*linear_layers(model)]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=rank, target_modules=[*names], init_lora_weights=False), model
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # as get_peft_model does


def output_layer(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
