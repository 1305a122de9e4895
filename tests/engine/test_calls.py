"""How the user's function is called, and what an interrupt leaves behind."""

import copy
import gc
import itertools
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import vramgov
from support.training import (
    DEVICE,
    assert_match,
    at_most,
    classify,
    gradients,
    held_bytes,
    mlp,
    on_device,
    plain_step,
    sgd,
    table,
)
from support.unseen import Unseen
from vramgov import _torch

OURS = str(Path(vramgov.__file__).parent)


@pytest.mark.parametrize("size", [None, 4])
def test_a_batch_reaches_the_function_within_ten_frames(size):
    model, depths = mlp(6, 5), Unseen()

    def loss_of(batch):
        depths.append(
            sum(OURS in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        )
        return classify(model, batch)

    with vramgov.Governor(model, sgd(model), policy=at_most(size)) as governor:
        governor.step(table(), loss_of)
    assert 0 < depths[-1] <= 10


def test_with_plenty_of_memory_the_function_is_called_once_on_the_batch_itself():
    model, given = mlp(6, 5), Unseen()
    batches = [on_device(table()) for _ in range(3)]
    with vramgov.Governor(model, sgd(model)) as governor:
        for batch in batches:
            governor.step(batch, lambda b: (given.append(b), classify(model, b))[1])
    assert [*map(id, given)] == [*map(id, batches)]


def test_a_failed_attempt_puts_back_what_it_took_from_the_batch():
    model, failures = mlp(6, 5), Unseen(torch.OutOfMemoryError("out of memory"))
    twin, data = copy.deepcopy(model), on_device(table())
    classify(twin, data).backward()

    def loss_of(batch):
        parts = {"x": batch["inputs"].pop(), "y": batch.pop("y")}
        if failures:
            raise failures.pop()
        return classify(model, parts)

    batch = {"inputs": [data["x"]], "y": data["y"]}
    with vramgov.Governor(model, sgd(model)) as governor:
        assert governor.step(batch, loss_of).retries == 1
    assert batch == {"inputs": []}
    assert_match(gradients(model), gradients(twin))


def test_a_function_that_reads_its_governor_gets_each_steps_values():
    model, batch = mlp(6, 5), table()

    def loss_of(part):
        return classify(model, part), governor.steps

    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        results = [governor.step(batch, loss_of) for _ in range(3)]
    assert [(len(result.pieces), result.extras) for result in results] == [(3, 0), (3, 1), (3, 2)]


def test_a_sum_near_the_end_of_float16_stays_finite():
    model = nn.Linear(1, 1).to(DEVICE, torch.float16)
    x = torch.tensor([1.0] * 2 + [0.0] * 6).half()[:, None]
    with vramgov.Governor(model, sgd(model), policy=at_most(2)) as governor:
        assert governor.step(x, lambda x: (20000 * x + model(x)).sum()).loss.isfinite()


def test_lazy_modules_get_their_size_in_the_first_step():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(7), nn.Tanh(), nn.LazyLinear(5)).double().to(DEVICE)
        return model, sgd(model)

    batches = [table() for _ in range(4)]
    twin, optimizer = make()
    for batch in batches:
        plain_step(twin, optimizer, batch, classify)
    model, optimizer = make()
    with vramgov.Governor(model, optimizer, policy=at_most(4)) as governor:
        results = [governor.step(batch, lambda b: classify(model, b)) for batch in batches]
    assert (results[0].pieces, results[-1].pieces) == ([11], [4, 4, 3])
    assert_match(model.parameters(), twin.parameters())


def _thread_settings(model):
    hooks = [(module._forward_hooks, module._forward_pre_hooks) for module in model.modules()]
    return (
        torch.is_grad_enabled(),
        _torch.dispatch_depth(),
        _torch.function_modes(),
        _torch.saving_hook(),
        _torch.is_abstract_run(),
        sys.getprofile(),
        [len(table) for table in (*itertools.chain(*hooks), *_torch.global_module_hooks())],
        "__init__" in vars(torch.autograd.function.BackwardCFunction),
    )


def _interrupt_at(nth):
    """At the nth start or end of a Python function, as a signal's handler may."""
    left = nth

    def trace(frame, event, _):
        nonlocal left
        frame.f_trace_lines = False
        left -= 1
        if left == 0:
            signal.raise_signal(signal.SIGINT)
        return trace

    return trace


def test_an_interrupt_anywhere_in_a_first_split_step_leaves_nothing_behind():
    start, batch = mlp(6, 7, 5), table(6)
    twin = copy.deepcopy(start)
    plain_step(twin, sgd(twin), batch, classify)
    interrupts = 0
    with vramgov.Governor(warm := copy.deepcopy(start), sgd(warm), policy=at_most(4)) as governor:
        governor.step(batch, partial(classify, warm))  # an interrupt in an import is torch's matter
    for nth in itertools.count(1, 397):
        model = copy.deepcopy(start)
        loss_of = partial(classify, model)
        with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
            gc.collect(1)
            before = _thread_settings(model), held_bytes()
            sys.settrace(_interrupt_at(nth))
            try:
                governor.step(batch, loss_of)
                break
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
            assert _thread_settings(model) == before[0], nth
            if not governor.steps:
                gc.collect(1)
                assert held_bytes() <= before[1], nth
                assert len(governor.step(batch, loss_of).pieces) == 2
        assert_match(model.parameters(), twin.parameters())
    assert interrupts > 20
