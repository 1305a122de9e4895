"""Code outside the model cannot tell that weights are offloaded."""

import copy
import io
import itertools

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import vramgov
from support.offloading import as_on_a_gpu, offloaded_and_plain, train  # noqa: F401
from support.processes import also_on_card, on_card
from support.training import DEVICE, HAS_VALUES, assert_match, held_bytes
from vramgov import _memory, dryrun

pytestmark = [also_on_card, pytest.mark.usefixtures("as_on_a_gpu")]


def ema_by_hand(model, optimizer, loss):
    shadows = [weight.detach().clone() for weight in model.parameters()]
    resident = [torch.zeros_like(weight) for weight in model.parameters()]
    for _ in range(2):
        train(model, optimizer, loss)
        for shadow, other, weight in zip(shadows, resident, model.parameters(), strict=True):
            shadow.sub_(0.1 * (shadow - weight.detach()))
            other.data.mul_(0.9).add_(weight.data, alpha=0.1)
        torch._foreach_lerp_(resident, [weight.detach() for weight in model.parameters()], 0.5)
    return shadows + resident


def averaged_model(model, optimizer, loss):
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for _ in range(3):
        train(model, optimizer, loss)
        averaged.update_parameters(model)
    return [*averaged.parameters()]


def ema_of_diffusers(model, optimizer, loss):
    utilities = pytest.importorskip("diffusers.training_utils")
    results = []
    for foreach in False, True:
        ema = utilities.EMAModel(model.parameters(), decay=0.5, foreach=foreach)
        ema.to(DEVICE)
        for _ in range(2):
            train(model, optimizer, loss)
            ema.step(model.parameters())
        ema.store(model.parameters())
        ema.copy_to(model.parameters())
        results += [loss(model).detach(), *ema.shadow_params]
        ema.restore(model.parameters())
    return results


def swapping_data(model, optimizer, loss):
    backups = [weight.data.clone() for weight in model.parameters()]
    train(model, optimizer, loss)
    trained = [weight.data for weight in model.parameters()]
    losses = []
    for values in backups, [tensor * 2 for tensor in backups], trained:
        for weight, value in zip(model.parameters(), values, strict=True):
            weight.data = value
        losses.append(loss(model).detach())
    return losses


def clipping(model, optimizer, loss):
    results = []
    for foreach, order in itertools.product((None, True, False), (2, 1, "inf")):
        loss(model).backward()
        for limit in 1e9, 1e-3:
            results += [nn.utils.clip_grad_norm_(model.parameters(), limit, order, foreach=foreach)]
        nn.utils.clip_grad_value_(model.parameters(), 1e-6, foreach=foreach)
        optimizer.step()
        optimizer.zero_grad(set_to_none=foreach is None)
    return results


def scaling(model, optimizer, loss):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
    for step in range(3):
        scaler.scale(loss(model)).backward()
        if step == 1 and HAS_VALUES:
            next(model.parameters()).grad[0, 0] = float("inf")
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [torch.tensor(scaler.get_scale())]


def penalty(model, optimizer, loss):
    total = loss(model) + sum(
        weight.pow(2).sum() + weight.t().norm() for weight in model.parameters()
    )
    total.backward()
    return [total.detach(), *(weight.grad for weight in model.parameters())]


def gradients_by_name(model, optimizer, loss):
    gradients = torch.autograd.grad(loss(model), [*model.parameters()])
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        weight.grad = gradient * torch.full_like(weight, 3)
    optimizer.step()
    return gradients


def hooks(model, optimizer, loss):
    seen = []
    for weight in model.parameters():
        mask = weight.new_ones(weight.shape).cumsum(0)
        weight.register_hook(lambda gradient, mask=mask: gradient * mask)
        weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.sum()))
    train(model, optimizer, loss)
    return sorted(seen, key=lambda tensor: (tensor.shape, float(tensor.sum())))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(inputs)
        return inputs @ weight

    @staticmethod
    def backward(context, gradient):
        return None, context.saved_tensors[0].t() @ gradient


def own_function(model, optimizer, loss):
    weight = next(model.parameters())
    Product.apply(weight.new_ones(2, len(weight)), weight).sum().backward()
    return [weight.grad]


@torch.no_grad()
def writing(model, optimizer, loss):
    weight = next(model.parameters())
    rows = torch.tensor([1, 3], device=DEVICE)
    torch.manual_seed(0)
    nn.init.normal_(weight)
    weight[rows] = 0
    weight[5, 2:].neg_()
    weight.view(-1)[::7] += weight.new_ones(())
    torch.tanh(weight, out=weight)
    weight.masked_fill_(weight < -0.5, 1)
    with torch.inference_mode():
        weight.T.sigmoid_()
    return [weight[rows], loss(model)]


def saving_and_loading(model, optimizer, loss):
    train(model, optimizer, loss)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    stored = safetensors.torch.save(model.state_dict())
    copied = copy.deepcopy(model.state_dict())
    train(model, optimizer, loss)
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    moments = [entry["exp_avg"].clone() for entry in optimizer.state.values()]
    return [*map(safetensors.torch.load(stored).get, copied), *copied.values(), *moments]


def converting(model, optimizer, loss):
    weight = next(model.parameters())
    assert model.to(DEVICE) is model and weight.to(weight.device) is weight
    assert weight.double() is weight and weight.type() == weight.new_empty(0).type()
    assert repr(weight).startswith("Parameter containing") and "grad_fn" not in repr(weight)
    rebuilt = type(weight)(weight.detach() * 2, requires_grad=False)
    assert type(rebuilt) is nn.Parameter and isinstance(copy.deepcopy(weight), nn.Parameter)
    made = weight.cpu(), weight.float(), weight.to(copy=True), torch.ones(2).to(weight), rebuilt
    return [tensor.detach().clone() for tensor in made]


def another_optimizer(model, optimizer, loss):
    for options in {"foreach": True}, {"foreach": False}, {"fused": True}:
        train(model, torch.optim.Adam(model.parameters(), **options), loss)
    return [loss(model).detach()]


@pytest.mark.parametrize(
    "program",
    [
        *(ema_by_hand, averaged_model, ema_of_diffusers, swapping_data, clipping, scaling, penalty),
        *(gradients_by_name, hooks, own_function, writing, saving_and_loading, converting),
        another_optimizer,
    ],
)
def test_a_program_gets_the_same_tensors_on_the_same_devices(program):
    outcomes = []
    for model, optimizer, loss in offloaded_and_plain():
        results = program(model, optimizer, loss)
        train(model, optimizer, loss)
        outcomes.append([*results, *model.parameters()])
    assert [it.device for it in outcomes[0]] == [it.device for it in outcomes[1]]
    for ours, plain in zip(*outcomes, strict=True):
        assert_match([ours, torch.ones(1)], [plain, torch.ones(1)])


def test_after_unwrap_nothing_is_left_of_it():
    model, optimizer, loss = next(runs := offloaded_and_plain())
    state = model.state_dict()
    best = {name: value.clone() for name, value in state.items()}
    loss(model).backward()
    vramgov.unwrap(model)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    moments = [entry["exp_avg"] for entry in optimizer.state.values()]
    gradients = [weight.grad for weight in model.parameters()]
    assert {*map(type, [*state.values(), *gradients, *moments])} == {torch.Tensor}
    for name, weight in model.named_parameters():  # copies stay in host memory, and still work
        weight.data = best[name]
    train(model, optimizer, loss)
    runs.close()


@on_card()
def test_clipping_scaling_and_loading_move_no_weight_and_a_penalty_keeps_none():
    model, optimizer, loss = next(runs := offloaded_and_plain(width=512))
    size_bytes = model[0][0].weight.nbytes
    scaler, state = torch.amp.GradScaler(), copy.deepcopy(optimizer.state_dict())
    scaler.scale(loss(model)).backward()
    before, before_bytes = dryrun.counters(), held_bytes()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.zero_grad(set_to_none=False)
    optimizer.load_state_dict(state)
    model.cuda()
    assert dryrun.counters().to_device_bytes - before.to_device_bytes < size_bytes
    memory = _memory.attach(torch.device(DEVICE))
    memory.restart_peak()
    sum(weight.pow(2).sum() for weight in model.parameters()).backward()
    assert (
        memory.usage().peak_bytes + memory.supply().overhead_bytes < before_bytes + 6 * size_bytes
    )
    assert dryrun.counters().races == before.races
    runs.close()
