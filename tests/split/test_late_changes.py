"""A function that changes after many equal steps still trains as in plain PyTorch."""

from collections import Counter

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vramgov
from split.test_losses import CLASS_WEIGHTS, table
from support.processes import (
    also_on_card,
)
from support.training import DEVICE, at_most, mlp, train_both

pytestmark = also_on_card

SETTLED = 6
OTHER_WEIGHTS = CLASS_WEIGHTS.flip(0)


def run(loss_of, model=None):
    more = {"other": table()["y"], "u": torch.randn(11).double(), "v": torch.randn(11).double()}
    batches = [table() | more | {"step": step} for step in range(SETTLED + 2)]
    return train_both(model or mlp(6, 7, 5), batches, loss_of, policy=at_most(4))


def counted(each, mask):
    return (each * mask).sum() / mask.sum().clamp(min=1)


def each(logits, b):
    return F.cross_entropy(logits, b["y"], reduction="none")


def targets_from_views(logits, b, late):
    return F.cross_entropy(logits, (b["y"][:], b["other"][:])[late].long(), ignore_index=2)


CHANGES = {
    "ignored": lambda y, b, late: F.cross_entropy(y, b["y"], ignore_index=int(late)),
    "reduction": lambda y, b, late: F.cross_entropy(y, b["y"], reduction=("mean", "sum")[late]),
    "weights": lambda y, b, late: F.cross_entropy(y, b["y"], (CLASS_WEIGHTS, OTHER_WEIGHTS)[late]),
    "targets": lambda y, b, late: F.cross_entropy(y, b[("y", "other")[late]], ignore_index=2),
    "views": targets_from_views,
    "threshold": lambda y, b, late: counted(each(y, b), b["x"][:, 0] > 0.5 * late),
    "column": lambda y, b, late: counted(each(y, b), b["x"][:, int(late)] > 0),
    "wrapped number": lambda y, b, late: counted(each(y, b), b["x"][:, 0] + 0.5 * late > 0),
    "scale": lambda y, b, late: counted(
        each(y, b), F.interpolate(b["x"][:, None], scale_factor=(0.5, 1.0)[late])[:, 0, 1] > 0
    ),
    "listed": lambda y, b, late: counted(
        each(y, b), torch.einsum("i,i->i", b["x"][:, 0].abs(), b[("u", "v")[late]]) > 0
    ),
    "literal": lambda y, b, late: F.cross_entropy(
        y, b["y"], torch.tensor([1, 2, 3, 4, 5 + 9 * late], dtype=y.dtype).to(DEVICE)
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_late_change_of_the_count_is_followed(name):
    results = run(lambda model, b: CHANGES[name](model(b["x"]), b, b["step"] >= SETTLED))
    assert all(result.pieces == [4, 4, 3] for result in results), [
        result.note for result in results
    ]


@pytest.mark.filterwarnings("ignore:.*requires_grad")
@pytest.mark.parametrize("hidden", [False, True])
def test_a_late_change_of_a_dimension_stops_the_splitting(hidden):
    def loss_of(model, b):
        def soft(y):
            return y.softmax(int(b["step"] < SETTLED))

        y = model(b["x"])
        return F.cross_entropy(
            checkpoint(soft, y, use_reentrant=True) if hidden else soft(y), b["y"]
        )

    assert [len(tensor.pieces) for tensor in run(loss_of)] == [3] * SETTLED + [1, 1]


def test_a_profiler_sees_nested_operators_and_the_backward_pass():
    model = mlp(6, 7, 5).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        return governor.step(table(), lambda b: F.cross_entropy(model(b["x"]), b["y"]))

    with vramgov.Governor(model, optimizer, policy=at_most(4)) as governor:
        for _ in range(SETTLED):
            step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert step().pieces == [4, 4, 3]
        step()

    operators = Counter(event.name for event in profile.events() if event.scope == 0)
    assert operators["aten::linear"] == 2 * 3
    assert operators["aten::addmm"] >= 2 * 3  # one that a dispatch mode passes on is listed twice
    assert operators["aten::nll_loss_backward"] == 3
