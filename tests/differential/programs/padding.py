"""Results that depend on the padding, or will. Trimming would change them."""

import torch
from torch import nn
from torch.nn import functional as F

from differential.parts import (
    LATE,
    LENGTH,
    WIDTH,
    Clock,
    Tagger,
    Through,
    sentences,
    tag,
    with_keys,
)
from differential.program import FLOAT32, Job, program


class _Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def _mixing(mix, **embedding):
    net = Tagger(mix, **embedding)
    return Job(net, lambda batch: tag(net(batch), batch), sentences())


def _tagging(loss, batches=None, **fields):
    """`loss` gets the logits and the batch."""
    net = Tagger()
    return Job(net, lambda batch: loss(net(batch), batch), batches or sentences(), **fields)


def _losses(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


@program
def mean_that_counts_the_padding():
    return _tagging(lambda logits, batch: _losses(logits, batch).mean())


@program
def sum_divided_by_the_width():
    return _tagging(lambda x, batch: _losses(x, batch).sum(1).mean() / batch["tokens"].shape[1])


@program
def z_loss_annealed_from_zero():
    clock = Clock()

    def loss(logits, batch):
        z_loss = logits.logsumexp(2).square().sum(1).mean()
        return tag(logits, batch) + 0.01 * clock.step * z_loss

    return _tagging(loss, before=clock.tick)


@program
def coefficient_in_a_tensor_that_starts_at_zero():
    weight = torch.zeros(())
    return _tagging(
        lambda logits, batch: tag(logits, batch) + weight * logits.square().sum((1, 2)).mean(),
        before=lambda step: weight.fill_(0.001 * (step >= LATE)),
    )


@program
def term_on_padding_added_late():
    clock = Clock()

    def loss(logits, batch):
        value = tag(logits, batch)
        return value + 0.01 * logits[:, :, 0].sum(1).mean() if clock.is_late else value

    return _tagging(loss, before=clock.tick)


@program
def zero_initialised_gate_on_a_global_sum():
    gate = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.zeros_(gate.weight)
    return _mixing(_Apply(lambda x, gate: x + gate(x.sum(1, keepdim=True) / 20), gate))


@program
def zero_bias_that_learns():
    """Padding adds nothing to the sum until the bias has moved."""
    layer = nn.Linear(WIDTH, WIDTH)
    nn.init.zeros_(layer.bias)
    mix = _Apply(lambda x, layer: x + layer(x).tanh().sum(1, keepdim=True) / 10, layer)
    return _mixing(mix, padding_idx=0)


@program
def embedding_of_padding_that_starts_at_zero():
    job = _mixing(_Apply(lambda x: x + x.sum(1, keepdim=True) / 10))
    job.model.embedding.weight.data[0] = 0
    return job


@program
def identity_convolution_that_learns_to_look_ahead():
    convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
    nn.init.dirac_(convolution.weight, WIDTH)
    return _mixing(Through(convolution))


@program
def causal_convolution():
    convolution = nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH)
    return _mixing(Through(nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), convolution)))


@program
def positions_scaled_by_the_width():
    return _mixing(_Apply(lambda x: x + torch.linspace(0, 1, x.shape[1])[:, None]))


@program
def positions_counted_from_the_end():
    table = nn.Embedding(LENGTH, WIDTH)
    return _mixing(_Apply(lambda x, table: x + table.weight[-x.shape[1] :], table))


@program
def sum_from_the_right():
    return _mixing(_Apply(lambda x: x.flip(1).cumsum(1).flip(1) / 10))


@program
def roll_that_wraps_around():
    return _mixing(_Apply(lambda x: x + x.roll(1, 1)))


@program
def attention_without_a_mask():
    return _mixing(_Apply(lambda x: x + F.scaled_dot_product_attention(x / 8, x, x)))


@program
def attention_with_a_weak_mask():
    net = Tagger()

    def loss(batch):
        logits = net(batch)
        scores = logits[..., 0] + (batch["mask"] - 1) * 12.0
        return F.cross_entropy((scores.softmax(1)[..., None] * logits).sum(1), batch["y"])

    return Job(net, loss, sentences())


@program
def group_norm_over_positions():
    return _mixing(Through(nn.GroupNorm(4, WIDTH)))


@program
def bidirectional_recurrence():
    rnn = nn.RNN(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
    return _mixing(_Apply(lambda x, rnn: rnn(x)[0], rnn))


@program
def last_position_as_the_summary():
    return _tagging(lambda x, batch: F.cross_entropy(x[:, -1] + x[:, 0], batch["y"]))


@program
def max_pooling_over_padding():
    return _tagging(lambda logits, batch: F.cross_entropy(logits.amax(1), batch["y"]))


@program
def masked_maximum_that_zero_can_win():
    def loss(logits, batch):
        return F.cross_entropy((logits * batch["mask"][..., None]).amax(1), batch["y"])

    return _tagging(loss)


@program
def padding_is_a_label_to_learn():
    batches = with_keys(sentences(), labels=lambda batch: batch["labels"].clamp(min=0))
    return _tagging(tag, batches)


@program
def labels_reach_into_the_padding_late():
    batches = sentences()
    for batch in batches[LATE:]:
        batch["labels"][:, 20:] = 0
    return _tagging(tag, batches)


@program
def mask_with_an_epsilon():
    def loss(logits, batch):
        weights = batch["mask"] + 1e-6
        return (logits.square().mean(2) * weights).sum() / weights.sum()

    return _tagging(loss)


@program
def count_of_padding_as_a_feature():
    def loss(logits, batch):
        spare = (1 - batch["mask"]).sum(1, keepdim=True) / 30
        return F.cross_entropy(logits[:, 0] * (1 + spare), batch["y"])

    return _tagging(loss)


@program
def left_padding():
    batches = [
        {key: value.flip(1) if value.ndim == 2 else value for key, value in batch.items()}
        for batch in sentences()
    ]
    return _tagging(lambda x, batch: tag(x, batch) + x[:, -1].square().mean(), batches)


@program
def sparse_features_as_wide_as_the_text():
    def loss(logits, batch):
        return tag(logits, batch) + (logits[:, 0, 0] - batch["bag"].mean(1)).square().mean()

    batches = with_keys(sentences(), bag=lambda batch: torch.rand(LENGTH) * batch["mask"])
    return _tagging(loss, batches)


@program
def layer_of_a_fixed_width():
    return _mixing(Through(nn.Linear(LENGTH, LENGTH)))


@program
def branch_on_the_width():
    return _tagging(lambda x, batch: tag(x, batch) * (0.5 if x.shape[1] > 30 else 1.0))


@program(tolerance=FLOAT32)
def faint_leak_in_float32():
    job = _mixing(_Apply(lambda x: x + 2e-4 * x.sum(1, keepdim=True)))
    job.model.float()
    return job
