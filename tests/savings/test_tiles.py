"""Modules that run in tiles train as they do whole, and those that cannot are left whole."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vramgov
from support.savings_models import MIB
from support.tiling import assert_trains_in, room_for, steps_of, tiled_modules
from support.training import assert_match, cpu_only, gradients, relative_error, sgd

pytestmark = cpu_only

WIDTH, LENGTH = 16, 1024


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 16 * WIDTH), nn.Linear(16 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.between(F.gelu(self.up(x))))

    def between(self, hidden):
        return hidden.tanh()


class Layer(nn.Module):
    """It mixes the positions, and its MLP does not."""

    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), mlp()

    def forward(self, x):
        x = x + x.softmax(1)
        return x + self.mlp(self.norm(x))


def layers(mlp=Mlp, layer=Layer, dtype=torch.float64):
    return nn.Sequential(nn.Linear(4, WIDTH), layer(mlp), layer(mlp)).to(dtype)


def sequences(*lengths, dtype=torch.float64):
    return [torch.randn(1, length, 4, dtype=dtype) for length in lengths or (LENGTH, LENGTH)]


def squares(model, x):
    return model(x).square().mean()


BOTH = {"1.mlp", "2.mlp"}


@pytest.mark.parametrize("governed", [False, True])
def test_a_layer_that_mixes_positions_stays_whole_and_its_mlp_is_tiled(governed):
    batches = sequences(LENGTH, LENGTH, 769, 5, 3, 1, LENGTH + 30)
    result = assert_trains_in(0.25, layers(), batches, squares, governed)
    assert result.tiled == BOTH
    assert governed or "run in tiles" in result.savings


class Counts(Mlp):
    calls = 0

    def between(self, hidden):
        self.calls += 1
        return hidden.tanh() / self.calls


def test_python_state_changes_once_and_every_tile_sees_the_same():
    model = layers(Counts)
    result = assert_trains_in(0.25, model, sequences(), squares)
    assert result.tiled == BOTH
    assert model[1].mlp.calls == result.twin[1].mlp.calls == 2


def test_a_counter_under_the_models_checkpoint_still_counts_both_runs():
    model = layers(Counts, CheckpointsItsMlp)
    result = assert_trains_in(1.3, model, sequences(), squares)
    assert model[1].mlp.calls == result.twin[1].mlp.calls == 4


def test_tiles_within_a_block_that_is_recomputed():
    class Wide(Layer):
        def forward(self, x):
            return super().forward(x.sin().sin().sin().sin())

    model = nn.Sequential(nn.Linear(4, WIDTH), *(Wide(Mlp) for _ in range(6))).double()
    result = assert_trains_in(0.12, model, sequences(), squares, host_budget=0)
    assert {"run in tiles", "recompute"} <= result.savings


class TakesMore(Layer):
    class Gated(Mlp):
        def forward(self, x, extras, scale):
            hidden = self.up(x * extras["gate"]).tanh().sin()
            return {"sum": self.down(hidden) * scale, "sign": x > 0, "name": "gated"}

    def __init__(self, _):
        super().__init__(self.Gated)

    def forward(self, x):
        result = self.mlp(self.norm(x), {"gate": x.softmax(1)[0]}, scale=x.mean(1))
        assert result["name"] == "gated"
        return x + result["sum"] * result["sign"]


class OverwritesInput(Layer):
    """The MLP itself does not save its input."""

    class Shifted(Mlp):
        def forward(self, x):
            return super().forward(x + 1)

    def __init__(self, _):
        super().__init__(self.Shifted)

    def forward(self, x):
        x = x + x.softmax(1)
        x += self.mlp(x)
        return x


class ReadsMask(Layer):
    class Masked(Mlp):
        def forward(self, x, mask):
            return super().forward(x) * (2 if mask.all() else mask)

    def __init__(self, _):
        super().__init__(self.Masked)

    def forward(self, x):
        mask = torch.arange(x.shape[1])[None, :, None] > 0  # only the first tile has a gap
        return x + self.mlp(x.softmax(1), mask)


class CheckpointsItsMlp(Layer):
    def forward(self, x):
        return x + checkpoint(self.mlp, self.norm(x + x.softmax(1)), use_reentrant=False)


class Tied(Mlp):
    def __init__(self):
        super().__init__()
        self.again, self.unused = nn.Linear(WIDTH, 16 * WIDTH), nn.Linear(2, 2)
        self.again.weight = self.up.weight
        self.down.requires_grad_(False)

    def forward(self, x):
        return self.down(self.up(x).tanh() * self.again(x))


@pytest.mark.parametrize(
    ("mlp", "layer"),
    [
        (Tied, Layer),
        *((Mlp, it) for it in (TakesMore, OverwritesInput, ReadsMask, CheckpointsItsMlp)),
    ],
)
def test_unusual_calls_in_tiles(mlp, layer):
    assert (
        assert_trains_in(0.3, layers(mlp, layer), sequences(*[LENGTH] * 3), squares).tiled == BOTH
    )


def between(change):
    return type("Changed", (Mlp,), {"between": change})


def keep(self, hidden):
    self.kept = hidden.detach()[0, -1].clone()
    return hidden


def count_tokens(self, hidden):
    self.tokens = getattr(self, "tokens", 0) + hidden.shape[1]
    return hidden * (self.tokens / LENGTH)


def update_buffer(self, hidden):
    with torch.no_grad():
        self.down.bias.mul_(0.5)
    return hidden


class Mixing(torch.autograd.Function):
    forward = staticmethod(lambda _, hidden: hidden.clone())
    backward = staticmethod(lambda _, gradient: gradient - gradient.mean(1, keepdim=True))


OBSTACLES = {
    "mixes the samples": lambda _, hidden: hidden.cumsum(1) / LENGTH,
    "statistic": lambda _, hidden: hidden - hidden.mean(1, keepdim=True),
    "position|mixes": lambda _, hidden: hidden * torch.arange(hidden.shape[1])[:, None].cos(),
    "their number": lambda _, hidden: hidden / hidden.shape[1],
    "only for some|depends on the number": lambda _, it: it.sin() if it.shape[1] > 600 else it,
    "draws random numbers": lambda _, hidden: hidden + torch.randn_like(hidden),
    "Python branches": lambda _, hidden: hidden * 2 if (hidden > 1).any() else hidden,
    "backward pass of its own": lambda _, hidden: Mixing.apply(hidden),
    "keeps a tensor in": keep,
    "sets .*tokens|Python number|their number": count_tokens,
    "writes to a tensor": update_buffer,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_shown_to_tile_is_left_whole_and_named_if_it_does_not_fit(reason):
    def loop(*arguments):
        torch.manual_seed(1)
        steps_of(*arguments)

    model = layers(between(OBSTACLES[reason]))
    assert not assert_trains_in(0.9, model, sequences(), squares, loop=loop).tiled & BOTH
    vramgov.wrap(model, sgd(model), room_for(3 * MIB))
    try:
        with pytest.raises(vramgov.DoesNotFit, match=rf"1.mlp \(Changed\) cannot .*({reason})"):
            squares(model, sequences()[0]).backward()
    finally:
        vramgov.unwrap(model)


class Crowded(Layer):
    """It saves much outside its parts, and a tile's trace of it fails."""

    def forward(self, x):
        scale = x.new_ones(LENGTH, 1)
        for _ in range(24):
            x = x + (scale * x).softmax(1).sin()
        return x + self.mlp(x)


class Checkpointing(nn.Sequential):
    def forward(self, x):
        for module in self:
            x = checkpoint(module, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("container", [nn.Sequential, Checkpointing])
def test_what_a_block_makes_again_is_offloaded_if_it_does_not_fit(container):
    """Each block saves 3 MiB beside its MLP, which only host memory has room for, and only once."""
    model = container(nn.Linear(4, WIDTH), *(Crowded(Mlp) for _ in range(4))).double()
    gc.disable()
    try:
        share = 0.5 if container is Checkpointing else 0.1
        result = assert_trains_in(share, model, sequences(), squares, host_budget=5 * MIB)
    finally:
        gc.enable()
    assert container is Checkpointing or "recompute, offload activations" in result.savings


def test_a_governor_names_the_operator_too():
    model = layers(between(OBSTACLES["mixes the samples"]))
    with vramgov.Governor(model, sgd(model), budget=room_for(3 * MIB), host_budget=0) as governor:
        with pytest.raises(vramgov.DoesNotFit, match=r"1.mlp \(Changed\) cannot .*`cumsum` at"):
            governor.step(sequences()[0], lambda x: squares(model, x))


def test_a_hook_that_comes_later_sees_the_whole_tensor_once():
    def loop(model, optimizer, batches, loss_of):
        steps_of(model, optimizer, batches[:2], loss_of)
        model.seen = seen = []
        model[1].mlp.up.register_forward_hook(lambda _, __, out: seen.append(out[0, :, 0].detach()))
        steps_of(model, optimizer, batches[2:], loss_of)

    model = layers()
    assert_trains_in(0.25, model, sequences(LENGTH, LENGTH, 64), squares, loop=loop)
    assert [len(seen) for seen in model.seen] == [64]


def twice_back(model, x):
    loss = squares(model, x)
    loss.backward(retain_graph=True)
    return loss


def two_calls(model, x):
    return squares(model, x[:, :200]) + squares(model, x)


def with_other_weights(model, x):
    weights = {name: 2 * weight for name, weight in model.named_parameters()}
    return torch.func.functional_call(model, weights, x).square().mean()


def with_a_teacher(model, x):
    with torch.no_grad():
        target = model(x.flip(1))
    return F.mse_loss(model(x), target)


@pytest.mark.parametrize("loss_of", [twice_back, two_calls, with_other_weights, with_a_teacher])
def test_unusual_ways_through_the_graph(loss_of):
    assert assert_trains_in(0.3, layers(), sequences(), loss_of).tiled == BOTH


def test_a_second_derivative_and_a_parameters_hook():
    def loop(model, optimizer, batches, loss_of):
        model[1].mlp.up.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        steps_of(model, optimizer, batches[:2], loss_of)
        optimizer.zero_grad()
        x = batches[2].requires_grad_()
        torch.autograd.grad(loss_of(model, x), x, create_graph=True)[0].square().sum().backward()
        optimizer.step()

    batches = sequences(LENGTH, LENGTH, 16)
    assert assert_trains_in(0.25, layers(), batches, squares, loop=loop).tiled == BOTH


class Drops(nn.Module):
    """Its result shows its mask."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = F.dropout(x * self.scale, 0.5).repeat(1, 1, 32)
        return (wide + 0 * wide.sin().cos()).unflatten(2, (32, WIDTH)).mean(2)


class Dropping(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.blocks, self.is_reentrant = nn.ModuleList([Drops()]), is_reentrant

    def forward(self, x):
        if self.is_reentrant is None:
            return self.blocks[0](x)
        return checkpoint(self.blocks[0], x, use_reentrant=self.is_reentrant)


@pytest.mark.parametrize("is_reentrant", [None, False, True])
def test_dropout_is_replayed_and_no_tile_repeats_anothers_draws(is_reentrant):
    model, masks = Dropping(is_reentrant), []
    vramgov.wrap(model, sgd(model), room_for(4 * MIB), host_budget=0)
    try:
        for _ in range(2):
            x = torch.ones(1, LENGTH, WIDTH, requires_grad=True)
            result = model(x)
            state = torch.get_rng_state()
            result.sum().backward()
            assert torch.equal(state, torch.get_rng_state())
            assert torch.equal(x.grad, result)
            masks += map(tuple, result.view(-1, 4 * WIDTH).tolist())
        assert tiled_modules(model) == {"blocks.0"}
    finally:
        vramgov.unwrap(model)
    assert len(set(masks)) == len(masks)


def test_dropout_keeps_its_plain_masks_where_offloading_serves():
    def loop(*arguments):
        torch.manual_seed(1)
        steps_of(*arguments)

    model = layers(between(lambda _, hidden: F.dropout(hidden.tanh().sin().cos(), 0.1)))
    assert not assert_trains_in(0.5, model, sequences(), squares, loop=loop).tiled


@pytest.mark.parametrize("is_autocast", [False, True])
def test_16_bit_gradients_are_as_near_to_float64_as_plain_ones(is_autocast):
    def gradients_of(model, x):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast and x.itemsize < 8):
            loss = model(x).float().square().mean()
        loss.backward()
        return [torch.from_numpy(it.double().numpy().copy()) for it in gradients(model)]

    dtype = torch.float32 if is_autocast else torch.bfloat16
    model, x = layers(dtype=dtype), sequences(8 * LENGTH, dtype=dtype)[0]
    exact = gradients_of(copy.deepcopy(model).double(), x.double())
    plain_error = relative_error(gradients_of(model, x), exact)
    vramgov.wrap(model, sgd(model), room_for(7 * MIB))
    try:
        assert relative_error(gradients_of(model, x), exact) < 2 * plain_error
        assert tiled_modules(model) == BOTH
    finally:
        vramgov.unwrap(model)


def test_tiles_end_when_there_is_room_again_and_serve_evaluation_until_then():
    model, batches = layers(), sequences()
    optimizer = sgd(model)
    vramgov.wrap(model, optimizer, room_for(3 * MIB))
    try:
        steps_of(model, optimizer, batches, squares)
        with torch.inference_mode():
            result = model.eval()(batches[0])
        vramgov.wrap(model, budget=room_for(256 * MIB))
        assert_match([result], [model(batches[0])])
        steps_of(model.train(), optimizer, batches, squares)
        assert not tiled_modules(model) and not vramgov.plan_of(model).savings
    finally:
        vramgov.unwrap(model)
