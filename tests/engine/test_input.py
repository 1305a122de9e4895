"""Bad input gets a clear error and changes nothing; input as people type it is understood."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn, optim

import vramgov
from support.processes import (
    also_on_card,
)
from support.training import assert_match, at_most, classify, mlp, sgd, table

pytestmark = also_on_card

GIB = 1 << 30


@pytest.mark.parametrize(
    "text", ["8G", "8 GiB", "8gb", " 8 gib\r\n", "8192M", "8.0Gi", 8 * GIB, 8.0 * GIB]
)
def test_ways_to_write_a_size(text):
    with vramgov.Governor(mlp(2, 2), budget=text) as governor:
        assert governor.budget == 8 * GIB


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        ("8 GiBs", 'unknown unit "GiBs"'),
        (-1, "negative"),
        ("-8G", "negative"),
        ("1,5G", "comma"),
        ("", "number"),
        (8, "only 8 bytes"),
        (0.5, "unit"),
        (0, "only 0 bytes"),
        (float("nan"), "number"),
        ("1e30G", "too large"),
        (True, "number or text"),
    ],
)
def test_bad_budgets(budget, cause):
    with pytest.raises(vramgov.InvalidInput, match=cause):
        vramgov.Governor(mlp(2, 2), budget=budget)
    with vramgov.Governor(mlp(2, 2), budget="2G") as governor:
        with pytest.raises(ValueError, match=cause):
            governor.budget = budget
        assert governor.budget == 2 * GIB


@pytest.mark.parametrize(
    ("clamps", "cause"),
    [
        ({"min_micro_batch": 0}, "at least 1"),
        ({"min_micro_batch": 4, "max_micro_batch": 2}, "below"),
        ({"min_micro_batch": "1k", "max_micro_batch": "1023"}, "below"),
        ({"max_micro_batch": "many"}, "max_micro_batch"),
        ({"max_micro_batch": 2.5}, "whole number"),
        ({"keep_free": "lots"}, "keep_free"),
        ({"max_wait": "1 fortnight"}, "unknown unit"),
    ],
)
def test_bad_policies(clamps, cause):
    with pytest.raises(vramgov.InvalidInput, match=cause):
        vramgov.Policy(**clamps)


def test_bad_arguments():
    model = mlp(2, 2)
    optimizer = sgd(model)
    for arguments, options, cause in [
        ((model, sgd(mlp(2, 2))), {}, "optimizer's 2 parameters"),
        ((optimizer, model), {}, "nn.Module"),
        ((nn.Linear(2, 2, device="meta"),), {}, "meta"),
        ((model, optimizer), {"scheduler": optim.lr_scheduler.StepLR(sgd(model), 1)}, "another"),
        (
            (model, optimizer),
            {"scheduler": optim.lr_scheduler.ReduceLROnPlateau(optimizer)},
            "metric",
        ),
        ((model, optimizer), {"max_grad_norm": -1}, "positive"),
        ((model, optimizer), {"split": "sometimes"}, "split must be"),
        ((model, optimizer), {"policy": {}}, "Policy"),
        ((model, optimizer), {"device": "gpu"}, "device"),
    ]:
        with pytest.raises(vramgov.InvalidInput, match=cause):
            vramgov.Governor(*arguments, **options)


def holding_itself():
    batch = {}
    batch["self"] = batch
    return batch


BAD_STEPS = {
    "no rows": (lambda: table(0), classify, "empty"),
    "no keys": (dict, classify, "empty"),
    "no items": (list, classify, "empty"),
    "none": (lambda: None, classify, "empty"),
    "cycle": (holding_itself, classify, "holds itself"),
    "vector": (table, lambda m, b: m(b["x"]).sum(1), r"scalar.*shape \(\d+,\)"),
    "float": (table, lambda m, b: classify(m, b).item(), "float"),
    "no loss": (table, lambda m, b: (m(b["x"]), None)[1], "labels"),
    "detached": (table, lambda m, b: classify(m, b).detach(), "trainable"),
}


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize("name", BAD_STEPS)
def test_bad_steps_leave_model_and_optimizer_untouched(name, size):
    make_batch, loss_of, cause = BAD_STEPS[name]
    model = nn.Sequential(mlp(6, 5), nn.utils.parametrizations.spectral_norm(mlp(5, 5)[0]))
    optimizer = optim.Adam(model.parameters())
    before = copy.deepcopy(model.state_dict())
    with vramgov.Governor(model, optimizer, policy=at_most(size)) as governor:
        with pytest.raises(vramgov.InvalidInput, match=cause):
            governor.step(make_batch(), lambda b: loss_of(model, b))
        assert governor.steps == 0
    assert_match(model.state_dict().values(), before.values(), 1e-30)
    assert not optimizer.state
    assert all(weight.grad is None for weight in model.parameters())


def test_misuse():
    model = mlp(6, 5)
    with vramgov.Governor(model) as governor, pytest.raises(vramgov.Error, match="no optimizer"):
        governor.step(table(), model)
    with (
        vramgov.Governor(
            model, sgd(model), split=lambda batch, size: [batch] * 4, policy=at_most(2)
        ) as governor,
        pytest.raises(vramgov.Error, match="must cut the 4 samples"),
    ):
        governor.step(table(), lambda b: classify(model, b))
    with vramgov.Governor(model, sgd(model)) as governor:
        with pytest.raises(vramgov.Error, match="function of the batch"):
            governor.step(table(), torch.ones(()))
        with pytest.raises(vramgov.Error, match="one is running"):
            governor.step(table(), lambda b: governor.map(b, model))
    with pytest.raises(vramgov.Error, match="closed"):
        governor.map(table(), model)


def test_importing_the_package_imports_no_torch():
    code = "import sys, vramgov; vramgov.Policy(keep_free='1G'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
