"""Frozen weights of every kind are streamed, with their quantisation state."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vramgov
from support.processes import Worker, also_on_card, runs_in
from support.savings_models import adamw, forcing, held_bytes, train
from support.tiling import tiled_modules
from support.training import DEVICE, assert_match
from vramgov import dryrun
from vramgov._core import Home, Keeping
from vramgov._savings.executor import executor_of
from vramgov._torch import type_of

bnb = pytest.importorskip("bitsandbytes")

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


class CastLayerwise(nn.Linear):
    """As under diffusers' `enable_layerwise_casting`."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.requires_grad_(False).to(torch.float8_e4m3fn)

    def forward(self, x):
        result = nn.Linear.forward(self.to(x.dtype), x)
        self.to(torch.float8_e4m3fn)
        return result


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
    "float8, cast layerwise": CastLayerwise,
    "torchao int8": torchao_int8,
    "torchao nf4": torchao_nf4,
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base, self.down, self.up = layer(), nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, x):
        x = x + self.up(F.dropout(self.down(x), 0.1, self.training))
        return self.base(x.tanh())


class Checkpoints(Adapted):
    is_reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.is_reentrant)


class CheckpointsReentrantly(Checkpoints):
    is_reentrant = True


class Dequantises(Adapted):
    """As DoRA does, it reads the weight outside its layer."""

    def forward(self, x):
        weight = self.base.weight
        norms = bnb.functional.dequantize_4bit(weight.data, weight.quant_state).norm(dim=1)
        return super().forward(x) / norms


class InSlices(Adapted):
    def forward(self, x):
        return torch.cat([Adapted.forward(self, part) for part in x.chunk(2)])


def build(layer, block=Adapted, blocks=2, device=DEVICE):
    torch.manual_seed(0)
    model = nn.Sequential(*(block(layer) for _ in range(blocks)))
    return model.to(device) if device else model


def rows(count=32):
    return torch.linspace(-1, 1, count * WIDTH, device=DEVICE).view(count, WIDTH)


def loss_of(model, batch):
    return model(batch).square().mean()


def adapters(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


@contextmanager
def streaming(model, keeping=Keeping.keep, home=Home.streamed):
    """After two steps."""
    optimizer, prepare = adamw(model), forcing(keeping, home)
    try:
        prepare(vramgov.wrap(model, optimizer, "min", device=DEVICE))
        train(model, optimizer, rows(), loss_of, steps=2)
        groups = executor_of(model).weights.groups[1:]
        assert [group.home for group in groups] == [home] * len(model)
        assert prepare.used
        yield model
    finally:
        vramgov.unwrap(model)


def assert_streams_alike(make, *choices):
    plain = make().to(DEVICE)
    train(plain, adamw(plain), rows(), loss_of, steps=2)
    for choice in choices or [()]:
        with streaming(make(), *choice) as model:
            assert_match(adapters(model), adapters(plain), 1e-6)
        assert [it.dtype for it in model.parameters()] == [it.dtype for it in plain.parameters()]


@also_on_card
@each_layer
def test_streaming_matches_plain_training(layer):
    """For a GPU it starts on the host, where bitsandbytes' weights are not quantised yet."""
    choices = [(Keeping.recompute_from_lower, Home.lower), (Keeping.keep, Home.streamed)]
    make = partial(build, layer, device=None if DEVICE == "cuda" else DEVICE)
    assert_streams_alike(make, *choices[dryrun.active() :])


@pytest.mark.parametrize("block", [Checkpoints, CheckpointsReentrantly, Dequantises])
def test_other_uses_of_a_four_bit_weight_match(block):
    assert_streams_alike(partial(build, LAYERS["nf4"], block))


@pytest.mark.parametrize(
    ("name", "keeping"),
    [
        ("nf4", Keeping.keep),
        ("torchao nf4", Keeping.keep),
        ("int8", Keeping.recompute_from_lower),
        ("torchao int8", Keeping.recompute_from_lower),
    ],
)
def test_nothing_of_a_streamed_weight_waits_on_the_device(name, keeping):
    with streaming(build(LAYERS[name], blocks=3), keeping) as model:
        batch = rows(2 if keeping is Keeping.keep else 64)
        at_rest = held_bytes()
        loss = loss_of(model, batch)
        # The loss saves the last result. The least that a weight has is 512 KiB.
        assert held_bytes() - at_rest < batch.nbytes + (128 << 10)
        loss.backward()
    assert held_bytes() - at_rest > 3 * (480 << 10)


@runs_in(Worker("card", card={}, scope="package"))  # the process that the others have
@pytest.mark.parametrize("keeping", [Keeping.keep, Keeping.recompute])
def test_a_weight_and_its_state_go_up_once_a_pass_and_never_come_down(keeping):
    with streaming(build(LAYERS["nf4"], InSlices), keeping) as model:
        batch, before = rows(), dryrun.counters()
        loss_of(model, batch).backward()
        after = dryrun.counters()
    weight_bytes = 2 * (WIDTH**2 // 2 + 4 * WIDTH**2 // 64)
    assert after.to_device_bytes - before.to_device_bytes == pytest.approx(2 * weight_bytes, 0.01)
    assert after.to_host_bytes == before.to_host_bytes


@also_on_card
@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_a_graph_outlives_a_move_of_its_weights_and_can_be_used_twice(name):
    def gradients(model, between=lambda: None):
        model.zero_grad()
        torch.manual_seed(1)
        loss = loss_of(model, rows())
        between()
        loss.backward(retain_graph=True)
        loss.backward()
        return [weight.grad for weight in adapters(model)]

    with streaming(build(LAYERS[name]), home=Home.device) as model:
        expected = gradients(model)
        assert_match(gradients(model, executor_of(model).leave_device), expected, 1e-6)


@also_on_card
@pytest.mark.parametrize("name", ["nf4", "int8", "torchao int8"])
def test_a_streamed_model_is_saved_and_copied(name):
    def frozen(model):
        state = model.state_dict()
        return [state[key] for key in state if "base" in key]

    expected = frozen(build(LAYERS[name]))
    with streaming(build(LAYERS[name])) as model:
        for saved, original in zip(frozen(model), expected, strict=True):
            assert (type_of(saved), saved.shape) == (type(original), original.shape)
            assert DEVICE != "cpu" or torch.equal(saved.dequantize(), original.dequantize())
        twin, batch = copy.deepcopy(model.eval()), rows().requires_grad_()
        assert all(
            tensor.device == batch.device for tensor in frozen(twin) if tensor.numel() > 1024
        )
        assert_match([twin(batch)], [model(batch)], 1e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["nested nf4", "int8", "float8, cast layerwise", "torchao nf4"])
def test_a_block_with_quantised_weights_runs_in_tiles(name):
    class Long(Adapted):
        def forward(self, x):
            hidden = super().forward(x)
            for _ in range(16):
                hidden = hidden.sin()
            return hidden

    def gradients(model):
        for block in model:
            block.training = False  # its dropout
        loss_of(model, batch).backward()
        return [weight.grad for weight in adapters(model)]

    batch, model = rows(512), build(LAYERS[name], Long)
    expected = gradients(build(LAYERS[name], Long))
    try:
        vramgov.wrap(model, adamw(model), held_bytes() + 16 * batch.nbytes)
        assert_match(gradients(model), expected, 1e-5)
        assert tiled_modules(model) == {"0", "1"}, executor_of(
            model
        ).tiler.choices.obstacles.values()
    finally:
        vramgov.unwrap(model)
