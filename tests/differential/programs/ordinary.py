"""Ordinary losses and models, which must be split."""

import torch
from torch import nn
from torch.nn import functional as F

from differential.parts import (
    CLASSES,
    HIDDEN,
    LENGTH,
    SAMPLES,
    STEPS,
    WIDTH,
    Clock,
    Net,
    Tagger,
    Through,
    classifier,
    classify,
    dense,
    pool,
    sentences,
    tag,
    tokens,
    with_keys,
)
from differential.program import FLOAT32, Job, program

splits = program(splits=True)


def _ragged():
    """Dense tokens whose rows have from no targets to all."""
    batches = [tokens(torch.ones(SAMPLES, LENGTH, dtype=torch.long)) for _ in range(STEPS)]
    for batch in batches:
        batch["mask"] = (torch.rand(SAMPLES, LENGTH) < torch.rand(SAMPLES, 1)).long()
        batch["mask"][:6] = 0
        batch["mask"][-1] = 1
        batch["labels"][batch["mask"] == 0] = -100
    return batches


def _token_losses(net, batch):
    return F.cross_entropy(net(batch).transpose(1, 2), batch["labels"], reduction="none")


def _images():
    return [
        {"x": torch.randn(SAMPLES, 2, 32, 32), "y": torch.randint(CLASSES, (SAMPLES,))}
        for _ in range(STEPS)
    ]


def _image_job(net):
    return Job(net, lambda batch: F.cross_entropy(net(batch["x"]), batch["y"]), _images())


@splits
def mean_squared_error():
    net = Net()
    return Job(net, lambda batch: F.mse_loss(net(batch), batch["target"]), dense())


@splits
def sum_over_samples():
    net = Net()
    return Job(net, lambda batch: 0.05 * classify(net, batch, reduction="none").sum(), dense())


@splits
def sum_divided_by_len():
    net = Net()

    def loss(batch):
        each = classify(net, batch, reduction="none")
        return each.sum() / len(each)

    return Job(net, loss, dense())


@splits
def ignored_targets():
    net = Tagger()
    return Job(net, lambda batch: tag(net(batch), batch), _ragged())


@splits
def class_weights():
    net, weight = Net(), torch.rand(CLASSES) + 0.1
    return Job(net, lambda batch: classify(net, batch, weight=weight), dense())


@splits
def label_smoothing():
    net = Tagger()
    return Job(net, lambda batch: tag(net(batch), batch, label_smoothing=0.2), _ragged())


@splits
def clamped_count():
    net = Tagger()

    def loss(batch):
        return (_token_losses(net, batch) * batch["mask"]).sum() / batch["mask"].sum().clamp(min=1)

    return Job(net, loss, _ragged())


@splits
def count_through_item():
    net = Tagger()

    def loss(batch):
        return _token_losses(net, batch).sum() / batch["mask"].sum().clamp(min=1).item()

    return Job(net, loss, _ragged())


@splits
def mean_over_picked_rows():
    net = Tagger()
    return Job(net, lambda batch: _token_losses(net, batch)[batch["mask"].bool()].mean(), _ragged())


@splits
def token_mean_plus_sample_mean():
    net = Tagger()

    def loss(batch):
        logits = net(batch)
        return tag(logits, batch) + 0.3 * F.cross_entropy(logits[:, 0, :CLASSES], batch["y"])

    return Job(net, loss, _ragged())


@splits
def penalty_on_parameters():
    net = Net()

    def loss(batch):
        return classify(net, batch) + 0.01 * sum(w.square().sum() for w in net.parameters())

    return Job(net, loss, dense())


@splits
def weighted_samples():
    net = Net()

    def loss(batch):
        each = classify(net, batch, reduction="none")
        return (each * batch["weight"]).sum() / batch["weight"].sum()

    return Job(net, loss, dense())


@splits
def count_that_needs_the_model():
    net = Net()

    def loss(batch):
        logits = net(batch)
        is_wrong = logits.argmax(1) != batch["y"]
        each = F.cross_entropy(logits, batch["y"], reduction="none")
        return (each * is_wrong).sum() / is_wrong.sum().clamp(min=1)

    return Job(net, loss, dense())


@splits
def binary_cross_entropy():
    net, pos_weight = Net(), torch.rand(CLASSES) + 1

    def loss(batch):
        target = (batch["target"] > 0).double()
        return F.binary_cross_entropy_with_logits(net(batch), target, pos_weight=pos_weight)

    return Job(net, loss, dense())


@splits
def distillation_from_a_frozen_teacher():
    net, teacher = Net(), Net().eval().requires_grad_(False)

    def loss(batch):
        with torch.no_grad():
            soft = teacher(batch).softmax(1)
        return F.kl_div(net(batch).log_softmax(1), soft, reduction="batchmean")

    return Job(net, loss, dense())


@splits
def tensors_returned_beside_the_loss():
    net = Net()

    def loss(batch):
        logits = net(batch)
        right = logits.argmax(1) == batch["y"]
        extras = {"logits": logits, "right": right.sum(), "accuracy": right.double().mean()}
        return F.cross_entropy(logits, batch["y"]), extras

    return Job(net, loss, dense())


@splits
def triplets_through_one_encoder():
    net = Net()

    def loss(batch):
        views = (net({"x": batch[key], "mask": batch["mask"]}) for key in ("x", "near", "far"))
        return F.triplet_margin_loss(*views)

    batches = with_keys(dense(), near=lambda b: b["x"] + 0.1, far=lambda b: b["x"].flip(2))
    return Job(net, loss, batches)


@splits
def tied_embeddings():
    net = Tagger()
    net.head.weight = net.embedding.weight
    return Job(net, lambda batch: tag(net(batch), batch), _ragged())


@splits
def frozen_first_block_and_unused_weight():
    net = Net()
    net.blocks[0].requires_grad_(False)
    net.unused = nn.Parameter(torch.ones(3))
    return Job(*classifier(net), dense(), optimizer=lambda p: torch.optim.AdamW(p, 0.01))


@splits
def coefficient_scheduled_between_steps():
    net, clock = Net(), Clock()

    def loss(batch):
        logits = net(batch)
        return F.cross_entropy(logits, batch["y"]) + 0.1 * (1 + clock.step) * logits.square().mean()

    return Job(net, loss, dense(), before=clock.tick)


@splits
def batches_of_other_sizes():
    optimizer = lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)  # noqa: E731
    return Job(*classifier(Net()), dense([13, 16, 15, 17]), optimizer=optimizer)


@program(splits=True, tolerance=FLOAT32)
def float32_classifier():
    batches = with_keys(dense(), x=lambda batch: batch["x"].float())
    return Job(*classifier(Net().float()), batches)


@splits
def convolutions_with_group_norm():
    layers = nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2)
    more = nn.Conv2d(8, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return _image_job(nn.Sequential(*layers, *more, nn.Linear(8, CLASSES)))


@splits
def frozen_batch_norm():
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    return Job(*classifier(Net(Through(Frozen(HIDDEN).eval()))), dense())


@splits
def segmentation_with_upsampling():
    net = nn.Sequential(
        nn.Conv2d(2, 8, 3, 2, 1),
        nn.GELU(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Tanh(),
        nn.Conv2d(8, 3, 1),
    )
    batches = with_keys(_images(), y=lambda _: torch.randint(4, (SAMPLES, 32, 32)))
    return Job(net, lambda b: F.cross_entropy(net(b["x"]), b["y"], ignore_index=3), batches)


@splits
def lstm_classifier():
    net = nn.ModuleDict({"rnn": nn.LSTM(WIDTH, WIDTH, batch_first=True), "rest": Net()})

    def loss(batch):
        return classify(net["rest"], batch | {"x": net["rnn"](batch["x"])[0]})

    return Job(net, loss, dense(length=16))


@splits
def transformer_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, dropout=0.0, batch_first=True)
    net = Tagger(layer)
    return Job(net, lambda batch: tag(net(batch), batch), _ragged())


@program(splits=True, draws=True)
def dropout():
    return Job(*classifier(Net(nn.Dropout(0.2))), dense())


@program(splits=True, draws=True)
def diffusion_noise_for_each_sample():
    net = Net()

    def loss(batch):
        noise, time = torch.randn_like(batch["x"]), torch.rand(len(batch["x"]), 1, 1)
        return F.mse_loss(net.blocks((1 - time) * batch["x"] + time * noise), noise)

    return Job(net, loss, dense())


@program(trims=True)
def padded_tagger():
    net = Tagger()
    return Job(net, lambda batch: tag(net(batch), batch), sentences())


@program(trims=True)
def padded_classifier_with_masked_mean():
    net = Tagger()

    def loss(batch):
        return F.cross_entropy(pool(net(batch), batch["mask"]), batch["y"])

    return Job(net, loss, sentences())
