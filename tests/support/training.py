"""Shared by the tests that train. They run on the CPU; on a real GPU under VRAMGOV_TEST_GPU=real;
and on the dry-run GPU if they are marked `also_on_card`, where values are not compared."""

import copy
import itertools

import pytest
import torch
from torch import nn

import vramgov
from support.gpu import REAL_GPU
from vramgov import _memory, dryrun

HAS_VALUES = not dryrun.active()
DEVICE = "cuda" if REAL_GPU or not HAS_VALUES else "cpu"

needs_values = pytest.mark.needs_values
cpu_only = pytest.mark.cpu_only


def on_device(batch):
    if isinstance(batch, dict):
        return {key: on_device(value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(on_device, batch))
    return batch.to(DEVICE, copy=True) if isinstance(batch, torch.Tensor) else batch


def relative_error(actual, expected):
    def flat(tensors):
        return torch.cat(
            [tensor.detach().to_dense().double().flatten().cpu() for tensor in tensors]
        )

    actual, expected = flat(actual), flat(expected)
    return float((actual - expected).norm() / expected.norm())


def assert_match(actual, expected, tolerance=1e-9):
    actual, expected = list(actual), list(expected)
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]
    if HAS_VALUES:
        assert relative_error(actual, expected) < tolerance


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def at_most(samples, **clamps):
    return vramgov.Policy(max_micro_batch=samples, **clamps)


def plain_step(model, optimizer, batch, loss_of):
    optimizer.zero_grad()
    loss = loss_of(model, on_device(batch))
    loss.backward()
    optimizer.step()
    return loss.detach()


def train_both(model, batches, loss_of, tolerance=1e-9, make_optimizer=sgd, **options):
    """Trains `model` under a governor and a copy plainly, checks each step, and returns results."""
    model = model.to(DEVICE)
    twin = copy.deepcopy(model)
    twin_optimizer = make_optimizer(twin)
    results = []
    with vramgov.Governor(model, make_optimizer(model), **options) as governor:
        for batch in batches:
            expected = plain_step(twin, twin_optimizer, batch, loss_of)
            results.append(governor.step(batch, lambda piece: loss_of(model, piece)))
            assert_match([results[-1].loss], [expected], tolerance)
            assert_match(gradients(model), gradients(twin), tolerance)
    assert_match(model.parameters(), twin.parameters(), tolerance)
    return results


def held_bytes():
    """What a budget must cover before a step's own needs."""
    memory = _memory.attach(torch.device(DEVICE))
    return memory.usage().allocated_bytes + memory.supply().overhead_bytes


def limited_bytes():
    """What a limit counts now. On the CPU that is not the holes between earlier tests' tensors."""
    usage = _memory.attach(torch.device(DEVICE)).usage()
    return usage.allocated_bytes if DEVICE == "cpu" else usage.reserved_bytes


def mlp(*widths, dtype=torch.float64):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1]).to(DEVICE, dtype)


def table(samples=11, features=6, classes=5, dtype=torch.float64):
    return {
        "x": torch.randn(samples, features, dtype=dtype),
        "y": torch.randint(classes, (samples,)),
        "target": torch.rand(samples, classes, dtype=dtype),
        "weight": torch.rand(samples, dtype=dtype),
    }


def classify(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def padded_tokens(lengths, width, vocabulary=50):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, vocabulary, mask.shape) * mask
    return {
        "input_ids": tokens,
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }
