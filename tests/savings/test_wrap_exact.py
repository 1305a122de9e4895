"""`vramgov.wrap` trains as a plain loop does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vramgov
from support import savings_models as models
from support.processes import (
    also_on_card,
)
from support.savings_models import (
    Block,
    adamw,
    assert_trains_alike,
    forcing,
    stack,
    train,
    wrapped,
)
from support.training import DEVICE, assert_match, needs_values, on_device, relative_error
from vramgov._core import Home, Keeping
from vramgov._savings.executor import executor_of

pytestmark = also_on_card

SAVINGS = [
    (Keeping.recompute_from_lower, Home.streamed),
    (Keeping.offload, Home.streamed),
    (Keeping.selective, Home.lower),
    (Keeping.recompute, Home.device),
]


@pytest.mark.parametrize(
    ("make", "keeping", "home"),
    [
        *(
            (make, *saving)
            for make in (models.gpt2, models.resnet, models.unet)
            for saving in SAVINGS
        ),
        *((make, *SAVINGS[0]) for make in (models.bert, models.gemma, models.t5)),
    ],
)
def test_each_saving_trains_like_a_plain_loop(make, keeping, home):
    prepare = forcing(keeping, home)
    assert_trains_alike(make(), "min", prepare=prepare)
    assert prepare.used or keeping is Keeping.selective


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda m: torch.optim.AdamW(m.parameters(), amsgrad=True, foreach=True),
        lambda m: torch.optim.Adam(
            [{"params": m[0].parameters(), "lr": 0.01}, {"params": m[1:].parameters()}], fused=True
        ),
        lambda m: torch.optim.NAdam(m.parameters()),
        lambda m: torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.1),
        lambda m: torch.optim.RMSprop(m.parameters(), 1e-4, momentum=0.9, centered=True),
        lambda m: torch.optim.Adafactor(m.parameters()),
        lambda m: type("Own", (torch.optim.Adam,), {})(m.parameters()),
    ],
)
def test_the_users_optimizer_with_accumulation_clipping_a_scaler_and_a_schedule(make_optimizer):
    def loop(model, optimizer, batch, loss_of):
        torch.manual_seed(1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        scaler, seen = torch.amp.GradScaler(DEVICE, 4.0), []
        optimizer.register_step_pre_hook(
            lambda stepping, *_: seen.append(len(stepping.param_groups[0]["params"]))
        )
        for step in range(4):
            for _ in range(2):
                scaler.scale(loss_of(model, on_device(batch))).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert all(seen)

    # Its weights are cut into slices.
    model = nn.Sequential(nn.Linear(128, 4096), nn.Linear(4096, 128), Block(), nn.Linear(128, 10))
    assert_trains_alike((model, *stack(samples=32)[1:]), "min", make_optimizer, loop)


def test_a_closure_and_autocast():
    def loop(model, optimizer, batch, loss_of):
        def closure():
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = loss_of(model, on_device(batch))
            loss.backward()
            return loss

        torch.manual_seed(1)
        assert all(optimizer.step(closure).ndim == 0 for _ in range(3))

    prepare = forcing(Keeping.recompute, Home.streamed)
    model = nn.Sequential(Block(), Block(), nn.Linear(128, 1024))
    assert_trains_alike(
        (model, *stack(samples=128)[1:]), "min", loop=loop, prepare=prepare, tolerance=1e-3
    )


@needs_values
@pytest.mark.parametrize("classes", [512, 2048])
def test_under_autocast_only_a_chunked_loss_rounds_otherwise_and_no_worse(classes):
    def gradients_of(model, inputs):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):  # which leaves float64 alone
            loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        return [weight.grad.clone() for weight in model.parameters()]

    model = nn.Sequential(Block(), Block(), nn.Linear(128, classes)).to(DEVICE).eval()
    inputs, targets = on_device([torch.randn(256, 128), torch.randint(classes, (256,))])
    exact = gradients_of(copy.deepcopy(model).double(), inputs.double())
    plain = gradients_of(model, inputs)
    with wrapped((model, {}, None)):
        forcing(Keeping.recompute, Home.streamed, is_eager=True)(model)
        steps = [gradients_of(model, inputs) for _ in range(2)]
        assert bool(executor_of(model).choices.chunked) == (classes == 2048)
    for ours in steps:
        assert 1e-3 < relative_error(ours, exact) < 1.05 * relative_error(plain, exact)
        assert classes == 2048 or relative_error(ours, plain) < 1e-6


def test_a_model_that_calls_none_of_its_parts():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(128, 128) / 11 for _ in range(4))

        def forward(self, x):
            for weight in self.weights:
                x = F.gelu(x @ weight)
            return x

    assert assert_trains_alike((Flat(), *stack()[1:]), "min").savings


def test_two_forward_passes_shared_blocks_and_a_weight_used_elsewhere():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block()])
            self.table = nn.Embedding(512, 128)

        def forward(self, x):
            for block in [*self.blocks] * 2:
                x = block(x)
            return x @ self.table.weight.T

    def loss_of(model, batch):
        return (model(batch["x"]) * model(batch["x"].flip(0))).mean() / 1000

    prepare = forcing(Keeping.recompute, Home.streamed)
    assert_trains_alike((Twice(), stack()[1], loss_of), "min", prepare=prepare)


def test_an_adapter_on_a_frozen_model_with_no_optimizer_given():
    import peft

    model, batch, loss_of = models.gemma()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False)).to(DEVICE)
    twin = copy.deepcopy(model)
    vramgov.wrap(model, budget="min")
    forcing(Keeping.recompute, Home.streamed)(model)
    for net in (model, twin):
        train(net, adamw(net), batch, loss_of)
    assert "stream weights" in str(vramgov.plan_of(model))
    assert Keeping.recompute in executor_of(model).choices.keeping.values()
    assert_match(vramgov.unwrap(model).parameters(), twin.parameters(), 1e-5)


def test_a_model_that_checkpoints_itself():
    model, batch, loss_of = models.gpt2()
    model.gradient_checkpointing_enable()
    assert_trains_alike((model, batch, loss_of), "min")
