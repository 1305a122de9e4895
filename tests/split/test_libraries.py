"""Other libraries' operators and kernels, of which the analysis knows what they keep apart."""

import sys
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import vramgov
from support.processes import also_on_card
from support.training import DEVICE, assert_match, at_most, sgd

WIDTH = 256


def steps(make_layer, dtype=torch.float32):
    """The gradients under a governor that is asked to split, and its result."""
    gradients = []
    for is_governed in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH, dtype=dtype), make_layer()).to(DEVICE)
        batch = torch.randn(6, 5, WIDTH).to(DEVICE, dtype)

        def loss_of(rows, model=model):
            return model(rows).float().square().mean()

        if is_governed:
            with vramgov.Governor(model, sgd(model[0]), policy=at_most(2)) as governor:
                result = governor.step(batch, loss_of)
        else:
            loss_of(batch).backward()
        gradients.append(model[0].weight.grad)
    assert_match(gradients[1:], gradients[:1], 1e-5 if dtype == torch.float32 else 2e-2)
    return result


@also_on_card
@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_eight_bit_layers_are_split_unless_they_pick_outliers(threshold):
    bnb = pytest.importorskip("bitsandbytes")

    def make():  # in training, the CPU would dequantise the weight instead
        return bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, False, threshold).eval()

    result = steps(make, torch.float16)
    assert result.pieces == ([6] if threshold else [2] * 3), result.note
    assert ("picks outliers" in result.note) == bool(threshold)


@pytest.mark.parametrize("kind", ["nf4", "weights", "activations by tensor"])
def test_torchao_layers_are_split_unless_they_scale_by_the_batch(kind):
    ao = pytest.importorskip("torchao.quantization")

    def make():
        layer = nn.Linear(WIDTH, WIDTH, device=DEVICE)
        if kind == "nf4":
            layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach(), 64, 256), False)
        elif kind == "weights":
            ao.quantize_(layer, ao.Int8WeightOnlyConfig())
        else:
            config = ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor())
            ao.quantize_(layer, config)
        return Applies(lambda x: x + layer(x))

    result = steps(make)
    assert result.pieces == ([6] if "tensor" in kind else [2] * 3), result.note


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def attend(q, k, v):
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first).transpose(1, 2).contiguous()


@cache
def flash_attention():
    """An operator with the name, the layout and the need of 16 bits that flash-attn's has."""

    @torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
    def forward(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> tuple[Tensor, Tensor]:
        assert q.dtype == torch.bfloat16
        return attend(q, k, v), q.new_zeros(2, dtype=torch.int64)

    def backward(context, gradient, _):
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
            return *torch.autograd.grad(attend(*inputs), inputs, gradient), None

    forward.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(2, dtype=torch.int64)))
    forward.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3])
    )
    return torch.ops.flash_attn._flash_attn_forward


@pytest.mark.skipif(find_spec("flash_attn") is not None, reason="it has the operator's name")
@pytest.mark.parametrize("attends_over_rows", [False, True])
def test_flash_attention_keeps_only_its_first_dimension_apart(attends_over_rows):
    operator = flash_attention()

    def function(x):
        heads = x.unflatten(-1, (4, -1)).transpose(0, int(attends_over_rows))
        return operator(heads, heads, heads, 0.0)[0]

    result = steps(lambda: Applies(function), torch.bfloat16)
    assert result.pieces == ([6] if attends_over_rows else [2] * 3), result.note


class LigerRMSNormFunction(torch.autograd.Function):
    """Like Liger's, it cannot run without memory."""

    @staticmethod
    def forward(context, x, weight, eps):
        assert x.data_ptr()
        context.save_for_backward(x)
        return F.rms_norm(x, x.shape[-1:], None, eps)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = context.saved_tensors[0].detach().requires_grad_()
            return (
                *torch.autograd.grad(F.rms_norm(x, x.shape[-1:], None, 0.1), x, gradient),
                None,
                None,
            )


@pytest.mark.parametrize("is_known", [False, True])
def test_a_fused_norm_is_followed_through_its_equivalent(is_known, monkeypatch):
    if is_known:
        module = ModuleType("liger_kernel.ops.rms_norm")
        module.LigerRMSNormFunction = LigerRMSNormFunction
        monkeypatch.setitem(sys.modules, module.__name__, module)
    result = steps(lambda: Applies(lambda x: LigerRMSNormFunction.apply(x, None, 0.1)))
    assert result.pieces == ([2] * 3 if is_known else [6]), result.note
    assert "apply" not in vars(LigerRMSNormFunction)
