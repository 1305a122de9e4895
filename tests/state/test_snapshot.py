"""A snapshot puts back everything that a function can reach, and says what has changed."""

import array
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import os
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import vramgov
from state.snapshots import abort, new_tracker, snapshot_of, watched
from support.processes import also_on_card
from support.training import DEVICE, needs_values
from vramgov import _torch

pytestmark = also_on_card

LARGE = 1 << 19  # floats, which is more than is copied unasked
COUNT = 0


def in_a_global():
    def change():
        global COUNT
        COUNT += 1

    return change, lambda: COUNT


def in_a_new_global():
    def change():
        global LATE
        LATE = 1

    return change, lambda: globals().get("LATE")


def in_a_cell():
    count = 0

    def change():
        nonlocal count
        count += 1

    return change, lambda: count


def in_a_default():
    def change(seen=[], *, more={}):  # noqa: B006
        seen.append(1)
        more[len(more)] = 1

    return change, lambda: copy.deepcopy((change.__defaults__, change.__kwdefaults__))


def in_a_function_attribute():
    def change():
        change.calls += 1

    change.calls = 0
    return change, lambda: change.calls


def in_a_class():
    class Base:
        calls = 0

        @classmethod
        def count(cls):
            Base.calls += 1
            cls.last = 1

    class Derived(Base):
        pass

    return Derived().count, lambda: (Base.calls, hasattr(Derived, "last"))


def on_torch_itself():
    torch.steps_taken, torch.nn.functional.losses_seen = 0, []

    def change():
        torch.steps_taken += 1
        torch.nn.functional.losses_seen.append(1)

    return change, lambda: (torch.steps_taken, len(torch.nn.functional.losses_seen))


def new_on_a_librarys_module():
    vars(np).pop("calls_made", None)

    def change():
        np.calls_made = getattr(np, "calls_made", 0) + 1

    return change, lambda: vars(np).get("calls_made")


def on_a_librarys_class():
    nn.Softsign.calls_made = 0

    def change():
        nn.Softsign.calls_made += 1

    return change, lambda: nn.Softsign.calls_made


def in_slots():
    @dataclasses.dataclass(slots=True)
    class Meter:
        total: int = 0
        seen: list = dataclasses.field(default_factory=list)

        def __call__(self):
            self.total += 1
            self.seen.append(1)

    meter = Meter()
    return meter, lambda: (meter.total, len(meter.seen))


def behind_a_property():
    class Holder:
        def __init__(self):
            self._inner = types.SimpleNamespace(calls=0)

        @property
        def inner(self):
            return self._inner

    holder = Holder()

    def change():
        holder.inner.calls += 1

    return change, lambda: holder.inner.calls


def behind_a_computed_name():
    holder = types.SimpleNamespace(seen_0=[])
    return lambda: getattr(holder, f"seen_{0}").append(1), lambda: repr(holder)


def behind_a_weak_reference():
    class Meter:
        calls = 0

    meter = Meter()
    reference, proxy = weakref.ref(meter), weakref.proxy(other := Meter())

    def change():
        reference().calls += 1
        proxy.calls += 1

    return change, lambda: (meter.calls, other.calls)


def in_a_partial():
    seen = []
    return functools.partial(seen.append, 1), lambda: len(seen)


def behind_a_decorator():
    seen = []
    return torch.no_grad()(lambda: seen.append(1)), lambda: len(seen)


def in_containers():
    held = (
        collections.deque([1, 2], maxlen=2),
        collections.OrderedDict(a=1, b=2),
        collections.defaultdict(list),
        collections.UserDict(),
        {1},
    )

    def change():
        held[0].append(3)
        held[1].move_to_end("a")
        held[2]["key"].append(1)
        held[3]["key"] = 1
        held[4].add(2)

    return change, lambda: repr(held)


def in_arrays():
    arrays = np.zeros((2, 2)).T, bytearray(2), array.array("i", [0])

    def change():
        for values in arrays:
            values[0] += 1

    return change, lambda: repr(arrays)


def in_local_storage():
    local, variable = threading.local(), contextvars.ContextVar("count", default=0)

    def change():
        local.count = 1
        variable.set(variable.get() + 1)

    return change, lambda: (dict(vars(local)), variable.get())


def in_a_modules_structure():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())

    def change():
        model.eval()[0].register_forward_hook(lambda *_: None)
        model[0].bias = nn.Parameter(torch.ones(2))
        model[0].weight.register_hook(lambda gradient: gradient)
        model[0].register_buffer("extra", torch.ones(1))
        model[1] = nn.ReLU()

    def read():
        layer = model[0]
        hooks = len(layer._forward_hooks), len(layer.weight._backward_hooks or ())
        return repr(model), model.training, hooks, id(layer.bias), [*model.state_dict()]

    return change, read


def in_requires_grad():
    layer = nn.Linear(2, 2)
    return lambda: layer.requires_grad_(False), lambda: layer.weight.requires_grad


def in_a_running_total():
    total, weight = torch.zeros(()), nn.Parameter(torch.ones(()))
    return lambda: total.add_(weight), lambda: (total.item(), total.requires_grad)


def in_a_tensors_shape():
    values = torch.arange(4.0)
    return lambda: values.unsqueeze_(0), values.tolist


def in_assigned_data():
    teacher = nn.Linear(2, 2)

    def change():
        for weight in teacher.parameters():
            weight.data = weight.detach() * 0.5

    return change, lambda: (teacher.weight.tolist(), teacher.weight.data_ptr())


def in_batch_statistics():
    norm = nn.BatchNorm1d(2)
    return lambda: norm(torch.eye(2)), lambda: repr(norm.state_dict())


def in_a_metric():
    torchmetrics = pytest.importorskip("torchmetrics")
    metrics = torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()])
    metrics.update(torch.ones(2))
    metrics.update(torch.ones(2))
    return lambda: metrics(torch.rand(2)), lambda: repr(metrics.compute())


PLACES = [
    *(in_a_global, in_a_new_global, in_a_cell, in_a_default, in_a_function_attribute, in_a_class),
    *(in_slots, behind_a_property, behind_a_computed_name, behind_a_weak_reference, in_a_partial),
    *(behind_a_decorator, in_containers, in_arrays, in_local_storage, in_a_modules_structure),
    *(in_requires_grad, in_a_running_total, in_a_tensors_shape, in_assigned_data),
    *(in_batch_statistics, in_a_metric),
    *(on_torch_itself, new_on_a_librarys_module, on_a_librarys_class),
]


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("make", PLACES)
def test_a_change_is_reported_and_undone_again_and_again(make, guarded):
    change, read = make()
    before, snapshot = read(), snapshot_of(change)
    assert snapshot.changes() == []
    for _ in range(2):
        if guarded:
            with snapshot.guard(abort, watch_tensors=True):
                change()
        else:
            change()
        assert snapshot.changes() and read() != before
        snapshot.restore()
        assert snapshot.changes() == [] and read() == before


@pytest.mark.parametrize("make", [make for make in PLACES if make is not in_a_running_total])
def test_rewinding_lasts_for_its_scope(make):
    change, read = make()
    before, snapshot = read(), watched(change)
    after = read()
    with snapshot.rewound():
        assert read() == before
        change()
    assert read() == after
    snapshot.restore()


def test_a_librarys_own_globals_are_left_alone(monkeypatch):
    snapshot = snapshot_of(lambda: (torch.hub._hub_dir, torch.cuda._queued_calls))
    monkeypatch.setattr(torch.hub, "_hub_dir", "elsewhere")
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    assert snapshot.changes() == []


def halve(weight):
    with torch.no_grad():
        weight[:2] *= 0.5


def halve_through_data(weight):
    weight.data.mul_(0.5)


def halve_together(weight):
    torch._foreach_mul_([weight.detach()], 0.5)


@needs_values
@pytest.mark.parametrize("write", [halve, halve_through_data, halve_together])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.clone])
def test_a_large_tensor_is_copied_once_it_has_been_seen_written(write, kind):
    written, constant = (kind(torch.ones(LARGE, device=DEVICE)) for _ in range(2))
    tracker = new_tracker()

    def change():
        write(written)
        return constant * 2

    assert tracker.snapshot([change]).copied_bytes == 0
    watched(change, tracker).restore()
    snapshot = tracker.snapshot([change])
    assert snapshot.copied_bytes == written.nbytes
    change()
    snapshot.restore()
    assert written.eq(1).all()


def test_a_late_write_to_a_tensor_without_a_copy_is_named():
    model, tracker = nn.Module(), new_tracker()
    model.register_buffer("queue", torch.ones(LARGE))
    snapshot = tracker.snapshot([model])
    model.queue += 1
    with pytest.raises(vramgov.Error, match=r"cannot be undone.*Module\.queue \(2"):
        snapshot.restore()
    model.queue = torch.ones(LARGE)
    snapshot = tracker.snapshot([model])
    model.queue += 1
    snapshot.restore()
    assert model.queue.eq(1).all()


def test_overlapping_writes_to_an_unreachable_tensor_are_undone():
    values, snapshot = torch.arange(6.0), snapshot_of()
    for part in values[:4], values[2:], values[:1].expand(3):
        snapshot.before_write(part)
        part.fill_(-1)
    snapshot.restore()
    assert values.tolist() == [0, 1, 2, 3, 4, 5]


def test_gradients_and_new_tensors_are_not_state():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True)).to(DEVICE)

    def train():
        return model(torch.ones(2, device=DEVICE).mul_(2)).sum()

    train().backward()
    assert watched(train, runs_backward=True).changes() == []


def test_vramgovs_own_doing_stays():
    model = nn.Sequential(nn.Linear(2, 2)).to(DEVICE)

    def assign():
        model[0].bias.data = model[0].bias.detach().clone()

    snapshot = snapshot_of(assign)
    vramgov.wrap(model, budget="min")
    _torch.set_data(model[0].weight, moved := model[0].weight.detach().clone())
    assert snapshot.changes() == []
    snapshot.restore()
    assert model[0].weight.data_ptr() == moved.data_ptr() and "forward" in vars(model)
    vramgov.unwrap(model)


def test_changes_name_their_places_and_tell_values_apart():
    losses, model, stored = [], nn.Identity(), torch.empty(2, device="meta")
    model.scale = 0.5

    def change(value):
        losses.append(value)
        model.last, model.scale = {"logits": stored}, 1 / 2.0 * len(losses)

    snapshot, digests = snapshot_of(change), []
    for value in 1.0, 1.0, 2.0:
        change(value)
        changes = {change.place: change for change in snapshot.changes()}
        assert changes.keys() == {"the list `losses`", "Identity.last"}
        assert changes["Identity.last"].tensors[0] is stored
        digests.append(changes["the list `losses`"].digest)
        snapshot.restore()
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    "generator", [random, np.random, random.Random(0), np.random.default_rng(0)], ids=type
)
def test_other_generators_are_put_back_on_request(generator):
    snapshot = snapshot_of(lambda: generator.random())
    assert snapshot.generators_moved() == ""
    first = generator.random()
    later = snapshot.generator_state()
    snapshot.restore(generators=False)
    assert "drawn" in snapshot.generators_moved() and snapshot.changes() == []
    second = generator.random()
    snapshot.restore()
    assert generator.random() == first
    later.restore()
    assert generator.random() == second


def test_torchs_generators_are_put_back():
    own = torch.Generator(DEVICE).manual_seed(0)

    def draw():
        return [torch.rand(64, device=DEVICE, generator=generator) for generator in (own, None)]

    default = torch.cuda.default_generators[0] if DEVICE == "cuda" else torch.default_generator
    before = own.get_state(), default.get_state()
    snapshot = watched(draw)
    assert snapshot.generators_moved() == "" and not own.get_state().equal(before[0])
    snapshot.restore_generators()
    assert own.get_state().equal(before[0]) and default.get_state().equal(before[1])


def test_the_digest_follows_what_the_code_can_read(monkeypatch):
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(2, 2))
    run = types.SimpleNamespace(step=0, hidden=torch.zeros(2), losses=[], unread=0)
    table, tracker = np.zeros(2), new_tracker()

    def digest():
        def loss():
            run.losses.append(run.step + table[0] + len(os.getenv("VRAMGOV_TEST_NAME", "")))
            return model(run.hidden)

        return tracker.snapshot([loss]).digest

    first = digest()
    run.hidden, run.unread = torch.ones(2), 1
    run.losses.append(0.5)
    assert digest() == first
    digests = [first]
    for change in (
        lambda: setattr(run, "step", -1),
        lambda: setattr(run, "step", -2),
        lambda: setattr(run, "hidden", torch.ones(3)),
        lambda: setattr(model[0], "p", 0.2),
        lambda: table.fill(1),
        lambda: monkeypatch.setenv("VRAMGOV_TEST_NAME", "set"),
        lambda: model[1].register_forward_hook(lambda *_: None),
        model[1].bias.detach_,
        model[0].eval,
    ):
        change()
        digests.append(digest())
    assert len(set(digests)) == len(digests)


def test_the_tensor_digest_follows_identities_and_versions():
    held, tracker = [torch.zeros(2)], new_tracker()
    first = tracker.snapshot([held])
    assert tracker.snapshot([held]).tensor_digest == first.tensor_digest
    held[0] += 1
    assert tracker.snapshot([held]).tensor_digest != first.tensor_digest


def test_what_no_code_names_is_not_walked():
    class Untouchable(collections.deque):
        def __iter__(self):
            raise AssertionError

    trainer = types.SimpleNamespace(rate=0.1, dataset=Untouchable())
    assert snapshot_of(lambda: trainer.rate).changes() == []


def test_a_growing_list_of_tensors_is_not_copied():
    losses = [torch.ones(1, device=DEVICE) for _ in range(1000)]
    assert snapshot_of(lambda: losses.append(sum(losses))).copied_bytes == 0


def test_nothing_is_kept_alive_once_a_snapshot_is_dropped():
    def run(tracker):
        class Model(nn.Linear):
            def forward(self, x):
                self.last = super().forward(x)
                self.bias.detach().add_(1)

        model = Model(2, 2)
        model(torch.ones(2))
        references = weakref.ref(model), weakref.ref(model.last), weakref.ref(model.bias)
        watched(lambda: model(torch.ones(2)), tracker).changes()
        return references

    tracker = new_tracker()
    run(tracker)  # torch imports its compiler for the first mode, and keeps that call's frames
    gc.disable()
    try:
        assert [reference() for reference in run(tracker)] == [None] * 3
    finally:
        gc.enable()


def test_a_snapshot_that_is_held_by_what_it_saves_is_collected():
    model = nn.Identity()
    model.snapshot, reference = snapshot_of(model), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
