"""Ctrl-C in the user's own loop and in a framework's."""

import cProfile
import signal
import sys
import weakref

import pytest
import torch
from torch import nn

import vramgov
from vramgov._adapters.framework_governor import FrameworkGovernor
from vramgov._signals import rescue_interrupts, uninterruptible


class Finalized:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def test_one_in_a_finalizer_arrives_once_the_later_finalizers_have_run(monkeypatch):
    dropped, ran = [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda what: dropped.append(what.exc_type))
    rescue_interrupts()
    objects = [Finalized(lambda: ran.append(1)) for _ in range(20)]
    objects[10].action, objects[3].action = ctrl_c, lambda: 1 / 0
    with pytest.raises(KeyboardInterrupt):
        objects.clear()
        for _ in range(10):
            pass
    assert len(ran) == 18 and dropped == [ZeroDivisionError]


def test_one_in_a_finalizer_arrives_under_a_profiler():
    rescue_interrupts()
    objects = [Finalized(lambda: None) for _ in range(5)]
    objects[3].action = ctrl_c
    with pytest.raises(KeyboardInterrupt), cProfile.Profile():
        objects.clear()
        for _ in range(10):
            pass
    assert not objects


def test_one_in_a_finalizer_waits_for_an_uninterruptible_scope():
    def interrupt():
        raise KeyboardInterrupt

    rescue_interrupts()
    done = []
    with pytest.raises(KeyboardInterrupt), uninterruptible():
        Finalized(interrupt)
        done.extend(str(number) for number in range(3))
    assert len(done) == 3


def test_under_wrap_one_in_a_finalizer_is_not_lost(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    model = vramgov.wrap(nn.Linear(4, 4), budget="50%")
    try:
        output = model(torch.ones(2, 4))
        weakref.finalize(output, ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            del output
            model(torch.ones(2, 4))
    finally:
        vramgov.unwrap(model)


@pytest.mark.parametrize("scheduler_first", [True, False])
@pytest.mark.parametrize("driver", ["wrap", "adapter"])
def test_one_in_the_optimizers_step_waits_for_its_end(driver, scheduler_first, recwarn):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = scheduler_first and torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if driver == "wrap":
        vramgov.wrap(model, optimizer, "min")
    else:
        governor = FrameworkGovernor(model, optimizer, None, {})
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.ones(2, 4)).sum().backward()
    with optimizer.register_step_pre_hook(ctrl_c), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    scheduler.step()
    vramgov.unwrap(model) if driver == "wrap" else governor.close()
    assert [optimizer.state[weight]["step"] for weight in model.parameters()] == [1] * 4
    assert len(optimizer.param_groups[0]["params"]) == 4
    assert not [warning for warning in recwarn if "optimizer.step()" in str(warning.message)]


def test_an_unwrapped_optimizer_is_as_it_was():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    vramgov.unwrap(vramgov.wrap(model, optimizer))
    assert "step" not in vars(optimizer)
