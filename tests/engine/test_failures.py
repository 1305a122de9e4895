"""A failed try leaves no trace; what is not about memory is not retried."""

import copy
import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import vramgov
from support.processes import (
    also_on_card,
)
from support.training import (
    DEVICE,
    assert_match,
    at_most,
    classify,
    gradients,
    mlp,
    needs_values,
    on_device,
    padded_tokens,
    sgd,
    table,
)
from support.unseen import Unseen

pytestmark = also_on_card


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")


class FailAt(TorchDispatchMode):
    """Fails the nth operator before the optimizer's step."""

    def __init__(self, nth, optimizer):
        super().__init__()
        self.left, self.fired = nth, False
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "left", -1))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= func.namespace == "aten"
        if self.left == 0 and not self.fired:
            self.fired = True
            raise out_of_memory()
        return func(*args, **kwargs or {})


class Counting(nn.Module):
    """Changes one buffer in place and rebinds another."""

    def __init__(self, norm):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 6), norm, nn.Linear(6, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("decay", torch.ones(()))

    def forward(self, batch):
        self.calls += 1
        self.decay = self.decay * 0.9
        hidden = self.norm(self.embed(batch["input_ids"]).flatten(0, 1)) * self.decay
        return F.cross_entropy(self.head(hidden), batch["labels"].flatten())


@pytest.mark.parametrize(
    ("norm", "size", "warm"),
    [
        (nn.LayerNorm, None, False),
        (nn.LayerNorm, 2, True),
        (nn.LayerNorm, 2, False),
        (nn.BatchNorm1d, None, False),
    ],
)
def test_a_failure_at_every_operator_in_turn(norm, size, warm):
    start = Counting(norm(6)).double().to(DEVICE)
    batch = padded_tokens([4, 1, 0, 3], 4)
    twin = copy.deepcopy(start)
    twin_optimizer = optim.AdamW(twin.parameters())
    for _ in range(1 + warm):
        twin_optimizer.zero_grad()
        twin(on_device(batch)).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        twin_optimizer.step()

    retried = 0
    for nth in itertools.count(1, 1 if warm or size is None else 5):
        model = copy.deepcopy(start)
        optimizer = optim.AdamW(model.parameters())
        with vramgov.Governor(
            model, optimizer, policy=at_most(size), max_grad_norm=0.5
        ) as governor:
            if warm:
                governor.step(batch, model)
            with FailAt(nth, optimizer) as failure:
                result = governor.step(batch, model)
        if not failure.fired:
            break
        retried += result.retries
        assert sum(result.pieces) == 4
        assert_match(gradients(model), gradients(twin))
        assert_match(model.state_dict().values(), twin.state_dict().values())
    assert retried > 20


@needs_values
def test_a_failed_try_draws_no_random_numbers():
    def run(fail):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout()).double().to(DEVICE)
        model.noise = torch.Generator().manual_seed(1)
        failures = Unseen(*[out_of_memory()] * fail)

        def loss_of(batch):
            noise = (
                random.random() + np.random.rand() + torch.rand((), generator=model.noise).item()
            )
            loss = classify(model, batch) * noise
            if failures:
                raise failures.pop()
            return loss

        with vramgov.Governor(model, sgd(model)) as governor:
            assert governor.step(table(), loss_of).retries == fail
        return [*model.state_dict().values(), torch.rand(3), torch.rand(3, device=DEVICE)]

    assert all(map(torch.equal, run(fail=0), run(fail=1)))


def test_activations_are_dead_before_the_retry_without_the_collector():
    model, held, alive = mlp(6, 7, 5), Unseen(), Unseen()

    def loss_of(batch):
        alive.append(any(reference() is not None for reference in held))
        logits = model(batch["x"])
        if not held:
            held.append(weakref.ref(logits))
            error = RuntimeError("in a layer")  # kept in a local, this makes a cycle
            raise error from out_of_memory()
        return F.cross_entropy(logits, batch["y"])

    gc.disable()
    try:
        with vramgov.Governor(model, sgd(model)) as governor:
            assert governor.step(table(), loss_of).retries == 1
    finally:
        gc.enable()
    assert not any(alive)


def caused_by(cause):
    error = ValueError("the layer failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "make",
    [
        out_of_memory,
        lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
        lambda: RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
        lambda: RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        lambda: torch.AcceleratorError("CUDA error: out of memory"),
        lambda: caused_by(torch.AcceleratorError("CUDA error: out of memory")),
    ],
)
def test_every_spelling_of_out_of_memory_is_retried_and_the_size_settles(make):
    model = mlp(6, 7, 5)

    def loss_of(batch):
        if len(batch["y"]) > 5:
            raise make()
        return classify(model, batch)

    with vramgov.Governor(model, sgd(model)) as governor:
        results = [governor.step(table(32), loss_of) for _ in range(30)]
    assert results[0].retries == 3
    assert max(results[-1].pieces) == 5
    assert sum(result.retries for result in results[4:]) <= 2


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: device-side assert triggered"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("mat1 and mat2 shapes cannot be multiplied (3x4 and 6x7)"),
        KeyboardInterrupt(),
    ],
)
def test_other_errors_are_raised_unchanged_after_one_try(error):
    model, calls = nn.BatchNorm1d(6).double().to(DEVICE), Unseen()
    before = copy.deepcopy(model.state_dict())

    def loss_of(batch):
        calls.append(model(batch["x"]))
        raise error

    with vramgov.Governor(model, sgd(model)) as governor:
        with pytest.raises(type(error)) as raised:
            governor.step(table(), loss_of)
        assert raised.value is error
        assert (len(calls), governor.steps) == (1, 0)
        assert_match(model.state_dict().values(), before.values(), 1e-30)
        governor.step(table(), lambda b: model(b["x"]).sum())


@pytest.mark.parametrize(("most", "split"), [(2, "auto"), (1, "always")])
def test_the_check_makes_do_with_little_room(most, split):
    def loss_of(model, batch):
        if model is not twin and len(batch["y"]) > most:
            raise out_of_memory()
        return classify(model, batch)

    model, batch = mlp(6, 7, 5), table(8)
    twin = copy.deepcopy(model)
    loss_of(twin, on_device(batch)).backward()
    with vramgov.Governor(model, sgd(model), split=split) as governor:
        assert max(governor.step(batch, lambda b: loss_of(model, b)).pieces) == most
    assert_match(gradients(model), gradients(twin))


def test_one_failure_does_not_keep_the_run_slow():
    model, failures = mlp(6, 7, 5), Unseen(out_of_memory())

    def loss_of(batch):
        if failures:
            raise failures.pop()
        return classify(model, batch)

    with vramgov.Governor(model, sgd(model)) as governor:
        counts = [len(governor.step(table(32), loss_of).pieces) for _ in range(10)]
    assert counts[0] > 1
    assert counts[-1] == 1


def test_when_even_one_sample_always_fails_the_error_comes_after_few_tries():
    model, calls = mlp(6, 7, 5), Unseen()

    def loss_of(batch):
        if type(batch["y"]) is torch.Tensor:  # and not a trace's stand-in
            calls.append(len(batch["y"]))
        raise out_of_memory()

    with vramgov.Governor(model, sgd(model)) as governor, pytest.raises(vramgov.DoesNotFit):
        governor.step(table(32), loss_of)
    assert len(calls) <= 11  # the last with every saving


def test_a_half_done_update_is_never_continued():
    class Failing(optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(1)
            raise out_of_memory()

    model = mlp(6, 5)
    expected = model[0].weight + 1
    with vramgov.Governor(model, Failing(model.parameters())) as governor:
        for _ in range(2):
            with pytest.raises(vramgov.HalfUpdated, match="Do not save"):
                governor.step(table(), lambda b: classify(model, b))
        assert governor.steps == 0
    assert_match([model[0].weight], [expected], 1e-30)
