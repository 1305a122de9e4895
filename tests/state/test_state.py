"""What a model keeps between calls changes once a step, as in plain training, or is not split."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import vramgov
from support.processes import (
    also_on_card,
)
from support.savings_models import FailsOnce
from support.training import (
    DEVICE,
    assert_match,
    at_most,
    classify,
    gradients,
    mlp,
    needs_values,
    on_device,
    sgd,
    table,
    train_both,
)

pytestmark = also_on_card


class Stateful(nn.Linear):
    def __init__(self, act):
        super().__init__(6, 5, dtype=torch.float64)
        self.act, self.calls, self.kept = act, 0, None
        self.register_buffer("centre", torch.zeros(5, dtype=torch.float64))

    def forward(self, x):
        return self.act(self, super().forward(x))


def warm_up(self, z):
    self.calls += 1
    return z * self.calls


def stash(self, z):
    self.kept, self.batch_size = z.detach(), len(z)
    return z


def cache(self, z):
    if self.kept is None:
        self.kept = torch.arange(5).to(z)
    return z * self.kept


def carry(self, z):
    z = z if self.kept is None else z + self.kept
    self.kept = z.detach()
    return z


def centre_by_data(self, z):
    self.centre.data = 0.9 * self.centre + 0.1 * z.detach().mean(0)
    return z - self.centre


def initialise_from_data(self, z):
    if not self.calls:
        self.centre.copy_(z.detach().mean(0))
        self.calls = 1
    return z - self.centre


def count_samples(self, z):
    self.calls += len(z) + 1
    return z


@pytest.mark.parametrize("act", [warm_up, cache])
def test_state_that_ignores_the_samples_splits(act):
    results = train_both(Stateful(act), [table() for _ in range(4)], classify, policy=at_most(4))
    assert [result.pieces for result in results] == [[4, 4, 3]] * 4, results[0].note


@pytest.mark.parametrize("act", [stash, carry, centre_by_data, initialise_from_data, count_samples])
def test_state_from_the_samples_runs_whole(act):
    results = train_both(Stateful(act), [table() for _ in range(3)], classify, policy=at_most(4))
    assert results[0].pieces == [11]


@needs_values
def test_the_check_does_not_set_what_is_drawn_at_the_first_call():
    def draw(self, z):
        self.kept = torch.randn(5).to(z) if self.kept is None else self.kept
        return z * self.kept

    model = Stateful(draw).to(DEVICE)
    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        governor.step(table(), lambda b: classify(model, b))
    assert len(model.kept.unique()) == 5


@needs_values
def test_a_large_buffer_that_is_written_unseen_survives_a_failed_attempt():
    model = nn.BatchNorm1d(300_000).to(DEVICE)
    twin, x = copy.deepcopy(model), torch.randn(2, 300_000)
    with vramgov.Governor(model, sgd(model), split="never") as governor:
        for step in range(3):
            with FailsOnce(torch.ops.aten.exp.default) if step == 2 else nullcontext():
                result = governor.step(x, lambda x: model(x).exp().mean())
            assert result.retries == (step == 2)
            twin(x.to(DEVICE))
    assert_match([model.running_mean], [twin.running_mean])


def test_hooks_on_parameters_see_the_whole_batchs_gradient():
    model, batch = mlp(6, 5), table()
    twin = copy.deepcopy(model)
    for net in (model, twin):
        net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    classify(twin, on_device(batch)).backward()
    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        assert governor.step(batch, lambda b: classify(model, b)).pieces == [4, 4, 3]
    assert_match(gradients(model), gradients(twin))


def test_a_layer_may_be_replaced_between_steps():
    model, batch = mlp(6, 7, 5), table()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with vramgov.Governor(model, optimizer) as governor:
        governor.step(batch, lambda b: classify(model, b))
        model[2] = mlp(7, 5)[0]
        optimizer.param_groups[0]["params"] = list(model.parameters())
        twin = copy.deepcopy(model)
        for _ in range(2):
            governor.step(batch, lambda b: classify(model, b))
    twin.zero_grad()
    classify(twin, on_device(batch)).backward()
    assert_match(gradients(model), gradients(twin))


def test_a_graph_from_outside_the_function_is_gone_through_once():
    model = mlp(6, 5)
    scale = model[0].bias.tanh()
    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        result = governor.step(table(), lambda b: (model(b["x"]) * scale).mean())
    assert "outside" in result.note


@needs_values
def test_every_micro_batch_is_sliced_to_the_whole_batchs_longest_sample():
    def loss_of(model, b):
        return model(b["x"][:, : int(b["length"].max())]).square().mean()

    batch = {"x": torch.randn(8, 7, 6).double(), "length": torch.tensor([3, 3, 3, 3, 3, 3, 3, 7])}
    assert train_both(mlp(6, 5), [batch], loss_of, policy=at_most(4))[0].pieces == [4, 4]


class RowCounter(TorchDispatchMode):
    def __init__(self, op):
        super().__init__()
        self.op, self.rows = op, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is self.op:
            self.rows.append(len(result))
        return result


def test_map_joins_a_language_models_whole_output():
    from split.test_models import gpt2

    model, tokens = gpt2().to(DEVICE).eval(), torch.randint(50, (5, 6))
    expected = model(tokens.to(DEVICE))
    with vramgov.Governor(model, policy=at_most(2)) as governor:
        with RowCounter(torch.ops.aten.embedding.default) as counter:
            output = governor.map(tokens, model)
    assert max(counter.rows[-6:]) == 2
    tensors = (
        [result.logits, result.past_key_values.layers[1].keys] for result in (output, expected)
    )
    assert_match(*tensors, 1e-5)
