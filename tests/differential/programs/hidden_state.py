"""State that a walk of closures and attributes does not find, and arithmetic at the edges."""

import configparser
import enum
import functools
import hashlib
import operator
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from differential.parts import (
    LATE,
    WIDTH,
    Net,
    Tagger,
    classifier,
    classify,
    dense,
    padded,
    sentences,
    with_keys,
)
from differential.program import Job, program

_threshold = 0.0


def _curriculum(threshold, before):
    """The count of the batch's tokens depends on `threshold()`."""
    net = Tagger()

    def loss(batch):
        each = F.cross_entropy(net(batch).transpose(1, 2), batch["labels"], reduction="none")
        kept = batch["mask"] * (batch["weight"] > threshold())[:, None]
        return (each * kept).sum() / kept.sum()

    batches = with_keys(sentences(), weight=lambda batch: torch.rand(len(batch["y"])))
    return Job(net, loss, batches, before=before)


@program
def threshold_from_an_event():
    event = threading.Event()
    return _curriculum(lambda: 0.5 * event.is_set(), lambda step: step == LATE and event.set())


@program
def threshold_from_a_config_parser():
    config = configparser.ConfigParser()
    return _curriculum(
        lambda: config.getfloat("data", "threshold"),
        lambda step: config.read_dict({"data": {"threshold": step / 6}}),
    )


@program
def threshold_from_globals():
    return _curriculum(
        lambda: globals()["_threshold"], lambda step: globals().update(_threshold=step / 6)
    )


@program
def threshold_from_an_attrgetter():
    settings, read = type("Settings", (), {})(), operator.attrgetter("hardness")
    return _curriculum(lambda: read(settings), lambda step: setattr(settings, "hardness", step / 6))


@program
def threshold_from_a_flag_file():
    flag = Path("harder")
    return _curriculum(lambda: 0.5 * flag.exists(), lambda step: step == LATE and flag.touch())


@program
def threshold_from_the_seed():
    return _curriculum(lambda: torch.initial_seed() / 6, torch.manual_seed)


@program
def threshold_from_numbers_with_equal_hashes():
    box = SimpleNamespace()
    return _curriculum(
        lambda: -box.level / 4, lambda step: setattr(box, "level", np.int64(-1 - step % 2))
    )


def _inside_a_block(act, observe=lambda: None):
    return Job(*classifier(Net(lambda x: x.tanh() * (act() or 1))), observe=observe)


@program
def scale_from_a_sobol_engine():
    engine = torch.quasirandom.SobolEngine(1)
    return _inside_a_block(lambda: 1 + engine.draw(1).item(), lambda: engine.num_generated)


@program
def scale_from_a_spawned_generator():
    parent = np.random.default_rng(0)
    return _inside_a_block(lambda: parent.spawn(1)[0].random())


@program
def list_behind_a_cache():
    get = functools.cache(list)
    return _inside_a_block(lambda: get().append(1), lambda: len(get()))


@program
def list_behind_a_bounded_cache():
    get = functools.lru_cache(2)(lambda: [0])
    return _inside_a_block(lambda: get().append(1), lambda: len(get()))


@program
def counter_on_an_enum_member():
    phase = enum.Enum("Phase", "TRAIN").TRAIN
    phase.calls = 0

    def count():
        phase.calls += 1

    return _inside_a_block(count, lambda: phase.calls)


@program
def running_checksum():
    checksum = hashlib.sha256()
    return _inside_a_block(lambda: checksum.update(b"call"), checksum.hexdigest)


@program
def calls_of_a_mock():
    mock = Mock(return_value=None)
    return _inside_a_block(lambda: mock(), lambda: mock.call_count)


@program
def random_projection_in_a_cache():
    projection = functools.cache(lambda: torch.randn(WIDTH, WIDTH) / 8)
    net = Net()
    return Job(net, lambda batch: classify(net, batch | {"x": batch["x"] @ projection()}))


@program(only=("step", "map", "wrap"))
def attribute_on_a_tensor_of_the_batch():
    net, batches = Net(), padded()
    for batch in batches:
        batch["weight"].scale = 0.5
    return Job(net, lambda b: classify(net, b) * getattr(b["weight"], "scale", 1), batches)


@program(only=("step", "wrap", "accelerate"), finishes=True)
def scale_computed_before_the_step():
    net, box = Net(), SimpleNamespace()
    return Job(
        net,
        lambda batch: classify(net, batch) * box.scale,
        before=lambda _: setattr(box, "scale", net.head.bias.exp().sum()),
    )


@program(splits=True)
def penalty_added_in_place_after_a_summing_module():
    net, criterion = Net(), nn.CrossEntropyLoss(reduction="sum")

    def loss(batch):
        total = criterion(net(batch), batch["y"])
        total += 0.1 * sum(weight.square().sum() for weight in net.parameters())
        return total

    return Job(net, loss, dense())


@program
def count_stored_in_an_integer_tensor():
    net = Net()

    def loss(batch):
        counts = torch.zeros(1, dtype=torch.long)
        counts[0] = (batch["y"] > 1).sum()
        return classify(net, batch), {"counts": counts}

    return Job(net, loss, dense())


@program(splits=True, only=("step", "map"))
def ids_handed_back():
    net = Net()
    batches = with_keys(dense(), ids=lambda batch: [f"id {int(label)}" for label in batch["y"]])
    extras = {"key": torch.tensor(2**60 + 1)}
    return Job(net, lambda b: (classify(net, b), extras | {"ids": b["ids"]}), batches)
