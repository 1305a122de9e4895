"""What a GPU does to small batches in 16 and 4 bits does not keep a model from being split."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import vramgov
from split.test_models import LENGTHS, SMALL, own_loss
from support.processes import also_on_card, on_card
from support.training import DEVICE, at_most, mlp, padded_tokens, sgd, train_both


class SumsByBatchSize(TorchDispatchMode):
    """As cuBLAS does, it cuts a product's sum at a place that depends on the rows."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.addmm.default:
            return func(*args, **kwargs or {})
        bias, left, right = args
        cut = 1 + 7 * len(left) % (left.shape[1] - 1)
        return left[:, :cut] @ right[:cut] + left[:, cut:] @ right[cut:] + bias


def test_a_model_that_amplifies_rounding_is_split():
    torch.manual_seed(0)
    model, x = mlp(*[64] * 16, dtype=torch.bfloat16), torch.randn(8, 64).bfloat16().to(DEVICE)
    with torch.no_grad():
        for layer in model[::2]:
            layer.weight.mul_(6)
    with SumsByBatchSize():
        whole, parts = model(x[:3]), torch.cat([model(x[:2]), model(x[2:3])])
        assert (whole - parts).norm() > 0.1 * whole.norm()
        with vramgov.Governor(model, sgd(model), policy=at_most(2)) as governor:
            result = governor.step(x, lambda x: ((y := model(x)).float().square().mean(), y))
    assert (result.pieces, result.note) == ([2] * 4, "split, confirmed numerically")


def four_bit_llama(has_bias):
    bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, attention_bias=has_bias, use_cache=False))
    for name, layer in [*model.model.named_modules()]:
        if isinstance(layer, nn.Linear):
            packed = bnb.nn.Linear4bit(
                layer.in_features, layer.out_features, layer.bias is not None, torch.float32
            )
            packed.load_state_dict(layer.state_dict())
            model.model.set_submodule(name, packed.to(DEVICE))
    model.is_loaded_in_4bit = True
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).train()


@also_on_card
@pytest.mark.parametrize("has_bias", [False, True])
def test_qlora_is_split_and_trimmed(has_bias):
    batches = [padded_tokens(LENGTHS, 128), padded_tokens([16] * 5, 16)]
    trimmed, dense = train_both(
        four_bit_llama(has_bias), batches, own_loss, 1e-5, policy=at_most(len(LENGTHS) // 6)
    )
    assert len(trimmed.pieces) > 1, trimmed.note
    if DEVICE == "cpu":  # a GPU runs so small a model faster untrimmed
        assert ("trimmed" in trimmed.note, dense.pieces) == (True, [3, 2])


@on_card()
def test_a_four_bit_layer_that_casts_its_bias_is_split_once_it_has():
    bnb = pytest.importorskip("bitsandbytes")
    packed = bnb.nn.Linear4bit(128, 128, compute_dtype=torch.float16)
    model = nn.Sequential(nn.Linear(128, 128), packed, nn.Linear(128, 4)).cuda()
    with vramgov.Governor(model, sgd(model), policy=at_most(2)) as governor:
        for _ in range(2):
            result = governor.step(torch.randn(8, 16, 128), lambda x: model(x).square().mean())
    assert result.pieces == [2] * 4, result.note
    assert packed.bias.dtype == torch.float16


@on_card()
def test_an_lstm_with_dropout_is_split():
    model = nn.LSTM(16, 32, num_layers=2, dropout=0.2, batch_first=True).cuda()
    with vramgov.Governor(model, sgd(model), policy=at_most(2)) as governor:
        for _ in range(2):
            result = governor.step(torch.randn(8, 5, 16), lambda x: model(x)[0].square().mean())
            assert result.pieces == [2] * 4, result.note
