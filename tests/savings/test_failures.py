"""A pass that runs out of memory or is interrupted leaves nothing behind."""

import copy
import gc
import sys
import traceback

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vramgov
from support import savings_models as models
from support.processes import also_on_card
from support.savings_models import MIB, Block, FailsOnce, forcing, held_bytes, stack, train, wrapped
from support.training import DEVICE, assert_match, gradients, on_device, sgd
from support.unseen import Unseen
from vramgov import _torch
from vramgov._core import Home, Keeping

pytestmark = also_on_card


def thread_state():
    return (
        _torch.saved_tensor_hooks(),
        _torch.active_modes(),
        torch.is_grad_enabled(),
        torch.is_autocast_cache_enabled(),
        torch._C._get_torch_function_state(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        sys.getprofile(),
    )


class Interrupter:
    """Raises where Python delivers a signal: at the start of the nth call."""

    def __init__(self, nth):
        self.nth, self.calls, self.place = nth, 0, None

    def __enter__(self):
        self._tracer = sys.gettrace()
        self._own = self._trace  # Python may call it once more after it has dropped it
        sys.settrace(self._own)
        return self

    def __exit__(self, *_):
        sys.settrace(self._tracer)

    def _trace(self, frame, event, _):
        self.calls += 1
        if self.calls == self.nth:
            self.place = frame.f_code
            raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("keeping", [None, Keeping.offload, Keeping.recompute])
def test_an_interrupt_anywhere_leaves_no_hooks(keeping):
    """Without a `keeping`, it is the profiled step that is interrupted."""
    model, batch, loss_of = stack(samples=128)
    model, before = model[2:].eval().to(DEVICE), thread_state()
    twin = copy.deepcopy(model)
    loss_of(twin, on_device(batch)).backward()

    def interrupted(nth):
        ours = copy.deepcopy(model)
        with wrapped((ours, batch, loss_of), make_optimizer=sgd) as (_, optimizer, placed, _):
            if keeping is not None:
                forcing(keeping, Home.streamed)(ours)
                for _ in range(2):
                    loss_of(ours, placed).backward()
                    optimizer.zero_grad()
            kept, state = None, _torch.ThreadState()
            try:
                with Interrupter(nth) as interrupter:
                    loss_of(ours, placed).backward()
            except KeyboardInterrupt as error:
                # As a notebook does. Outside our calls, torch may be putting the card's mode back.
                frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
                names = {frame.f_globals["__name__"] for frame in frames}
                if names & {"vramgov._savings.passes", "vramgov._torch.patches"} or DEVICE == "cpu":
                    kept = error
                del frames
            if kept is None and DEVICE != "cpu":
                state.restore(KeyboardInterrupt())
            assert thread_state() == before, (interrupter.place, kept)
            optimizer.zero_grad()
            loss_of(ours, placed).backward()
            assert_match(gradients(ours), gradients(twin), 1e-5)
        return interrupter.calls

    interrupted(0)  # fills the caches
    calls = interrupted(0)
    for nth in range(1, calls, calls // 20):
        interrupted(nth)


class Keeps(Block):
    """The model holds the graph of its last pass, as one with an auxiliary loss does."""

    def forward(self, x):
        self.last = super().forward(x)
        return self.last


@pytest.mark.parametrize("op", ["nll_loss_forward", "gelu_backward"])
def test_a_pass_that_runs_out_of_memory_frees_what_it_has_saved(op):
    def loss_of(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"])

    model, batch, _ = stack(samples=2048)
    with wrapped((model, batch, loss_of), make_optimizer=sgd) as (model, optimizer, batch, _):
        forcing(Keeping.recompute)(model)
        train(model, optimizer, batch, loss_of, steps=2)
        optimizer.zero_grad()
        before = held_bytes()
        with pytest.raises(torch.OutOfMemoryError), FailsOnce(getattr(torch.ops.aten, op).default):
            loss_of(model, batch).backward()
        optimizer.zero_grad()
        assert held_bytes() <= before


@pytest.mark.parametrize("op", ["nll_loss_forward", "gelu_backward"])
@pytest.mark.parametrize("block", [Block, Keeps])
def test_each_attempt_with_savings_starts_from_the_same_memory(block, op):
    model, batch, _ = stack(block, samples=2048)
    model, batch = model.append(nn.Linear(10, 10)).to(DEVICE), on_device(batch)

    class Failing(FailsOnce):
        starts = ()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.neg.default and type(args[0]) is torch.Tensor:
                self.starts += (models.memory().usage().allocated_bytes,)
                self.op = getattr(torch.ops.aten, op).default if len(self.starts) < 3 else None
            return super().__torch_dispatch__(func, types, args, kwargs)

    gc.collect()
    gc.disable()
    try:
        with vramgov.Governor(model, sgd(model), budget="min", split="never") as governor:
            with Failing(None) as failing:
                governor.step(batch, lambda b: F.cross_entropy(model(-b["x"]), b["y"]))
    finally:
        gc.enable()
    assert len(failing.starts) >= 3 and max(failing.starts) < failing.starts[0] + MIB


@pytest.mark.parametrize("savings", [False, True])
def test_a_failed_backward_pass_leaves_no_gradient_in_autograds_queue(savings):
    """The gradient of the sine is ready, and waits, when the other branch fails."""
    model, batch, _ = stack(samples=2048)
    model, batch, starts = model[:4].to(DEVICE), on_device(batch), Unseen()

    def loss_of(batch):
        if type(batch["x"]) is torch.Tensor:
            starts.append(held_bytes())
        hidden = model(batch["x"])
        return (hidden.sin() * hidden.tanh()).mean()

    budget = "min" if savings else None
    with vramgov.Governor(model, sgd(model), budget=budget, split="never") as governor:
        with FailsOnce(torch.ops.aten.tanh_backward.default):
            governor.step(batch, loss_of)
    first, second, *_ = starts
    assert second < first + MIB // 2


@pytest.mark.parametrize("keeping", [Keeping.selective, Keeping.recompute, Keeping.offload])
def test_a_step_leaves_no_tensor_for_the_garbage_collector(keeping):
    with wrapped(stack(), make_optimizer=sgd) as (model, *rest):
        forcing(keeping, Home.streamed)(model)
        train(model, *rest, steps=2)
        before = held_bytes()
        gc.disable()
        try:
            train(model, *rest, steps=2)
            assert models.memory().usage().allocated_bytes <= before
        finally:
            gc.enable()
