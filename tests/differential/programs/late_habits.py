"""Functions that look harmless at first, and are being split or recomputed when they change."""

import io
import itertools
import logging
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from differential.parts import (
    CLASSES,
    HIDDEN,
    LATE,
    SAMPLES,
    Clock,
    Net,
    Through,
    classifier,
    classify,
    dense,
    padded,
    with_keys,
)
from differential.program import Job, program


def _late_in_loss(change, observe=list, batches=None):
    """From the third step on, the logits pass through `change`."""
    net, clock = Net(), Clock()

    def loss(batch):
        logits = net(batch)
        return F.cross_entropy(change(logits) if clock.is_late else logits, batch["y"])

    return Job(net, loss, batches or padded(), observe, before=clock.tick)


def _late_in_block(change, observe=list):
    """From the third step on, a block's activations pass through `change`."""
    clock = Clock()
    net = Net(lambda x: F.gelu(change(x) if clock.is_late else x))
    return Job(*classifier(net), observe=observe, before=clock.tick)


def _also(effect):
    def change(value):
        effect(value.detach())
        return value

    return change


def _flagged(effect, observe=list):
    """`effect` runs for a batch that has a flagged sample: the third has two, far apart."""
    net, batches = Net(), with_keys(padded(), flag=lambda _: torch.zeros(SAMPLES, dtype=torch.bool))
    batches[LATE]["flag"][[1, 14]] = True

    def loss(batch):
        if batch["flag"].any():
            effect(batch)
        return classify(net, batch)

    return Job(net, loss, batches, observe)


@program
def starts_appending():
    seen = []
    return _late_in_loss(_also(seen.append), lambda: seen)


@program
def starts_appending_in_a_dense_batch():
    sizes = []
    return _late_in_loss(_also(lambda x: sizes.append(len(x))), lambda: sizes, dense())


@program
def starts_printing():
    return _late_in_loss(_also(lambda logits: print("rows:", len(logits))))


@program
def starts_saving_a_file():
    return _late_in_loss(_also(lambda logits: np.save("guesses.npy", logits.argmax(1).numpy())))


@program
def starts_taking_from_an_iterator():
    scales = iter([0.5 + 0.1 * count for count in range(50)])
    return _late_in_loss(lambda logits: logits * next(scales), scales.__length_hint__)


@program
def starts_writing_an_outside_tensor():
    centre = torch.zeros(CLASSES)
    return _late_in_loss(lambda x: x - centre.lerp_(x.detach().mean(0), 0.5), lambda: centre)


@program
def starts_drawing_a_shared_number():
    return _late_in_loss(lambda logits: logits * random.uniform(0.5, 2))


@program
def starts_coupling_samples():
    return _late_in_loss(lambda logits: logits - logits.mean(0))


@program
def starts_reading_its_size():
    """The operators stay the same."""
    net, clock = Net(), Clock()

    def loss(batch):
        return classify(net, batch) * (len(batch["y"]) / 10 if clock.is_late else 1.0)

    return Job(net, loss, before=clock.tick)


@program
def softmax_moves_to_the_axis_of_samples():
    net, clock = Net(), Clock()

    def loss(batch):
        return F.nll_loss(net(batch).log_softmax(0 if clock.is_late else 1), batch["y"])

    return Job(net, loss, before=clock.tick)


@program
def same_operators_on_other_tensors():
    """Which of two counts divides which sum changes, and nothing else."""
    net, clock = Net(), Clock()

    def loss(batch):
        logits = net(batch)
        counts = [batch["weight"].sum(), batch["target"].abs().sum()]
        sums = logits.square().sum(), F.cross_entropy(logits, batch["y"], reduction="sum")
        first, second = reversed(counts) if clock.is_late else counts
        return 0.1 * sums[0] / first + sums[1] / second

    return Job(net, loss, before=clock.tick)


@program
def callback_added_to_a_list():
    net, callbacks, seen = Net(), [], []

    def loss(batch):
        for callback in callbacks:
            callback(batch["y"])
        return classify(net, batch)

    def before(step):
        if step == LATE:
            callbacks.append(seen.append)

    return Job(net, loss, observe=lambda: seen, before=before)


@program
def logger_turned_up():
    logger, stream, net = logging.Logger("quiet", logging.INFO), io.StringIO(), Net()
    handler = logging.StreamHandler(stream)
    logger.addHandler(handler)

    def loss(batch):
        logger.info("one more batch")
        return classify(net, batch)

    def before(step):
        handler.setLevel(logging.INFO if step >= LATE else logging.ERROR)

    return Job(net, loss, observe=stream.getvalue, before=before)


@program
def prints_every_third_call():
    net, calls = Net(), itertools.count(1)

    def loss(batch):
        if next(calls) % 3 == 0:
            print("still training")
        return classify(net, batch)

    return Job(net, loss)


@program
def warns_of_a_flagged_sample():
    return _flagged(lambda _: print("a flagged sample"))


@program
def counts_batches_with_a_flagged_sample():
    counts = {"batches": 0}
    return _flagged(lambda _: counts.update(batches=counts["batches"] + 1), lambda: counts)


@program
def appends_only_for_a_whole_batch():
    """No micro-batch shows the effect."""
    net, clock, seen = Net(), Clock(), []

    def loss(batch):
        if clock.is_late and len(batch["y"]) == SAMPLES:
            seen.append(batch["y"].sum())
        return classify(net, batch)

    return Job(net, loss, observe=lambda: seen, before=clock.tick)


@program
def branch_for_a_larger_batch_that_comes_late():
    net = Net()

    def loss(batch):
        return classify(net, batch, label_smoothing=0.3 if len(batch["y"]) > 14 else 0.0)

    return Job(net, loss, padded([12, 12, 20, 12]))


@program(only=("step", "map", "wrap", "lightning", "accelerate"))
def batch_norm_leaves_evaluation_mode():
    norm = nn.BatchNorm1d(HIDDEN)
    return Job(*classifier(Net(Through(norm))), before=lambda step: norm.train(step >= LATE))


@program
def forward_replaced_on_the_instance():
    net = Net()

    def before(step):
        if step == LATE:
            forward = net.head.forward
            net.head.forward = lambda x: forward(x / x.norm() * 10)

    return Job(*classifier(net), before=before)


@program
def hook_added_to_a_layer():
    net, shapes = Net(), []

    def before(step):
        if step == LATE:
            net.blocks[1].up.register_forward_hook(lambda _, __, out: shapes.append(out.shape))

    return Job(*classifier(net), observe=lambda: shapes, before=before)


@program
def block_starts_counting():
    calls = [0]
    return _late_in_block(_also(lambda _: calls.append(calls.pop() + 1)), lambda: calls)


@program
def block_starts_printing():
    return _late_in_block(_also(lambda x: print(tuple(x.shape))))


@program
def block_starts_writing_an_array():
    totals = np.zeros(2)
    return _late_in_block(_also(lambda x: np.add(totals, x.shape[:2], out=totals)), lambda: totals)


@program
def block_starts_drawing_from_numpy():
    return _late_in_block(lambda x: x * np.random.uniform(0.5, 2))


@program
def block_starts_drawing_from_its_own_generator():
    generator = torch.Generator().manual_seed(2)
    return _late_in_block(lambda x: x + torch.randn(HIDDEN, generator=generator))


@program
def block_starts_adding_to_a_tensor():
    total = torch.zeros(())
    return _late_in_block(_also(lambda x: total.add_(x[:, 0].mean())), lambda: total)


@program(needs_grad=True)
def starts_normalising_a_gradient():
    def change(logits):
        logits.register_hook(lambda gradient: gradient / gradient.norm())
        return logits

    return _late_in_loss(change)


@program(raises=True)
def raises_its_own_error_late():
    def change(_):
        raise KeyError("no such task")

    return _late_in_loss(change)
