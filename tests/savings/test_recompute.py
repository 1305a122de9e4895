"""A recomputed block sees what its forward pass saw, also when its behaviour changes late."""

import contextlib
import io
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import vramgov
from support import savings_models as models
from support.processes import also_on_card
from support.savings_models import Block, assert_trains_alike, forcing, stack, train, wrapped
from support.training import needs_values, on_device
from vramgov._core import Home, Keeping

pytestmark = also_on_card


def assert_recomputes_alike(made, loop=train, home=Home.device):
    prepare = forcing(Keeping.recompute, home)
    assert_trains_alike(made, "min", loop=loop, prepare=prepare)
    assert prepare.used


def changing_after_two_steps(change):
    def loop(model, *rest):
        random.seed(0)
        np.random.seed(0)
        train(model, *rest, steps=2)
        change(model)
        train(model, *rest, steps=2)

    return loop


class Switchable(Block):
    action = None

    def forward(self, x):
        return super().forward(x if self.action is None else self.action(x))


def switch_to(action):
    def change(model):
        model[1].action = action

    return changing_after_two_steps(change)


@pytest.mark.parametrize(
    "draw", [lambda: random.uniform(0.5, 1.5), lambda: np.random.uniform(0.5, 1.5)]
)
def test_a_draw_that_starts_late_is_repeated(draw):
    assert_recomputes_alike(stack(Switchable, 128), switch_to(lambda x: x * draw()))


def test_a_hook_that_is_added_late_takes_effect_once():
    calls = []

    def hook(module, inputs, output):
        calls.append(len(calls) % 2)
        return output * (1 + calls[-1])

    loop = changing_after_two_steps(lambda model: model[1].up.register_forward_hook(hook))
    assert_recomputes_alike(stack(samples=128), loop)
    assert calls == [0, 1, 0, 1]


def test_a_hook_that_is_removed_before_the_backward_pass_is_still_applied():
    def loss_of(model, batch):
        with model[1].up.register_forward_hook(lambda module, inputs, output: output * 2):
            return models.classify_images(model, batch)

    assert_recomputes_alike((*stack(samples=128)[:2], loss_of))


def test_output_that_starts_late_happens_once():
    file = io.StringIO()

    def action(x):
        x = F.dropout(x, 0.1)
        print("ran", file=file)
        return x

    assert_recomputes_alike(stack(Switchable, 128), switch_to(action))
    assert file.getvalue() == "ran\n" * 4


@needs_values
def test_a_block_that_starts_to_read_a_clock_is_not_recomputed():
    factors = []

    def action(x):
        factors.append(1 + time.perf_counter_ns() % 1000 / 1000)
        return x * factors[-1]

    with wrapped(stack(Switchable, 128)) as (model, optimizer, batch, loss_of):
        forcing(Keeping.recompute)(model.eval())
        train(model, optimizer, batch, loss_of, steps=2)
        gradients = []
        for model[1].action in action, lambda x: x * factors[0]:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            gradients.append(model[1].up.weight.grad.cpu())
    assert len(factors) == 1
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("home", [Home.device, Home.streamed])
def test_weights_given_to_functional_call_are_the_ones_recomputed_with(home):
    def loss_of(model, batch):
        weights = dict(model.named_parameters())
        gradients = torch.autograd.grad(models.classify_images(model, batch), [*weights.values()])
        fast = {
            name: (weight - 0.5 * gradient).to(batch["x"].device)
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        return F.cross_entropy(torch.func.functional_call(model, fast, batch["x"]), batch["y"])

    assert_recomputes_alike((*stack(samples=128)[:2], loss_of), home=home)


class Leaky(Block):
    """Its last operator fills a tensor after autograd has saved it."""

    is_leaky = True

    def forward(self, x):
        x = super().forward(x)
        return F.rrelu(x, training=True) if self.is_leaky else x


@pytest.mark.parametrize("starts_late", [False, True])
def test_a_block_that_ends_in_rrelu(starts_late):
    made = stack(Leaky, 128)
    made[0][1].is_leaky = not starts_late
    loop = changing_after_two_steps(lambda model: setattr(model[1], "is_leaky", True))
    assert_recomputes_alike(made, loop)


class Branch(Block):
    def forward(self, x):
        return super().forward(x * 0.5)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_block_whose_input_is_overwritten_is_not_recomputed(through_data):
    class Residual(nn.Sequential):
        def forward(self, x):
            x = x.clone()
            for block in self:
                result = block(x)
                (x.data if through_data else x).add_(result)
            return x + result

    made = Residual(*(Branch() for _ in range(3))), *stack(samples=256)[1:]
    prepare = forcing(Keeping.recompute)
    assert_trains_alike(made, "min", prepare=prepare)
    assert not prepare.used


def in_place(weight, alias):
    with torch.no_grad():
        weight[3, 5] += 1


def through_data(weight, alias):
    weight[3].data[5] += 1


def by_assignment(weight, alias):
    weight.data = weight.data + 1


def through_an_older_alias(weight, alias):
    alias[3, 5] += 1


@pytest.mark.parametrize(
    "write",
    [
        in_place,
        through_data,
        by_assignment,
        pytest.param(through_an_older_alias, marks=needs_values),
    ],
)
@pytest.mark.parametrize("measured", [False, True])
def test_a_weight_that_changes_before_the_backward_pass_is_named(write, measured):
    model, batch, loss_of = stack()
    with wrapped((model, batch, loss_of)) as (model, optimizer, batch, loss_of):
        if measured:
            vramgov.wrap(model, budget="min", host_budget=0)
        else:
            forcing(Keeping.recompute)(model)
            train(model, optimizer, batch, loss_of, steps=2)
        weight = model[1].up.weight
        alias = weight.data if write is through_an_older_alias else None
        loss = loss_of(model, batch)
        write(weight, alias)
        with pytest.raises(vramgov.Error, match=r"Block had to be recomputed.*Linear.weight"):
            loss.backward()


def test_reading_weights_through_data_before_the_backward_pass_is_harmless():
    def loss_of(model, batch):
        loss = models.classify_images(model, batch)
        return loss + sum(weight.data.norm().item() for weight in model.parameters())

    assert_recomputes_alike((*stack(samples=128)[:2], loss_of))


def test_hidden_states_are_collected_once():
    model, batch, _ = models.language("LlamaForCausalLM", **models.SIZES)

    def loss_of(model, batch):
        outputs = model(**on_device(batch), output_hidden_states=True, use_cache=False)
        assert len(outputs.hidden_states) == 4
        return outputs.loss + sum(states.square().mean() for states in outputs.hidden_states)

    assert_recomputes_alike((model, batch, loss_of))


class Attending(Block):
    """What it computes or saves depends on each of the contexts below."""

    def __init__(self):
        super().__init__()
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(128, 128))

    def forward(self, x):
        heads = self.mix(self.mix(x)).view(2, 1, -1, 128)
        attended = F.scaled_dot_product_attention(heads, heads, heads).view_as(x)
        scale = torch.finfo(torch.zeros(()).dtype).bits / 32
        return super().forward(x + attended.tanh() * scale)


class SineForTanh(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.sin if function is torch.Tensor.tanh else function)(*args, **kwargs or {})


class GrowingTanh(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.tanh.default:
            return op(*args, **kwargs or {})
        self.calls += 1
        return op(args[0] * self.calls)


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "context",
    [
        lambda: sdpa_kernel(SDPBackend.MATH),
        parametrize.cached,
        float64_by_default,
        SineForTanh,
        GrowingTanh,
    ],
)
def test_a_context_around_the_forward_pass_holds_for_the_recomputation(context):
    def loss_of(model, batch):
        with context():
            return models.classify_images(model, batch)

    assert_recomputes_alike((*stack(Attending, 128)[:2], loss_of))


def test_output_in_a_rare_branch_of_an_installed_package_happens_once(tmp_path, capsys):
    source = tmp_path / "site-packages" / "outliers.py"
    source.parent.mkdir()
    source.write_text("def clip(x):\n    if len(x) < 128:\n        print('short')\n    return x\n")
    package = {"__name__": "outliers", "__file__": str(source)}
    exec(compile(source.read_text(), source, "exec"), package)

    def loop(model, optimizer, batch, loss_of):
        model[1].action = package["clip"]
        train(model, optimizer, batch, loss_of)
        train(model, optimizer, {key: rows[:127] for key, rows in batch.items()}, loss_of, steps=1)

    assert_recomputes_alike(stack(Switchable, 128), loop)
    assert capsys.readouterr().out == "short\n" * 2


def test_a_graph_that_is_first_retained_late_allows_a_second_backward_pass():
    def loop(model, optimizer, batch, loss_of):
        train(model, optimizer, batch, loss_of, steps=2)
        loss = loss_of(model, on_device(batch))
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()

    prepare = forcing(Keeping.selective)
    assert_trains_alike(stack(samples=128), "min", loop=loop, prepare=prepare)
    assert prepare.used


def test_a_block_that_starts_to_write_its_input_is_no_longer_recomputed():
    assert_recomputes_alike(stack(Switchable, 128), switch_to(lambda x: x.mul_(0.5)))
