"""Ordinary losses split and match; those that couple the samples are never split."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vramgov
from support.processes import (
    also_on_card,
)
from support.training import (
    DEVICE,
    HAS_VALUES,
    at_most,
    classify,
    mlp,
    needs_values,
    sgd,
    table,
    train_both,
)
from vramgov import _torch

pytestmark = also_on_card

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 2.0, 0.0, 5.0], dtype=torch.float64, device=DEVICE)


def each(model, b):
    return F.cross_entropy(model(b["x"]), b["y"], reduction="none")


def penalty(model):
    return 0.01 * sum(weight.square().sum() for weight in model.parameters())


def kept(b):
    return b["y"] > 1


def in_place(model, b):
    loss = each(model, b).sum()
    loss /= len(b["y"])
    loss += penalty(model)
    return loss


def accumulated(model, b):
    loss = torch.zeros((), dtype=torch.float64, device=DEVICE)
    loss += each(model, b).sum()
    loss += classify(model, b)
    return loss


def siamese(model, b):
    left, right = model(torch.cat([b["x"], b["x"].flip(1)])).chunk(2)
    return (left - right).square().mean()


SEPARABLE = {
    "mean": classify,
    "sum": lambda m, b: each(m, b).sum(),
    "mse": lambda m, b: F.mse_loss(m(b["x"]), b["target"]),
    "mse sum": lambda m, b: F.mse_loss(m(b["x"]), b["target"], reduction="sum"),
    "l1": lambda m, b: F.l1_loss(m(b["x"]), b["target"]),
    "huber": lambda m, b: F.huber_loss(m(b["x"]), b["target"]),
    "bce": lambda m, b: F.binary_cross_entropy_with_logits(
        m(b["x"]), b["target"], pos_weight=CLASS_WEIGHTS
    ),
    "soft labels": lambda m, b: F.cross_entropy(m(b["x"]), b["target"].softmax(1)),
    "kl": lambda m, b: F.kl_div(m(b["x"]).log_softmax(1), b["target"], reduction="batchmean"),
    "cosine": lambda m, b: (1 - F.cosine_similarity(m(b["x"]), b["target"])).mean(),
    "ignored": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], ignore_index=2),
    "class weights": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], weight=CLASS_WEIGHTS),
    "inline weights": lambda m, b: F.cross_entropy(
        m(b["x"]), b["y"], weight=torch.tensor([1.0, 2, 3, 4, 5]).to(b["x"])
    ),
    "smoothing": lambda m, b: F.cross_entropy(
        m(b["x"]), b["y"], weight=CLASS_WEIGHTS, ignore_index=1, label_smoothing=0.1
    ),
    "sample weights": lambda m, b: (each(m, b) * b["weight"]).sum() / b["weight"].sum(),
    "normalised weights": lambda m, b: each(m, b) @ (b["weight"] / b["weight"].sum()),
    "ratio of means": lambda m, b: (each(m, b) * b["weight"]).mean() / b["weight"].mean(),
    "mask": lambda m, b: (each(m, b) * kept(b)).sum() / kept(b).sum(),
    "mask, clamped": lambda m, b: (each(m, b) * kept(b)).sum() / kept(b).sum().clamp(min=1),
    "mask, epsilon": lambda m, b: (each(m, b) * kept(b)).sum() / (kept(b).double().sum() + 0.1),
    "by len": lambda m, b: each(m, b).sum() / len(b["y"]),
    "by reciprocal": lambda m, b: (1 / b["x"].numel() * each(m, b)).sum(),
    "by size, in place": in_place,
    "accumulated": accumulated,
    "mean and penalty": lambda m, b: classify(m, b) + penalty(m),
    "sum and penalty": lambda m, b: each(m, b).sum() + penalty(m),
    "two denominators": lambda m, b: (
        F.cross_entropy(m(b["x"]), b["y"], ignore_index=2) + 3 * F.mse_loss(m(b["x"]), b["target"])
    ),
    "learned weight": lambda m, b: classify(m, b) * m[0].bias[0].exp() - m[0].bias[0],
    "learned weight on targets": lambda m, b: (
        F.cross_entropy(m(b["x"]), b["y"], ignore_index=2) * m[0].bias[0].exp()
    ),
    "targets and penalty": lambda m, b: (
        2 * F.cross_entropy(m(b["x"]), b["y"], ignore_index=2) + penalty(m)
    ),
    "targets twice": lambda m, b: F.cross_entropy(
        m(torch.cat([b["x"], -b["x"]])), torch.cat([b["y"], 4 - b["y"]]), ignore_index=1
    ),
    "gather": lambda m, b: -m(b["x"]).log_softmax(1).gather(1, b["y"][:, None]).mean(),
    "arange": lambda m, b: -m(b["x"])[torch.arange(len(b["y"])), b["y"]].mean(),
    "range": lambda m, b: -m(b["x"])[range(len(b["y"])), b["y"]].mean(),
    "one hot": lambda m, b: (m(b["x"]) * F.one_hot(b["y"], 5)).sum(1).mean(),
    "transposed": lambda m, b: m(b["x"]).t().softmax(0).square().mean(1).sum(),
    "siamese": siamese,
    "prototypes": lambda m, b: torch.cdist(m(b["x"]), m[2].weight.T).amin(1).mean(),
    "confident": lambda m, b: (
        (each(m, b) * (sure := m(b["x"]).amax(1) > 0.2)).sum() / sure.sum().clamp(min=1)
    ),
}
SEPARABLE_BY_VALUES = {
    "count through Python": lambda m, b: (
        (each(m, b) * kept(b)).sum() / max(kept(b).sum().item(), 1)
    ),
    "scaled by item": lambda m, b: m(b["x"] / b["x"].std().item()).mean(),
    "scaled by maximum": lambda m, b: m(b["x"] / b["x"].max().item()).mean(),
    "picked rows": lambda m, b: each(m, b)[kept(b)].mean(),
    "picked twice": lambda m, b: F.mse_loss(m(b["x"])[kept(b)], b["target"][kept(b)]),
    "picked targets": lambda m, b: F.cross_entropy(m(b["x"][kept(b)]), b["y"][kept(b)]),
    "masked_select": lambda m, b: m(b["x"]).masked_select(b["target"] > 0.5).square().mean(),
    "guarded": lambda m, b: (
        (each(m, b) * kept(b)).sum() / n if (n := kept(b).sum()) > 0 else 0 * each(m, b).sum()
    ),
    "distribution": lambda m, b: (
        -torch.distributions.Normal(z := m(b["x"]), z.exp()).log_prob(b["target"]).mean()
    ),
    "one picked": lambda m, b: each(m, b)[b["weight"] > 0.9].sum(),
    "squeezed": lambda m, b: F.binary_cross_entropy_with_logits(
        m(b["x"])[:, :1].squeeze(), b["weight"]
    ),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "name", [*SEPARABLE, *(pytest.param(name, marks=needs_values) for name in SEPARABLE_BY_VALUES)]
)
def test_ordinary_losses_split_and_match(name, size):
    size = max(size, 2 * (name == "squeezed"))
    loss_of = (SEPARABLE | SEPARABLE_BY_VALUES)[name]
    batches = [table(12), table(14), table(12)]
    for result in train_both(mlp(6, 7, 5), batches, loss_of, policy=at_most(size)):
        assert max(result.pieces) <= size, result.note
        assert ("confirmed" in result.note) == HAS_VALUES


class CouplingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


def contrastive(model, b):
    z = model(b["x"])
    return F.cross_entropy(z @ b["target"].T, torch.arange(len(z), device=DEVICE))


def first_counts_double(model, b):
    weights = torch.ones_like(b["weight"])
    weights[0] = 2
    return (each(model, b) * weights).sum()


def through_numpy(model, b):
    x = b["x"].cpu().numpy()
    return model(torch.from_numpy(x - x.mean(0)).to(DEVICE)).square().mean()


def seeded_noise(model, b):
    noise = torch.randn(b["x"].shape, generator=torch.Generator().manual_seed(1))
    return model(b["x"] + noise.to(DEVICE)).square().mean()


def balanced(model, b):
    counts = np.bincount(b["y"].cpu().numpy(), minlength=5)
    return F.cross_entropy(model(b["x"]), b["y"], torch.tensor(1 / (1 + counts)).to(DEVICE))


COUPLED = {
    "in-batch negatives": (contrastive, "relates each sample"),
    "centred": (lambda m, b: m(b["x"] - b["x"].mean(0)).square().mean(), "statistic of the batch"),
    "batch norm": (
        lambda m, b: F.batch_norm(m(b["x"]), None, None, training=True).exp().mean(),
        "BatchNorm",
    ),
    "softmax over samples": (lambda m, b: m(b["x"]).softmax(0).square().sum(), "_softmax"),
    "root of mean": (lambda m, b: each(m, b).mean().sqrt(), "not linear"),
    "dice": (lambda m, b: (p := m(b["x"]).exp()).mul(b["target"]).sum() / p.sum(), "not linear"),
    "maximum": (lambda m, b: each(m, b).max(), "`max`"),
    "hardest": (lambda m, b: each(m, b).topk(2).values.mean(), "`topk`"),
    "variance": (lambda m, b: m(b["x"]).var(), "`var`"),
    "rolled": (lambda m, b: F.mse_loss(m(b["x"]), b["target"].roll(1, 0)), "`roll`"),
    "neighbours": (lambda m, b: m(b["x"]).diff(dim=0).square().mean(), "position"),
    "first only": (lambda m, b: each(m, b)[0], "position"),
    "first counts double": (first_counts_double, "position"),
    "ramp": (lambda m, b: (each(m, b) * torch.arange(len(b["y"])).to(DEVICE)).sum(), "mixes"),
    "mixup": (lambda m, b: m(b["x"].flip(0) + b["x"]).exp().mean(), "`flip`"),
    "bessel": (lambda m, b: each(m, b).sum() / (len(b["y"]) - 1), "Python number"),
    "first four": (lambda m, b: each(m, b)[:4].mean(), "position"),
    "seeded noise": (seeded_noise, "generator of its own"),
    "faint": (lambda m, b: classify(m, b) + 1e-12 * contrastive(m, b), "relates each sample"),
    "numpy": (through_numpy, "outside torch"),
    "looped": (lambda m, b: sum(m(x).sum() for x in b["x"]), "number"),
    "read": (lambda m, b: [loss := classify(m, b), loss.item()][0], "depends on the weights"),
    "branch": (lambda m, b: (loss := classify(m, b)) * (2 if loss > 1 else 1), "branch"),
}
COUPLED_BY_VALUES = {
    "custom backward": (lambda m, b: CouplingBackward.apply(m(b["x"])).mean(), "backward pass"),
    "by a length": (lambda m, b: each(m, b).sum() / max(len(kept(b).nonzero()), 1), "`nonzero`"),
    "balanced in numpy": (balanced, "outside torch"),
}


@pytest.mark.parametrize(
    "name", [*COUPLED, *(pytest.param(name, marks=needs_values) for name in COUPLED_BY_VALUES)]
)
def test_coupled_losses_run_whole_and_say_why(name):
    loss_of, reason = (COUPLED | COUPLED_BY_VALUES)[name]

    for result in train_both(mlp(6, 7, 5), [table(), table()], loss_of, policy=at_most(3)):
        assert result.pieces == [11]
        assert reason in result.note


def test_rows_with_no_targets_weigh_nothing():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()
    tokens = torch.randint(9, (4, 11))
    counted = torch.arange(11) <= torch.tensor([0, 1, 3, 10])[:, None]
    batch = {"tokens": tokens, "labels": tokens.masked_fill(~counted, -100)}

    def shifted(model, b):
        logits = model(b["tokens"])[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), b["labels"][:, 1:].flatten())

    for size in (1, 2, 3):
        results = train_both(model, [batch] * 2, shifted, policy=at_most(size))
        assert max(results[-1].pieces) <= size


def test_a_term_that_starts_to_couple_is_noticed_at_once():
    batches = [table() | {"step": step} for step in range(6)]

    def loss_of(model, b):
        return classify(model, b) + (contrastive(model, b) if b["step"] >= 3 else 0)

    results = train_both(mlp(6, 7, 5), batches, loss_of, policy=at_most(4))
    assert [len(result.pieces) for result in results] == [3, 3, 3, 1, 1, 1]


def test_changes_of_reduction_weights_and_coefficients_are_followed():
    batches = [table() | {"step": step} for step in range(8)]
    weights = [CLASS_WEIGHTS, CLASS_WEIGHTS.flip(0)]

    def loss_of(model, b):
        step = b["step"]
        loss = F.cross_entropy(
            model(b["x"]),
            b["y"],
            weight=weights[step >= 6],
            ignore_index=step // 4,
            reduction="sum" if step in (1, 3) else "mean",
        )
        return loss + 0.1 * step * each(model, b).sum()

    results = train_both(mlp(6, 7, 5), batches, loss_of, policy=at_most(4))
    assert all(result.pieces == [4, 4, 3] for result in results), [
        result.note for result in results
    ]


def test_a_change_of_which_tensor_holds_the_targets_is_followed():
    batches = [table() | {"other": table()["y"], "key": key} for key in ("y", "y", "other", "y")]

    def loss_of(model, b):
        return F.cross_entropy(model(b["x"]), b[b["key"]], ignore_index=2)

    assert train_both(mlp(6, 7, 5), batches, loss_of, policy=at_most(4))[-1].pieces == [4, 4, 3]


@needs_values
@pytest.mark.parametrize("weight", [None, CLASS_WEIGHTS])
def test_a_batch_with_no_targets_gives_what_torch_gives(weight):
    model, batch = mlp(6, 5), table() | {"y": torch.full((11,), -100)}
    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        result = governor.step(batch, lambda b: F.cross_entropy(model(b["x"]), b["y"], weight))
    assert (result.pieces, bool(result.loss.isnan())) == ([4, 4, 3], True)
    assert not any(weight.grad.any() for weight in model.parameters())


@needs_values
@pytest.mark.parametrize("row", [0, 5, 10])
def test_a_branch_that_one_sample_triggers_is_taken_for_all(row):
    def loss_of(model, b):
        x = b["x"].abs() if (b["y"] == 4).any() else b["x"]
        return F.cross_entropy(model(x), b["y"])

    batches = [table(classes=4) for _ in range(3)]
    batches[1]["y"][row] = 4
    results = train_both(mlp(6, 7, 5), batches, loss_of, policy=at_most(3))
    assert [len(result.pieces) for result in results] == [4, 4, 4]


def test_opting_in_gives_ghost_batch_norm():
    model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Linear(7, 5)).double().to(DEVICE)
    batch = table(12)
    with vramgov.Governor(model, sgd(model), policy=at_most(4), split="always") as governor:
        with torch.no_grad():
            pieces = zip(
                batch["x"].to(DEVICE).split(4), batch["y"].to(DEVICE).split(4), strict=True
            )
            total = sum(
                F.cross_entropy(model(x), y, ignore_index=2, reduction="sum") for x, y in pieces
            )
        result = governor.step(
            batch, lambda b: F.cross_entropy(model(b["x"]), b["y"], ignore_index=2)
        )
    assert result.pieces == [4, 4, 4]
    if HAS_VALUES:
        assert float(result.loss) == pytest.approx(float(total) / int((batch["y"] != 2).sum()))
        assert "approximately" in result.note


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("weight", [0.0, 1 / 3, 1.0, 256 / 7, torch.tensor(1 / 3).double()])
def test_a_pieces_weight_acts_as_a_product_with_its_loss_does(dtype, weight):
    ours = torch.randn(5, dtype=dtype, requires_grad=True)
    plain = ours.detach().requires_grad_()
    _torch.weighted_backward(ours.sin().sum(), weight, with_threads=False)
    (plain.sin().sum() * weight).backward()
    assert ours.grad.equal(plain.grad) and torch.autograd.is_multithreading_enabled()
