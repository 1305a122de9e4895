"""Functions that change something outside the model. Each effect must happen once."""

import array
import collections
import contextvars
import copy
import csv
import heapq
import io
import itertools
import json
import logging
import os
import queue
import sys
import threading
import types

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from differential.parts import (
    CLASSES,
    SAMPLES,
    WIDTH,
    Net,
    classifier,
    classify,
    padded,
    pool,
    with_keys,
)
from differential.program import Job, program

_calls = 0
_temperature = contextvars.ContextVar("temperature")


def _noting(note, observe, **fields):
    """An ordinary classifier whose function also calls `note(logits, batch)`."""
    net = Net()

    def loss(batch):
        logits = net(batch)
        note(logits.detach(), batch)
        return F.cross_entropy(logits, batch["y"])

    return Job(net, loss, observe=observe, **fields)


@program
def list_of_predictions():
    seen = []
    return _noting(lambda logits, _: seen.append(logits.argmax(1)), lambda: seen)


@program
def list_that_keeps_its_length():
    recent = [None, None]

    def note(logits, _):
        recent.reverse()
        recent[0] = logits

    return _noting(note, lambda: recent)


@program
def nested_dict_of_totals():
    totals = {"train": {"samples": 0, "batches": 0}}

    def note(logits, _):
        totals["train"]["samples"] += len(logits)
        totals["train"]["batches"] += 1

    return _noting(note, lambda: totals)


@program
def defaultdict_filled_by_reading():
    sizes = collections.defaultdict(list)
    return _noting(lambda logits, _: sizes[len(logits)], lambda: sizes)


@program
def counter_of_labels():
    counts = collections.Counter()
    return _noting(lambda _, batch: counts.update(batch["y"].tolist()), lambda: counts)


@program
def set_of_shapes():
    shapes = set()
    return _noting(lambda _, batch: shapes.add(tuple(batch["x"].shape)), lambda: shapes)


@program
def bounded_deque():
    window = collections.deque(maxlen=3)
    return _noting(lambda logits, _: window.append(logits.mean()), lambda: window)


@program
def heap_of_hardest_samples():
    heap = []

    def note(logits, batch):
        for value in F.cross_entropy(logits, batch["y"], reduction="none").tolist():
            (heapq.heappush if len(heap) < 20 else heapq.heappushpop)(heap, value)

    return _noting(note, lambda: heap)


@program
def order_of_an_ordered_dict():
    turns = collections.OrderedDict(a=0.5, b=1.0, c=2.0)
    net = Net()

    def loss(batch):
        key = next(iter(turns))
        turns.move_to_end(key)
        return turns[key] * classify(net, batch)

    return Job(net, loss, observe=lambda: list(turns))


@program(finishes=True)
def warm_up_in_a_closure():
    net, calls = Net(), 0

    def loss(batch):
        nonlocal calls
        calls += 1
        return classify(net, batch) * min(calls / 5, 1.0)

    return Job(net, loss, observe=lambda: calls)


@program
def global_counter():
    global _calls
    _calls = 0

    def note(*_):
        global _calls
        _calls += 1

    return _noting(note, lambda: _calls)


@program
def attribute_of_a_python_module():
    settings = types.ModuleType("settings")
    settings.tokens = 0

    def note(_, batch):
        settings.tokens += batch["mask"].numel()

    return _noting(note, lambda: settings.tokens)


@program
def class_attribute():
    class Statistics:
        calls = 0

        @classmethod
        def note(cls, *_):
            cls.calls += 1

    return _noting(Statistics.note, lambda: Statistics.calls)


@program
def function_attribute():
    def note(logits, _):
        note.largest = max(note.largest, len(logits))

    note.largest = 0
    return _noting(note, lambda: note.largest)


@program
def mutable_default_argument():
    def note(logits, _, sizes=[]):  # noqa: B006
        sizes.append(len(logits))

    return _noting(note, lambda: note.__defaults__)


@program
def meter_with_slots():
    class Meter:
        __slots__ = ("count", "total")

        def update(self, logits, _):
            self.total += logits.square().mean()
            self.count += 1

    meter = Meter()
    meter.total = meter.count = 0
    return _noting(meter.update, lambda: (meter.total, meter.count))


@program
def callable_object_with_state():
    class Annealed:
        def __init__(self, net):
            self.net, self.temperature = net, 4.0

        def __call__(self, batch):
            self.temperature *= 0.7
            return F.cross_entropy(self.net(batch) / self.temperature, batch["y"])

    loss = Annealed(Net())
    return Job(loss.net, loss, observe=lambda: loss.temperature)


@program
def attribute_found_by_name():
    totals, names = types.SimpleNamespace(), ["rows", "columns"]

    def note(logits, _):
        for name, size in zip(names, logits.shape, strict=True):
            setattr(totals, name, getattr(totals, name, 0) + size)

    return _noting(note, lambda: vars(totals))


@program
def thread_local_counter():
    local = threading.local()
    local.calls = 0

    def note(*_):
        local.calls += 1

    return _noting(note, lambda: local.calls)


@program
def context_variable():
    net = Net()
    _temperature.set(3.0)

    def loss(batch):
        _temperature.set(0.8 * _temperature.get())
        return F.cross_entropy(net(batch) / _temperature.get(), batch["y"])

    return Job(net, loss, observe=_temperature.get)


@program
def numpy_confusion_matrix():
    matrix = np.zeros((CLASSES, CLASSES), int)

    def note(logits, batch):
        np.add.at(matrix, (batch["y"].numpy(), logits.argmax(1).numpy()), 1)

    return _noting(note, lambda: matrix)


@program
def numpy_array_behind_a_tensor():
    totals = np.zeros(CLASSES)
    alias = torch.from_numpy(totals)
    return _noting(lambda logits, _: alias.mul_(0.5).add_(logits.mean(0)), lambda: totals)


@program
def bytearray_and_array():
    marks, sizes = bytearray(), array.array("i")

    def note(logits, _):
        marks.extend(b"x")
        sizes.append(len(logits))

    return _noting(note, lambda: (marks, sizes.tolist()))


@program
def tensor_total_in_place():
    total = torch.zeros(())
    return _noting(lambda logits, _: total.add_(logits.abs().sum()), lambda: total)


@program
def tensor_written_through_out():
    largest = torch.full((CLASSES,), -9.0)
    return _noting(
        lambda logits, _: torch.lerp(largest, logits.amax(0), 0.5, out=largest), lambda: largest
    )


@program
def memory_bank_by_index():
    """Temporal ensembling: each sample's target is the average of its earlier outputs."""
    net, bank = Net(), torch.zeros(24, CLASSES)

    def loss(batch):
        logits = net(batch)
        bank[batch["index"]] = 0.6 * bank[batch["index"]] + 0.4 * logits.detach()
        return F.cross_entropy(logits, batch["y"]) + F.mse_loss(logits, bank[batch["index"]])

    batches = with_keys(padded(), index=lambda _: torch.randperm(24)[:SAMPLES])
    return Job(net, loss, batches, observe=lambda: bank)


@program
def torchmetrics_update():
    import torchmetrics

    metric = torchmetrics.ConfusionMatrix("multiclass", num_classes=CLASSES)
    return _noting(
        lambda logits, batch: metric.update(logits, batch["y"]),
        lambda: (metric.confmat, metric.update_count),
    )


@program
def torchmetrics_with_list_state():
    import torchmetrics

    metric = torchmetrics.CatMetric()
    return _noting(lambda logits, _: metric(logits[:, 0]), lambda: metric.value)


@program(finishes=True)
def prints_a_line():
    return _noting(lambda logits, _: print(f"{len(logits)} rows, {logits.mean():.5f}"), list)


@program
def writes_a_dot_to_stdout():
    return _noting(lambda *_: sys.stdout.write("."), list)


@program
def logs_a_message():
    logger, stream = logging.Logger("training"), io.StringIO()
    logger.addHandler(logging.StreamHandler(stream))
    return _noting(lambda logits, _: logger.info("batch of %d", len(logits)), stream.getvalue)


@program
def appends_to_a_file():
    def note(logits, _):
        with open("log.jsonl", "a") as file:
            json.dump({"rows": len(logits)}, file)

    return _noting(note, list)


@program
def writes_through_a_csv_writer():
    stream = io.StringIO()
    writer = csv.writer(stream)
    return _noting(lambda logits, _: writer.writerow(logits.shape), stream.getvalue)


@program
def makes_a_folder_for_each_call():
    return _noting(
        lambda *_: os.makedirs(f"dumps/{len(os.listdir('dumps'))}"),
        lambda: sorted(os.listdir("dumps")),
        before=lambda _: os.makedirs("dumps", exist_ok=True),
    )


@program
def puts_on_a_queue():
    messages = queue.Queue()
    return _noting(lambda logits, _: messages.put(logits.shape), lambda: list(messages.queue))


@program
def puts_on_a_simple_queue():
    messages = queue.SimpleQueue()
    return _noting(lambda *_: messages.put("step"), messages.qsize)


@program
def counts_with_itertools():
    net, steps = Net(), itertools.count(1)
    return Job(net, lambda batch: classify(net, batch) / next(steps), observe=lambda: repr(steps))


@program
def schedule_from_a_generator():
    def schedule():
        weight = 1.0
        while True:
            weight *= 0.8
            yield weight

    net, weights = Net(), schedule()
    return Job(net, lambda batch: next(weights) * classify(net, batch))


@program
def unlabelled_batches_from_an_iterator():
    net, unlabelled = Net(), itertools.cycle(padded([3] * 7))

    def loss(batch):
        return classify(net, batch) + net(next(unlabelled)).softmax(1).square().mean()

    return Job(net, loss)


@program
def pops_its_coefficient():
    net, coefficients = Net(), [0.1 * count for count in range(1, 12)]
    return Job(
        net, lambda batch: coefficients.pop() * classify(net, batch), observe=lambda: coefficients
    )


def _mean_teacher(update):
    net = Net()
    teacher = copy.deepcopy(net).requires_grad_(False)

    def loss(batch):
        with torch.no_grad():
            update([*teacher.head.parameters()], [*net.head.parameters()])
            target = teacher(batch)
        logits = net(batch)
        return F.cross_entropy(logits, batch["y"]) + F.mse_loss(logits, target)

    return Job(net, loss, observe=lambda: teacher.head)


@program
def teacher_updated_by_foreach():
    return _mean_teacher(lambda slow, fast: torch._foreach_lerp_(slow, fast, 0.3))


@program
def teacher_rebound_through_data():
    def update(slow, fast):
        for average, weight in zip(slow, fast, strict=True):
            average.data = 0.7 * average.data + 0.3 * weight.data

    return _mean_teacher(update)


@program
def teacher_written_through_data():
    def update(slow, fast):
        for average, weight in zip(slow, fast, strict=True):
            average.data.mul_(0.7).add_(weight.data, alpha=0.3)

    return _mean_teacher(update)


@program(finishes=True)
def critic_with_batch_norm():
    net, critic = Net(), nn.Sequential(nn.BatchNorm1d(CLASSES), nn.Linear(CLASSES, 1))
    return Job(net, lambda batch: F.softplus(critic(net(batch))).mean(), observe=lambda: critic)


@program
def critic_that_collects_gradients():
    """Nothing clears them, so an undone attempt must take its own back."""
    net, critic = Net(), nn.Linear(CLASSES, 1)
    return Job(net, lambda batch: F.softplus(critic(net(batch))).mean(), observe=lambda: critic)


@program(needs_grad=True)
def critic_trained_inside_the_function():
    net, critic = Net(), nn.Linear(CLASSES, 1)
    optimizer = torch.optim.SGD(critic.parameters(), 0.1, momentum=0.5)

    def loss(batch):
        fake = net(batch)
        optimizer.zero_grad()
        (critic(fake.detach()) - critic(batch["target"])).mean().backward()
        optimizer.step()
        return -critic(fake).tanh().mean()

    return Job(net, loss, observe=lambda: critic)


@program
def ring_of_negatives():
    net, ring, cursor = Net(), torch.randn(40, CLASSES), [0]

    def loss(batch):
        query = F.normalize(net(batch))
        logits = torch.cat([(query * batch["target"]).sum(1, True), query @ ring.clone().T], 1)
        ring[(cursor[0] + torch.arange(len(query))) % len(ring)] = query.detach()
        cursor[0] += len(query)
        return -logits.log_softmax(1)[:, 0].mean()

    return Job(net, loss, observe=lambda: (ring, cursor))


@program
def hidden_state_carried_between_batches():
    net, carried = Net(), {"state": torch.zeros(SAMPLES, WIDTH)}

    def loss(batch):
        state = (net.features(batch) + carried["state"]).tanh()
        carried["state"] = state.detach()
        return F.cross_entropy(net.head(state), batch["y"])

    return Job(net, loss, observe=lambda: carried)


@program
def features_passed_on_by_a_forward_hook():
    net, taps = Net(), {}
    net.blocks[1].register_forward_hook(lambda _, __, output: taps.update(middle=output))

    def loss(batch):
        return classify(net, batch) + pool(taps["middle"], batch["mask"]).square().mean()

    return Job(net, loss, observe=lambda: taps and taps["middle"][:, 0, 0])


@program
def pre_hook_counts_rows():
    net, rows = Net(), []
    net.blocks[0].up.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return Job(*classifier(net), observe=lambda: rows)


@program
def scheduler_stepped_inside():
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.ones(1)], 1.0), 0.7)
    net = Net()

    def loss(batch):
        scheduler.step()
        return scheduler.get_last_lr()[0] * classify(net, batch)

    return Job(net, loss, observe=lambda: scheduler.last_epoch)


@program
def effect_in_a_worker_thread():
    sizes = []

    def note(logits, _):
        worker = threading.Thread(target=sizes.append, args=(len(logits),))
        worker.start()
        worker.join()

    return _noting(note, lambda: sizes)
