"""What a trace knows of other libraries' autograd functions. `core/split/operators.cpp` has their
operators."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _torch

#: Their autograd functions pass a gradient back along the path that the forward pass took.
TRUSTED_MODULES = (
    *("torch.utils.checkpoint", "torch.distributed.fsdp.", "torch.nn.parallel.distributed"),
    *("vramgov.", "bitsandbytes.", "timm.layers.activations_me", "transformers.models.bloom."),
    *("transformers.models.recurrent_gemma.", "transformers.models.sew_d."),
    *("flash_attn.flash_attn_interface", "flash_attn_interface", "apex.normalization."),
    *("torchao.dtypes.nf4tensor", "torchao.quantization.quantize_.workflows.nf4."),
    "torch._library.autograd",  # it stands for a custom operator, which must be known in its turn
)
#: Operators that take nothing wider than this type, for these arguments.
NARROW_OPERATORS = {
    "bitsandbytes::int8_vectorwise_quant": (torch.float16, ("A",)),
    "flash_attn::_flash_attn_forward": (torch.bfloat16, ("q", "k", "v")),
    "flash_attn_3::_flash_attn_forward": (torch.bfloat16, ("q", "k", "v")),
}


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0, *_: Any) -> Tensor:
    normed = functional.rms_norm(x, x.shape[-1:], None, eps)
    return (normed if weight is None else normed * (weight + offset)).to(x.dtype)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return (functional.layer_norm(x, x.shape[-1:], eps=eps) * weight + bias).to(x.dtype)


def _silu_product(gate: Tensor, up: Tensor, inner: float = 1, outer: float = 1) -> Tensor:
    return functional.silu(gate * inner) * up * outer


def _gelu_product(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


# They launch kernels without an operator, so a trace follows the same function in torch's own.
_EQUIVALENTS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("liger_kernel.ops.rms_norm", "LigerRMSNormFunction"): _rms_norm,
    ("liger_kernel.ops.layer_norm", "LigerLayerNormFunction"): _layer_norm,
    ("liger_kernel.ops.swiglu", "LigerSiLUMulFunction"): _silu_product,
    ("liger_kernel.ops.geglu", "LigerGELUMulFunction"): _gelu_product,
}


@contextmanager
def equivalents_of_kernels() -> Iterator[None]:
    """For an abstract run. Other threads keep the kernels."""
    with ExitStack() as stack:
        for (module, name), equivalent in _EQUIVALENTS.items():
            if function := getattr(sys.modules.get(module), name, None):
                patch = _torch.Patch(function, "apply", partial(_when_abstract, equivalent))
                stack.enter_context(patch.applied())
        yield


def _when_abstract(equivalent: Callable[..., Tensor], apply: Callable[..., Tensor]) -> Any:
    return staticmethod(lambda *args: (equivalent if _torch.is_abstract_run() else apply)(*args))
