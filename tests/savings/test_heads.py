"""Losses and metrics on an output layer whose logits are never whole."""

import copy
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vramgov
from support.processes import CARD, runs_in
from support.savings_models import MIB, forcing, held_bytes, memory
from support.training import assert_match, gradients, relative_error, sgd
from vramgov._core import Home, Keeping
from vramgov._savings.heads import values as lazy

CLASSES, WIDTH = 1024, 16


class Tied(nn.Module):
    def __init__(self, product, classes=CLASSES, width=WIDTH):
        super().__init__()
        self.embed, self.mix = nn.Embedding(classes, width), nn.Linear(width, width)
        self.product = product

    def forward(self, tokens):
        return self.product(self.mix(self.embed(tokens)).tanh(), self.embed.weight)


class Casting(nn.Linear):
    def forward(self, hidden):
        return 5 * torch.tanh(F.linear(hidden, self.weight.to(hidden.dtype), self.bias) / 5)


def language_model(layer=nn.Linear, classes=CLASSES, width=WIDTH):
    return nn.Sequential(nn.Embedding(classes, width), nn.Tanh(), layer(width, classes))


def batch_of(samples=3, length=50, classes=CLASSES):
    tokens = torch.randint(classes, (samples, length))
    lengths = torch.linspace(0, length, samples).long()[:, None]
    return {"x": tokens, "y": tokens.roll(1).masked_fill(torch.arange(length) >= lengths, -100)}


@contextmanager
def never_whole():
    with mock.patch.object(lazy, "whole", side_effect=AssertionError("the logits became real")):
        yield


def assert_steps_match(model, step, is_lazy=True):
    """The profiled step, an eager one and one that makes its tiles twice, with streamed weights."""
    model, batch = model.double(), batch_of()
    twin, results = copy.deepcopy(model), []

    def train(model, optimizer):
        optimizer.zero_grad()
        loss, *metrics = values if type(values := step(model, batch)) is tuple else (values,)
        loss.backward()
        optimizer.step()
        return [loss, *metrics, *map(torch.clone, gradients(model))]

    expected = [train(twin, sgd(twin)) for _ in range(3)]
    vramgov.wrap(model, optimizer := sgd(model), "min")
    try:
        with never_whole() if is_lazy else mock.patch.dict({}):
            for is_eager in (False, True, False):
                forcing(Keeping.offload, Home.streamed, is_eager)(model)
                results.append(train(model, optimizer))
        plan = vramgov.plan_of(model)
    finally:
        vramgov.unwrap(model)
    for ours, plain in zip(results, expected, strict=True):
        assert [tensor.dtype for tensor in ours] == [tensor.dtype for tensor in plain]
        for pair in zip(ours, plain, strict=True):
            torch.testing.assert_close(*pair, rtol=1e-9, atol=1e-12)
    return plan


def cross_entropy(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def chosen(logits, y):
    return logits.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0]


def with_metrics(logits, y):
    shifted, labels = logits[..., :-1, :].contiguous(), y[:, 1:]
    with torch.no_grad():
        entropy = -(shifted.softmax(-1) * shifted.log_softmax(-1)).sum(-1)
        right = (shifted.argmax(dim=-1) == labels).sum()
    top, largest = logits.topk(3), logits.detach().max(-1, keepdim=True)
    metrics = top.values, top.indices, *largest, logits.isfinite().all(), logits[y > 0].mean()
    return cross_entropy(shifted, labels), entropy, right, *metrics


def by_trl(logits, y):
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    logps = selective_log_softmax(logits[:, :-1], y[:, 1:].clamp(min=0))
    with torch.no_grad():
        entropy = entropy_from_logits(logits[:, :-1], chunk_size=32)
    return -F.logsigmoid(logps[1].sum() - logps[2].sum()), entropy


def sampled(logits, y):
    policy = torch.distributions.Categorical(logits=logits / 0.7)
    return -(policy.log_prob(y.clamp(min=0)).mean() + 0.1 * policy.entropy().mean())


def indexed(logits, y):
    picked = logits.view(-1, CLASSES).log_softmax(1)[range(y.numel()), y.flatten()]
    return picked.mean() + logits[:, -1, [3, 5]].square().sum() + logits[1, :, 7:].amax(1).sum()


def banned(logits, y):
    allowed = logits.masked_fill(torch.arange(CLASSES) % 7 == 1, -torch.inf)
    return (allowed * (1 + (y > 500))[..., None]).detach().logsumexp(-1).mean() * logits.std(
        -1
    ).sum()


def tempered(logits, y):
    logits[..., [0, 9]] = -1e4
    last = logits[:, -20:]
    last /= 0.7
    last[last > 1] = 1
    return -chosen(last, y[:, -20:]).mean()


def glanced_at(logits, y):
    seen = torch.tensor(logits[0, 0].tolist()), torch.cat([logits[0, :2], logits[1, -1:]])
    return logits.log_softmax(-1)[..., 2].mean() + (
        logits.flip(1) @ CLASS_WEIGHTS
    ).sum() / 1e4, *seen


CLASS_WEIGHTS = torch.linspace(0.5, 2, CLASSES).double()
LOSSES = {
    "z-loss": lambda z, y: cross_entropy(z, y) + z.logsumexp(-1).square().mean(),
    "smoothed": lambda z, y: F.cross_entropy(z.mT, y, CLASS_WEIGHTS, label_smoothing=0.1),
    "nll": lambda z, y: F.nll_loss(F.log_softmax(z.permute(0, 2, 1), 1), y, reduction="sum"),
    "chosen": lambda z, y: (chosen(z, y) * (y >= 0)).sum(1).exp().sum() - chosen(z, y).mean(),
    "one hot": lambda z, y: -(F.one_hot(y.clamp(min=0), CLASSES) * z.log_softmax(2)).sum() / 9,
    "each sample": lambda z, y: sum(
        F.cross_entropy(*row) for row in zip(z[1:], y[1:], strict=True)
    ),
    "checkpointed": lambda z, y: checkpoint(cross_entropy, z, y, use_reentrant=False),
    "metrics": with_metrics,
    "trl": by_trl,
    "distribution": sampled,
    "indexed": indexed,
    "banned": banned,
    "tempered": tempered,
    "glanced at": glanced_at,
}


@pytest.mark.parametrize("name", LOSSES)
def test_reductions_of_the_classes_run_in_tiles(name):
    plan = assert_steps_match(
        language_model(), lambda model, b: LOSSES[name](model(b["x"]), b["y"])
    )
    assert "chunk the loss" in str(plan)


def written_through_a_view(logits, y):
    halves, flat = logits / 2, logits.flatten(0, 1)
    logits[:, 1:].narrow(1, 7, 7).mul_(3)
    return cross_entropy(halves, y) + flat.logsumexp(1).mean()


def filled(logits, y):
    logits[:, 1:][..., :9].fill_(1)
    logits.data[0].zero_()
    return cross_entropy(logits, y)


def written_beside_a_detached_view(logits, y):
    earlier = logits.detach()[1:]
    logits *= 2
    later = logits[:, 3:].detach()
    later[0] -= later[1]
    return cross_entropy(logits, y), earlier.amax(-1)


def scaled_for_a_function(logits, y):
    logits.div_(0.7)
    return checkpoint(cross_entropy, logits, y, use_reentrant=True)


def with_a_later_write(logits, y):
    scale = torch.ones(CLASSES, dtype=torch.float64)
    shifted = logits + scale
    scale[:500] = 3
    return cross_entropy(shifted, y)


@pytest.mark.parametrize(
    "loss_of",
    [
        written_through_a_view,
        filled,
        written_beside_a_detached_view,
        scaled_for_a_function,
        with_a_later_write,
        lambda z, y: z.softmax(1).square().sum(),
        lambda z, y: z.sort(-1).values[..., -5:].mean() + cross_entropy(z, y),
        lambda z, y: checkpoint(cross_entropy, z * 2, y, use_reentrant=True),
    ],
)
def test_anything_else_gets_what_plain_logits_would_give(loss_of):
    assert_steps_match(language_model(), lambda model, b: loss_of(model(b["x"]), b["y"]), False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tied(F.linear),
        lambda: Tied(lambda hidden, weight: hidden @ weight.T),
        lambda: Tied(lambda hidden, weight: torch.matmul(hidden, F.normalize(weight).t())),
        lambda: language_model(Casting),
    ],
)
def test_however_the_layer_is_written(make):
    plan = assert_steps_match(make(), lambda model, b: cross_entropy(model(b["x"]), b["y"]))
    assert "chunk the loss" in str(plan)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_distillation_from_a_pass_without_gradients(mode):
    def step(model, batch):
        student = model(batch["x"])
        with mode():
            teacher = model(batch["x"].flip(1))
        soft = F.cross_entropy(student.flatten(0, 1), teacher.flatten(0, 1).softmax(-1))
        logps = [F.log_softmax(logits / 2, dim=-1) for logits in (student, teacher)]
        return soft + F.kl_div(*logps, reduction="batchmean", log_target=True)

    assert_steps_match(language_model(), step)


def test_logits_without_gradients_outlast_any_change_of_the_weights():
    model, batch = language_model(), batch_of(8, 512)
    with torch.no_grad():
        expected = model(batch["x"]).logsumexp(-1)
        vramgov.wrap(model, budget=held_bytes() + 8 * MIB)  # the logits take 16
        try:
            logits = model(batch["x"])
            model[2].weight.data.zero_()
            assert_match([logits.logsumexp(-1)], [expected], 1e-6)
        finally:
            vramgov.unwrap(model)


def test_detached_logits_keep_neither_the_graph_nor_a_need_for_the_weights():
    model, tokens = language_model(), batch_of()["x"]
    expected = model(tokens).logsumexp(-1)
    vramgov.wrap(model, budget="min")
    try:
        gone = weakref.ref(inputs := torch.zeros((), requires_grad=True))
        model[1].register_forward_hook(lambda _, __, hidden: hidden + gone())
        with never_whole():
            logits = model(tokens).detach()
            del inputs
            assert gone() is None
            nn.init.zeros_(model[2].weight)
            assert_match([logits.logsumexp(-1)], [expected], 1e-6)
    finally:
        vramgov.unwrap(model)


def test_many_reductions_add_16_bit_gradients_as_exactly_as_one():
    def gradient_of(model):
        logits = model(batch["x"]).flatten(0, 1)
        sum(part.float().logsumexp(-1).sum() for part in logits.split(2)).backward()
        return [model[2].weight.grad]

    model, batch = language_model().bfloat16(), batch_of(4, 64)
    exact, plain = gradient_of(copy.deepcopy(model).double()), gradient_of(copy.deepcopy(model))
    vramgov.wrap(model, budget="min")
    try:
        with never_whole():
            assert relative_error(gradient_of(model), exact) < 1.5 * relative_error(plain, exact)
    finally:
        vramgov.unwrap(model)


def by_two_counts(logits, y):
    return cross_entropy(logits, y, label_smoothing=0.1) + logits.logsumexp(-1).square().mean()


def by_mask(logits, y):
    return F.cross_entropy(logits[y >= 0], y[y >= 0]) + logits[y > 500].square().mean()


@pytest.mark.parametrize(
    "loss_of",
    [
        cross_entropy,
        by_two_counts,
        by_mask,
        lambda z, y: F.cross_entropy(z.mT, y, CLASS_WEIGHTS) + F.mse_loss(z, z.detach() / 2),
        lambda z, y: F.kl_div(
            z.log_softmax(-1), (z.detach() * 2).softmax(-1), reduction="batchmean"
        ),
    ],
)
def test_micro_batches_weight_a_chunked_loss(loss_of):
    def function(model, batch):
        logits = model(batch["x"])
        return loss_of(logits, batch["y"]), {"right": (logits.argmax(-1) == batch["y"]).sum()}

    model, batch = language_model().double(), batch_of(4, 512)  # a sample's logits take 4 MiB
    twin = copy.deepcopy(model)
    policy = vramgov.Policy(max_micro_batch=2)
    budget = held_bytes() + 10 * MIB
    with vramgov.Governor(model, sgd(model), budget=budget, policy=policy) as governor:
        results = [governor.step(batch, lambda batch: function(model, batch)) for _ in range(2)]
        assert "chunk the loss" in str(governor.plan)
        assert memory().usage().spilled_bytes == 0
    for result in results:
        twin.zero_grad()
        loss, metrics = function(twin, batch)
        loss.backward()
        sgd(twin).step()
        assert len(result.pieces) > 1
        assert_match([result.loss], [loss])
        assert result.extras["right"] == metrics["right"]
    assert_match(model.parameters(), twin.parameters())


@runs_in(CARD)
def test_a_long_sequence_takes_little_more_than_its_hidden_rows_and_their_gradient():
    tokens, classes, width = 157_000, 128_256, 4096
    options = {"device": "cuda", "dtype": torch.bfloat16}
    model = nn.Sequential(nn.Embedding(8, width, **options), nn.Linear(width, classes, **options))
    model[1].requires_grad_(False)
    inputs = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
    most_bytes = held_bytes() + 2 * (2 * tokens * width) + 1024 * MIB
    vramgov.wrap(model, budget="min")
    try:
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(inputs).float()
                loss = cross_entropy(logits, inputs)
            assert logits.detach().argmax(-1).shape == inputs.shape
            del logits
            loss.backward()
            assert torch.cuda.max_memory_allocated() < most_bytes
    finally:
        vramgov.unwrap(model)
