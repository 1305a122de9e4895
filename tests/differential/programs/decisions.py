"""Python that decides by a batch's size or contents, and losses that couple samples."""

import torch
from torch import nn
from torch.nn import functional as F

from differential.parts import (
    CLASSES,
    LATE,
    SAMPLES,
    WIDTH,
    Clock,
    Net,
    Tagger,
    classifier,
    classify,
    padded,
    sentences,
    tag,
    with_keys,
)
from differential.program import Job, program

_SKIPS = "lightning", "map", "wrap"  # where a function may return no loss


def _deciding(loss, batches=None):
    """`loss` gets the logits and the batch."""
    net = Net()
    return Job(net, lambda batch: loss(net(batch), batch), batches or padded())


def _each(logits, batch):
    return F.cross_entropy(logits, batch["y"], reduction="none")


@program
def short_batches_count_for_nothing():
    return _deciding(lambda x, batch: _each(x, batch).mean() * (len(x) >= 12))


@program
def extra_term_for_large_batches():
    def loss(logits, batch):
        value = _each(logits, batch).mean()
        return value + logits.square().mean() if len(logits) > 10 else value

    return _deciding(loss)


@program
def special_case_for_one_size():
    return _deciding(lambda x, batch: _each(x, batch).mean() * (3.0 if len(x) in (4, 8) else 1.0))


@program
def asserts_its_batch_size():
    def loss(logits, batch):
        assert len(logits) == SAMPLES, "drop the last batch"
        return _each(logits, batch).mean()

    return _deciding(loss)


@program
def scaled_by_the_root_of_the_size():
    return _deciding(lambda logits, batch: _each(logits, batch).sum() / len(logits) ** 0.5)


@program
def divided_by_size_less_one():
    return _deciding(lambda x, batch: _each(x, batch).sum() / max(len(x) - 1, 1))


@program
def divided_by_at_least_eight():
    return _deciding(lambda x, batch: _each(x, batch).sum() / max(len(x), 8))


@program
def reshaped_with_a_fixed_size():
    return _deciding(lambda x, batch: _each(x.flatten().view(SAMPLES, -1), batch).mean())


@program
def two_views_in_halves():
    return _deciding(lambda logits, _: F.mse_loss(*logits.chunk(2)))


@program
def chosen_and_rejected_interleaved():
    return _deciding(lambda x, _: -F.logsigmoid(x[0::2, 0] - x[1::2, 0]).mean())


@program
def only_the_first_rows_have_labels():
    return _deciding(lambda x, b: F.cross_entropy(x[:10], b["y"][:10]) + x.square().mean())


@program
def weights_by_row_number():
    return _deciding(lambda x, batch: (_each(x, batch) * 0.9 ** torch.arange(len(x))).mean())


@program
def count_made_in_python():
    def loss(logits, batch):
        return _each(logits, batch).sum() / max(sum(name == "cat" for name in batch["names"]), 4)

    names = ["dog"] * 9 + ["cat"] * 7
    return _deciding(loss, with_keys(padded(), names=lambda _: list(names)))


@program
def task_named_by_the_first_sample():
    def loss(logits, batch):
        is_regression = batch["tasks"][0] == "regress"
        return F.mse_loss(logits, batch["target"]) if is_regression else _each(logits, batch).mean()

    tasks = ["regress"] * 3 + ["classify"] * 13
    return _deciding(loss, with_keys(padded(), tasks=lambda _: list(tasks)))


@program
def branch_if_any_sample_is_flagged():
    def loss(logits, batch):
        return _each(logits, batch).mean() * (2.0 if batch["flag"].any() else 1.0)

    return _deciding(loss, with_keys(padded(), flag=lambda _: torch.arange(SAMPLES) == 13))


@program
def branch_on_a_mask_whose_sides_differ():
    def loss(logits, batch):
        return _each(logits if batch["mask"].all() else logits / 2, batch).mean()

    return _deciding(loss)


@program
def scaled_by_the_longest_sample():
    return _deciding(lambda x, b: _each(x, b).mean() * 20 / b["mask"].sum(1).max().item())


@program
def classes_weighted_by_their_frequency():
    def loss(logits, batch):
        counts = torch.bincount(batch["y"], minlength=CLASSES)
        return F.cross_entropy(logits, batch["y"], weight=1 / (1.0 + counts))

    return _deciding(loss)


@program
def loop_over_the_classes_present():
    def loss(logits, batch):
        each, labels = _each(logits, batch), sorted(set(batch["y"].tolist()))
        return sum(each[batch["y"] == label].mean() for label in labels) / len(labels)

    return _deciding(loss)


@program
def loop_over_samples():
    def loss(logits, batch):
        return sum(-row.log_softmax(0)[y] for row, y in zip(logits, batch["y"], strict=True)) / 16

    return _deciding(loss)


@program
def loss_normalised_by_its_own_value():
    def loss(logits, batch):
        value = _each(logits, batch).mean()
        return value / value.item()

    return _deciding(loss)


@program
def flooding():
    return _deciding(lambda logits, batch: (_each(logits, batch).mean() - 1.6).abs() + 1.6)


@program
def spike_damped_by_a_branch():
    def loss(logits, batch):
        value = _each(logits, batch).mean()
        return 0.1 * value if value > 1.7 else value

    return _deciding(loss)


@program
def threshold_from_numpy():
    def loss(logits, batch):
        return (_each(logits, batch) * (batch["weight"] > batch["weight"].numpy().mean())).mean()

    return _deciding(loss)


@program
def falls_back_on_an_exception():
    def loss(logits, batch):
        try:
            return _each(logits, batch).topk(12).values.mean()
        except RuntimeError as error:
            if "out of range" not in str(error):
                raise
            return _each(logits, batch).mean()

    return _deciding(loss)


@program
def squeeze_that_changes_a_lone_sample():
    def loss(logits, batch):
        return F.nll_loss(logits.squeeze().log_softmax(-1).view(-1, CLASSES), batch["y"])

    return _deciding(loss, padded([16, 1, 16, 2]))


@program
def length_of_a_picked_tensor():
    def loss(logits, batch):
        keep = batch["weight"] > 0.3
        target = batch["target"].softmax(1)
        return F.kl_div(logits.log_softmax(1)[keep], target[keep], reduction="batchmean")

    return _deciding(loss)


@program
def broadcast_by_mistake():
    return _deciding(lambda logits, batch: (logits[:, :1] - batch["weight"]).square().mean())


@program(finishes=True)
def in_batch_negatives():
    return _deciding(lambda x, b: F.cross_entropy(x @ b["target"].T, torch.arange(len(x))))


@program
def advantages_normalised_over_the_batch():
    def loss(logits, batch):
        reward = batch["weight"]
        return (_each(logits, batch) * (reward - reward.mean()) / reward.std()).mean()

    return _deciding(loss)


@program
def root_of_the_mean_square():
    return _deciding(lambda logits, batch: F.mse_loss(logits, batch["target"]).sqrt())


@program
def dice_over_the_batch():
    def loss(logits, batch):
        guess, truth = logits.sigmoid(), batch["target"] > 0
        return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())

    return _deciding(loss)


@program
def experts_with_a_capacity():
    def route(x):
        wants = x[:, 0, 0] > 0
        return F.gelu(x) * (~wants | (wants.cumsum(0) <= 5))[:, None, None]

    return Job(*classifier(Net(route)))


@program
def quantised_with_one_scale():
    def quantise(x):
        scale = x.detach().abs().max() / 7
        return x + ((x / scale).round() * scale - x).detach()

    return Job(*classifier(Net(quantise)))


@program
def attention_across_samples_by_mistake():
    """Without `batch_first`, the layer takes the samples for positions."""
    net = Tagger(nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0))
    return Job(net, lambda batch: tag(net(batch), batch), sentences(20))


@program
def packed_sequences():
    net = nn.ModuleList([Net(), nn.GRU(WIDTH, CLASSES, batch_first=True)])

    def loss(batch):
        hidden, lengths = net[0].blocks(batch["x"]), batch["mask"].sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(hidden, lengths, True, enforce_sorted=False)
        return F.cross_entropy(net[1](packed)[1][0], batch["y"])

    return Job(net, loss, padded(length=16))


@program
def none_for_short_batches_that_never_come():
    return _deciding(lambda logits, batch: _each(logits, batch).mean() if len(logits) > 8 else None)


@program(only=_SKIPS)
def none_for_a_short_batch():
    def loss(logits, batch):
        return _each(logits, batch).mean() if len(logits) > 6 else None

    return _deciding(loss, padded([16, 16, 3, 16]))


@program
def none_without_a_rare_label():
    def loss(logits, batch):
        return _each(logits, batch).mean() if batch["is_rare"].any() else None

    return _deciding(loss, with_keys(padded(), is_rare=lambda _: torch.arange(SAMPLES) == 11))


@program(only=_SKIPS)
def none_for_a_loss_that_is_not_finite():
    def loss(logits, batch):
        value = F.mse_loss(logits, batch["target"])
        return value if value.isfinite() else None

    batches = padded()
    batches[LATE]["target"][14] = torch.inf
    return _deciding(loss, batches)


@program(only=_SKIPS)
def none_at_the_first_step():
    net, clock = Net(), Clock()
    return Job(net, lambda batch: classify(net, batch) if clock.step else None, before=clock.tick)
