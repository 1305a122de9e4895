"""Batches in odd containers, and functions that change their batch."""

import collections
import dataclasses
import types

import torch
from torch.nn import functional as F

from differential.parts import (
    CLASSES,
    LATE,
    SAMPLES,
    STEPS,
    Clock,
    Net,
    Tagger,
    classify,
    dense,
    padded,
    sentences,
    tag,
    with_keys,
)
from differential.program import Job, program

_OWN_LOOPS = "step", "map", "wrap", "accelerate"  # the others look into a batch themselves


def _packed(pack, unpack):
    net = Net()
    return Job(net, lambda batch: classify(net, unpack(batch)), [*map(pack, padded())])


def _changing(change):
    net = Net()

    def loss(batch):
        change(batch)
        return classify(net, batch)

    return Job(net, loss)


def _with_extra(loss, **makers):
    """`loss` gets the logits and the batch."""
    net = Net()
    return Job(net, lambda batch: loss(net(batch), batch), with_keys(padded(), **makers))


@program(without=("trainer",))
def named_tuple():
    Sample = collections.namedtuple("Sample", "x mask y target weight")
    return _packed(lambda batch: Sample(**batch), lambda batch: batch._asdict())


@program
def frozen_dataclass():
    Sample = dataclasses.make_dataclass("Sample", ["x", "mask", "y"], frozen=True)
    return _packed(lambda batch: Sample(batch["x"], batch["mask"], batch["y"]), vars)


@program
def nested_lists():
    return _packed(
        lambda batch: [(batch["x"], [batch["mask"]]), None, {"y": batch["y"]}],
        lambda batch: {"x": batch[0][0], "mask": batch[0][1][0], **batch[2]},
    )


@program(only=_OWN_LOOPS)
def plain_object():
    return _packed(lambda batch: types.SimpleNamespace(**batch), vars)


@program
def dict_subclass_with_an_attribute():
    class Tagged(dict):
        scale = 1.0

    def pack(batch):
        batch = Tagged(batch)
        batch.scale = 0.5
        return batch

    return _packed(pack, lambda batch: {**batch, "x": batch["x"] * batch.scale})


@program
def list_of_samples():
    return _packed(
        lambda batch: [{key: batch[key][row] for key in batch} for row in range(SAMPLES)],
        lambda rows: {key: torch.stack([row[key] for row in rows]) for key in rows[0]},
    )


@program(only=_OWN_LOOPS)
def numpy_arrays():
    return _packed(
        lambda batch: {key: value.numpy().copy() for key, value in batch.items()},
        lambda batch: {key: torch.tensor(value) for key, value in batch.items()},
    )


@program
def labels_in_a_numpy_array():
    return _packed(
        lambda batch: batch | {"y": batch["y"].numpy()},
        lambda batch: batch | {"y": torch.as_tensor(batch["y"])},
    )


@program
def time_first_and_square():
    """There are as many positions as samples, so the first axis looks like theirs."""
    net = Net()
    batches = with_keys(dense(length=SAMPLES), x=lambda batch: batch["x"].transpose(0, 1))
    return Job(net, lambda b: classify(net, b | {"x": b["x"].transpose(0, 1)}), batches)


@program
def shared_table_as_long_as_the_batch():
    return _with_extra(
        lambda logits, batch: F.cross_entropy(logits @ batch["table"].T, batch["y"]),
        table=lambda _: torch.randn(SAMPLES, CLASSES),
    )


@program
def settings_in_a_list_as_long_as_the_batch():
    return _with_extra(
        lambda logits, batch: F.cross_entropy(logits * batch["scales"][-1], batch["y"]),
        scales=lambda _: torch.rand(SAMPLES).tolist(),
    )


@program
def indices_of_other_rows():
    return _with_extra(
        lambda logits, batch: F.mse_loss(logits, logits[batch["partner"]] + 1),
        partner=lambda _: torch.randint(2, (SAMPLES,)),
    )


@program
def count_given_with_the_batch():
    return _with_extra(
        lambda logits, batch: F.cross_entropy(logits, batch["y"], reduction="sum") / batch["count"],
        count=lambda _: torch.tensor(21.0),
    )


@program
def boxes_of_different_numbers():
    def loss(logits, batch):
        return F.mse_loss(logits[batch["owner"]], batch["boxes"])

    owners = {"owner": lambda _: torch.randint(SAMPLES, (27,))}
    return _with_extra(loss, boxes=lambda _: torch.randn(27, CLASSES), **owners)


@program
def one_tensor_under_two_keys():
    def loss(logits, batch):
        return F.mse_loss(logits, batch["again"]) * (2 if batch["again"] is batch["target"] else 1)

    return _with_extra(loss, again=lambda batch: batch["target"])


@program
def batch_from_the_closure():
    """The function cuts nothing that it is not given."""
    net, clock, batches = Net(), Clock(), padded()
    return Job(
        net,
        lambda batch: classify(net, batch) + classify(net, batches[clock.step - 1]),
        batches,
        before=clock.tick,
    )


@program
def inputs_scaled_in_place():
    return _changing(lambda batch: batch["x"].mul_(0.5))


@program
def labels_shifted_in_place():
    return _changing(lambda batch: batch["y"].add_(1).remainder_(CLASSES))


@program
def inputs_changed_through_data():
    return _changing(lambda batch: batch["x"].data[:, 0].add_(1))


@program
def entry_replaced():
    return _changing(lambda batch: batch.update(x=batch["x"].tanh()))


@program
def prediction_stored_in_the_batch():
    net = Net()

    def loss(batch):
        logits = net(batch)
        batch["guess"] = logits.argmax(1)
        return F.cross_entropy(logits, batch["y"])

    return Job(net, loss)


@program(only=(*_OWN_LOOPS, "trainer"))  # Lightning's validation would find them gone
def labels_popped():
    net = Net()

    def loss(batch):
        labels = batch.pop("y")
        return F.cross_entropy(net(batch), labels)

    return Job(net, loss)


@program
def write_that_reaches_an_alias_in_the_batch():
    def loss(logits, batch):
        batch["target"].mul_(2)
        return F.mse_loss(logits[:, 0], batch["column"])

    return _with_extra(loss, column=lambda batch: batch["target"][:, 0])


@program
def one_batch_changed_again_and_again():
    job = _changing(lambda batch: batch["x"].mul_(0.8))
    job.batches = job.batches[:1] * STEPS
    return job


@program
def inputs_changed_in_place_late():
    clock = Clock()
    job = _changing(lambda batch: clock.is_late and batch["x"].mul_(0.5))
    job.before = clock.tick
    return job


@program(only=("step", "map", "wrap", "accelerate"))
def batch_without_any_target():
    """Its loss is not a number, and its gradients are zero."""
    net, batches = Tagger(), sentences()
    batches[LATE]["labels"].fill_(-100)
    return Job(net, lambda batch: tag(net(batch), batch), batches)
