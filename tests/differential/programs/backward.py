"""Custom functions, kernels that write through pointers, hooks, and gradients in the forward."""

import ctypes

import numpy as np
import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from differential.parts import (
    CLASSES,
    HIDDEN,
    Net,
    Tagger,
    classifier,
    classify,
    padded,
    sentences,
    tag,
)
from differential.program import Job, program

with_grad = program(needs_grad=True)


def _raw(tensor):
    """The memory of a contiguous tensor, as a compiled kernel would get it."""
    words = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
    return np.frombuffer(words).reshape(tensor.shape)


def _with_backward(change):
    """The identity, whose gradient passes through `change`."""

    class Changed(Function):
        @staticmethod
        def forward(_, x):
            return x.view_as(x)

        @staticmethod
        def backward(_, gradient):
            return change(gradient)

    return Changed.apply


def _on_logits(change, **fields):
    net = Net()
    return Job(net, lambda batch: F.cross_entropy(change(net(batch)), batch["y"]), **fields)


def _hooked(hook, **fields):
    def change(logits):
        logits.register_hook(hook)
        return logits

    return _on_logits(change, **fields)


class _Sine(Function):
    """It fills `torch.empty` through the pointer."""

    @staticmethod
    def forward(context, x):
        x = x.contiguous()
        result = torch.empty(x.shape)
        np.sin(_raw(x), out=_raw(result))
        context.save_for_backward(x)
        return result

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


@program
def pointer_kernel_for_each_element():
    return Job(*classifier(Net(_Sine.apply)))


@program
def pointer_kernel_after_coupled_samples():
    return _on_logits(lambda logits: _Sine.apply(logits + 0.2 * logits.cumsum(0)))


@program
def pointer_kernel_that_centres_the_batch():
    def centred(x):
        x = x.contiguous()
        result = torch.empty_like(x)
        _raw(result)[...] = _raw(x) - _raw(x).mean(0)
        return result

    class Centre(Function):
        forward = backward = staticmethod(lambda _, x: centred(x))

    return _on_logits(Centre.apply)


@program
def pointer_kernel_that_reduces_the_loss():
    class WeightedMean(Function):
        @staticmethod
        def forward(context, each, weight):
            total = torch.zeros(1)
            _raw(total)[0] = np.average(_raw(each), weights=_raw(weight))
            context.save_for_backward(weight)
            return total.sum()

        @staticmethod
        def backward(context, gradient):
            (weight,) = context.saved_tensors
            return gradient * weight / weight.sum(), None

    net = Net()
    return Job(net, lambda b: WeightedMean.apply(classify(net, b, reduction="none"), b["weight"]))


@program
def pointer_kernel_overwrites_a_result():
    net = Net()

    def loss(batch):
        weight = batch["weight"] * 1
        _raw(weight)[...] /= _raw(weight).max()
        return (classify(net, batch, reduction="none") * weight).mean()

    return Job(net, loss)


@program
def pointer_kernel_counts_in_an_outside_tensor():
    calls = torch.zeros(1)
    counter = ctypes.c_double.from_address(calls.data_ptr())

    def count(logits):
        counter.value += 1
        return logits

    return _on_logits(count, observe=lambda: calls)


@program
def numpy_fills_an_empty_tensor():
    net = Net()

    def loss(batch):
        ranks = torch.empty(len(batch["y"]))
        ranks.numpy()[:] = batch["weight"].numpy().argsort().argsort()
        return (classify(net, batch, reduction="none") * ranks / 8).mean()

    return Job(net, loss)


@program
def round_trip_through_dlpack():
    net = Net()

    def loss(batch):
        weight = np.from_dlpack(batch["weight"])
        weight = torch.from_dlpack(weight / weight.mean())
        return (classify(net, batch, reduction="none") * weight).mean()

    return Job(net, loss)


@torch.library.custom_op("differential::subtract_mean", mutates_args=())
def _subtract_mean(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


_subtract_mean.register_fake(lambda x: torch.empty_like(x))
_subtract_mean.register_autograd(lambda _, gradient: _subtract_mean(gradient))


@program
def custom_operator_that_couples_samples():
    return _on_logits(_subtract_mean)


@program
def gradient_reversal():
    return Job(*classifier(Net(_with_backward(lambda gradient: -0.5 * gradient))))


@program
def backward_that_clamps():
    """The clamp sees the factor that the loss's mean puts on each sample."""
    return _on_logits(_with_backward(lambda gradient: gradient.clamp(-0.02, 0.02)))


@program
def backward_that_centres_over_samples():
    return _on_logits(_with_backward(lambda gradient: gradient - gradient.mean(0)))


@program
def backward_that_counts():
    rows = []

    def note(gradient):
        rows.append(len(gradient))
        return gradient

    return Job(*classifier(Net(_with_backward(note))), observe=lambda: rows)


@program
def backward_that_prints():
    def show(gradient):
        print("backward through", len(gradient))
        return gradient

    return _on_logits(_with_backward(show))


@program
def backward_that_adds_shared_noise():
    return _on_logits(_with_backward(lambda gradient: gradient * torch.rand(CLASSES)))


@program
def backward_that_ignores_its_gradient():
    """As fused losses do, which take themselves for the last operation."""

    class Fused(Function):
        @staticmethod
        def forward(context, logits, target):
            context.gradient = 2 * (logits - target) / logits.numel()
            return (logits - target).square().mean()

        @staticmethod
        def backward(context, _):
            return context.gradient, None

    net = Net()
    return Job(net, lambda batch: Fused.apply(net(batch), batch["target"]))


@program
def auxiliary_gradient_injected_in_backward():
    return _on_logits(_with_backward(lambda gradient: gradient + 0.01))


@with_grad
def hook_that_clips_the_norm():
    return _hooked(lambda gradient: gradient * (0.15 / gradient.norm()).clamp(max=1))


@with_grad
def hook_that_takes_signs():
    return _hooked(lambda gradient: 0.01 * gradient.sign())


@with_grad
def hook_that_keeps_gradients():
    kept = []
    return _hooked(kept.append, observe=lambda: kept)


@with_grad
def retained_gradient_of_an_activation():
    kept = {}

    def retain(logits):
        logits.retain_grad()
        kept["logits"] = logits
        return logits

    return _on_logits(retain, observe=lambda: kept["logits"].grad)


@with_grad
def gradient_of_the_inputs():
    batches = padded()
    for batch in batches:
        batch["x"].requires_grad_()
    return Job(*classifier(Net()), batches, lambda: [batch["x"].grad for batch in batches])


@program
def full_backward_hook_on_a_layer():
    net, norms = Net(), []
    net.head.register_full_backward_hook(lambda _, __, outputs: norms.append(outputs[0].norm()))
    return Job(*classifier(net), observe=lambda: norms)


@program
def backward_pre_hook_that_rescales():
    net = Net()
    net.blocks[1].register_full_backward_pre_hook(lambda _, g: (0.002 * g[0] / g[0].std(),))
    return Job(*classifier(net))


@program
def parameter_hook_that_clamps():
    net = Net()
    for weight in net.parameters():
        weight.register_hook(lambda gradient: gradient.clamp(-0.004, 0.004))
    return Job(*classifier(net))


@program
def parameter_hook_that_records():
    net, norms = Net(), []
    net.blocks[2].up.weight.register_hook(lambda gradient: norms.append(gradient.norm()))
    return Job(*classifier(net), observe=lambda: norms)


@program
def hook_after_accumulation():
    net, norms = Net(), []

    def hook(weight):
        norms.append(weight.grad.norm())
        weight.grad.mul_(0.5)

    net.blocks[0].down.weight.register_post_accumulate_grad_hook(hook)
    return Job(*classifier(net), observe=lambda: norms)


@with_grad
def parameter_hook_registered_at_each_call():
    net = Net()

    def loss(batch):
        net.head.weight.register_hook(lambda gradient: 0.8 * gradient)
        return classify(net, batch)

    return Job(net, loss)


@with_grad
def gradient_penalty():
    net = Net()

    def loss(batch):
        x = batch["x"].detach().requires_grad_()
        scores = net(batch | {"x": x})[:, 0]
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return scores.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()

    return Job(net, loss, padded(length=16))


@with_grad
def penalty_on_the_gradient_of_weights():
    net = Net()

    def loss(batch):
        value = classify(net, batch)
        (slope,) = torch.autograd.grad(value, net.head.weight, create_graph=True)
        return value + slope.square().sum()

    return Job(net, loss)


@with_grad
def adversarial_step_on_the_inputs():
    net = Net()

    def loss(batch):
        x = batch["x"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(classify(net, batch | {"x": x}), x)
        return classify(net, batch | {"x": batch["x"] + 30 * slope})

    return Job(net, loss)


@with_grad
def backward_called_inside_the_function():
    net = Net()

    def loss(batch):
        F.mse_loss(net(batch), batch["target"]).backward()
        return classify(net, batch)

    return Job(net, loss)


@program
def own_checkpoint_around_a_counter():
    calls = []

    def act(x):
        calls.append(len(x))
        return x.tanh().sin()

    net = Net(lambda x: checkpoint(act, x, use_reentrant=False))
    return Job(*classifier(net), observe=lambda: calls)


@program
def own_reentrant_checkpoint():
    inner = nn.Sequential(nn.LayerNorm(HIDDEN), nn.GELU())
    net = Net(lambda x: checkpoint(inner, x, use_reentrant=True))
    net.inner = inner
    return Job(*classifier(net))


@program
def own_hooks_on_saved_tensors():
    """They round what is saved, so the gradients show whether they ran."""
    net = Net()

    def loss(batch):
        pack, unpack = lambda x: (x.dtype, x.detach().float()), lambda kept: kept[1].to(kept[0])
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            logits = net(batch)
        return F.cross_entropy(logits - logits.mean(0), batch["y"])

    return Job(net, loss)


@program(without=("trainer",))  # its clipping takes no sparse gradients
def sparse_gradients():
    net = Tagger(sparse=True)
    return Job(net, lambda batch: tag(net(batch), batch), sentences())
