"""Frozen weights of every kind are streamed, with their quantisation state."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vramgov
from support.processes import also_on_card
from support.savings_models import MIB, adamw, forcing, held_bytes, train
from support.training import DEVICE, assert_match
from vramgov._core import Home, Keeping
from vramgov._savings.executor import executor_of

bnb = pytest.importorskip("bitsandbytes")

pytestmark = also_on_card
WIDTH = 1024


def four_bit(is_nested):
    return bnb.nn.Linear4bit(WIDTH, WIDTH, False, torch.float32, is_nested, "nf4")


def eight_bit():
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, has_fp16_weights=False)


class Float8(nn.Module):
    def __init__(self):
        super().__init__()
        weight = torch.randn(WIDTH, WIDTH).to(torch.float8_e4m3fn)
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) / 32


def torchao_int8():
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


def torchao_nf4():
    """Its autograd function saves the subclass."""
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    weight = pytest.importorskip("torchao.quantization").to_nf4(layer.weight.detach(), 64, 256)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


LAYERS = {
    "nf4": partial(four_bit, False),
    "nested nf4": partial(four_bit, True),
    "int8": eight_bit,
    "float8": Float8,
    "torchao int8": torchao_int8,
    "torchao nf4": torchao_nf4,
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base, self.down, self.up = layer(), nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, x):
        x = x + self.up(F.dropout(self.down(x), 0.1))
        return self.base(x.tanh())


def build(layer, block=Adapted, blocks=3, device=None):
    torch.manual_seed(0)
    model = nn.Sequential(*(block(layer) for _ in range(blocks)))
    return model.to(device or DEVICE) if device != "host" else model


def loss_of(model, batch):
    return model(batch).square().mean()


def trained(model, prepare=None):
    optimizer = adamw(model)
    try:
        if prepare:
            prepare(vramgov.wrap(model, optimizer, "min", device=DEVICE))
        train(model, optimizer, torch.linspace(-1, 1, 32 * WIDTH).view(32, WIDTH), loss_of)
        if prepare:
            groups = executor_of(model).weights.groups[1:]
            assert len(groups) == len(model)
            assert all(group.is_movable and group.home is not Home.device for group in groups)
    finally:
        vramgov.unwrap(model)
    return [weight for weight in model.parameters() if weight.requires_grad]


@each_layer
def test_streaming_matches_plain_training(layer):
    expected = trained(build(layer))
    for keeping, home in (
        (Keeping.keep, Home.streamed),
        (Keeping.recompute_from_lower, Home.streamed),
        (Keeping.selective, Home.lower),
    ):
        prepare = forcing(keeping, home)
        assert_match(trained(build(layer), prepare), expected, 1e-6)
        assert prepare.used or keeping is Keeping.selective or layer is eight_bit


@each_layer
@pytest.mark.parametrize("keeping", [Keeping.keep, Keeping.recompute])
def test_streamed_weights_are_not_on_the_device_between_their_uses(layer, keeping):
    before = held_bytes()
    model = build(layer, blocks=6)
    weight_bytes, optimizer = held_bytes() - before, adamw(model)
    batch = torch.rand(2, WIDTH, device=DEVICE)
    try:
        forcing(keeping, Home.streamed)(vramgov.wrap(model, optimizer, "min"))
        train(model, optimizer, batch, loss_of, steps=2)
        at_rest = held_bytes()
        loss = loss_of(model, batch)
        if layer not in (Float8, torchao_int8) or keeping is Keeping.recompute:  # they save casts
            assert held_bytes() - at_rest < weight_bytes / 5
        loss.backward()
        assert held_bytes() - at_rest < weight_bytes / 20
    finally:
        vramgov.unwrap(model)
    assert held_bytes() - at_rest > 0.85 * weight_bytes - 0.1 * MIB
