"""Values beside the loss. Each must be the whole batch's, never a guess from micro-batches."""

import collections

import torch
from torch.nn import functional as F

from differential.parts import (
    CLASSES,
    SAMPLES,
    Net,
    Tagger,
    classify,
    sentences,
    tag,
)
from differential.program import Job, program


def _returning(extras):
    """Its loss is a mean over tokens. `extras` gets the logits, the loss and the batch."""
    net = Tagger()

    def loss(batch):
        logits = net(batch)
        value = tag(logits, batch)
        return value, extras(logits.detach(), value.detach(), batch)

    return Job(net, loss, sentences())


@program
def loss_as_a_float():
    return _returning(lambda _, loss, __: {"value": loss.item()})


@program
def count_as_an_int():
    return _returning(lambda _, __, batch: {"tokens": int(batch["mask"].sum())})


@program
def batch_size_beside_a_constant():
    """Micro-batches of five samples would make them look alike."""
    return _returning(lambda logits, *_: {"size": len(logits), "classes": CLASSES})


@program
def padded_width():
    return _returning(lambda logits, *_: {"width": logits.shape[1]})


@program
def share_of_padding():
    return _returning(lambda _, __, batch: {"full": batch["mask"].double().mean()})


@program
def perplexity():
    return _returning(lambda _, loss, __: {"perplexity": loss.exp()})


@program
def largest_logit():
    return _returning(lambda logits, *_: {"largest": logits[:, 0].max()})


@program
def spread_and_median():
    return _returning(lambda x, *_: {"spread": x[:, 0, 0].std(), "median": x[:, 0, 0].median()})


@program
def precision_as_a_ratio_of_counts():
    def extras(logits, _, batch):
        said = logits[:, 0, 0] > 0
        return {"precision": (said & (batch["y"] > 1)).sum() / (said.sum() + 1)}

    return _returning(extras)


@program
def flag_for_any_sample():
    return _returning(lambda _, __, b: {"has_long": bool(b["mask"][:, -1].any())})


@program
def formatted_text():
    return _returning(lambda logits, loss, _: {"text": f"{len(logits)} rows: {loss:.4f}"})


@program
def list_for_each_sample():
    return _returning(lambda logits, *_: {"first": logits[:, 0].argmax(1).tolist()})


@program
def numpy_means_of_classes():
    return _returning(lambda logits, *_: {"means": logits[:, 0].numpy().mean(0)})


@program
def vector_as_long_as_the_batch():
    """Its entries belong to classes, not to samples."""
    return _returning(lambda logits, *_: {"sums": logits[:, 0, :SAMPLES].sum(0)})


@program
def samples_on_the_second_axis():
    return _returning(lambda logits, *_: {"by_class": logits[:, 0].T})


@program
def logits_at_every_position():
    return _returning(lambda logits, *_: {"logits": logits})


@program
def predictions_of_real_tokens_only():
    return _returning(lambda logits, _, b: {"guesses": logits.argmax(2)[b["mask"].bool()]})


@program
def index_of_the_worst_sample():
    return _returning(lambda logits, *_: {"worst": logits[:, 0].sum(1).argmin()})


@program
def row_numbers():
    return _returning(lambda logits, *_: {"rows": torch.arange(len(logits))})


@program
def first_sample_as_an_example():
    return _returning(lambda logits, *_: {"example": logits[0, 0]})


@program
def distinct_labels():
    return _returning(lambda _, __, batch: {"labels": batch["y"].unique()})


@program
def similarities_between_samples():
    return _returning(lambda logits, *_: {"pairs": logits[:, 0] @ logits[:, 0].T})


@program
def key_for_each_class_present():
    return _returning(lambda _, __, b: {f"class_{label}": 1.0 for label in set(b["y"].tolist())})


@program
def nested_named_tuple():
    Parts = collections.namedtuple("Parts", "loss first missing")
    return _returning(lambda logits, loss, _: {"parts": [Parts(loss, logits[:, 0], None)]})


@program
def statistic_of_the_weights():
    net = Net()
    return Job(net, lambda batch: (classify(net, batch), {"norm": net.head.weight.norm().detach()}))


@program(without=("trainer",))
def loss_of_shape_one():
    net = Net()
    return Job(net, lambda batch: F.mse_loss(net(batch), batch["target"]).reshape(1))
