"""`vramgov.wrap` with the things that users and frameworks do to a model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import vramgov
from support import savings_models as models
from support.processes import (
    also_on_card,
)
from support.savings_models import (
    Block,
    adamw,
    assert_trains_alike,
    forcing,
    held_bytes,
    stack,
    train,
    wrapped,
)
from support.training import DEVICE, assert_match, at_most, cpu_only, needs_values
from vramgov import _torch
from vramgov._core import Home, Keeping
from vramgov._savings.executor import executor_of

pytestmark = also_on_card


def test_what_frameworks_do_to_a_model():
    with wrapped(stack()) as (model, optimizer, batch, loss_of):
        train(model, optimizer, batch, loss_of, steps=2)
        model.to(DEVICE)
        inner = model.forward
        model.forward = lambda x: inner(x)
        train(model, optimizer, batch, loss_of, steps=1)
        assert vramgov.plan_of(model).savings
        held = []
        for _ in range(6):  # an evaluation that forgets no_grad
            outputs = model(batch["x"])
            held.append(held_bytes())
        assert held[-1] <= max(held[:3]) and outputs.requires_grad
        del outputs
    assert vramgov.plan_of(model) is None and model(batch["x"]).shape == (512, 10)


@needs_values
def test_saving_copying_and_generating_work(tmp_path):
    with wrapped(models.gpt2()) as (model, optimizer, batch, loss_of):
        keys = list(model.state_dict())
        train(model, optimizer, batch, loss_of, steps=2)
        assert vramgov.wrap(model, optimizer, "min") is model and list(model.state_dict()) == keys
        model.save_pretrained(tmp_path)
        twins = [
            type(model).from_pretrained(tmp_path),
            copy.deepcopy(model),
            pickle.loads(pickle.dumps(model)),
        ]
        tokens = model.eval().generate(batch["input_ids"][:1, :4], max_new_tokens=4)
    for twin in twins:
        assert vramgov.plan_of(twin) is None
        assert (
            twin.to(DEVICE)
            .eval()
            .generate(batch["input_ids"][:1, :4], max_new_tokens=4)
            .equal(tokens.to(DEVICE))
        )


def test_compact_mode_saves_exactly_too_and_comes_off():
    pytest.importorskip("bitsandbytes")
    model, batch, loss_of = models.gpt2()
    optimizer, before = adamw(model.to(DEVICE)), copy.deepcopy(model)
    with pytest.raises(vramgov.DoesNotFit, match="compact weights"):
        vramgov.wrap(model, optimizer, "1MiB", compact=True)
    assert_match(model.parameters(), before.parameters())
    vramgov.wrap(model, optimizer, "min", compact=True)
    forcing(Keeping.recompute)(model)
    train(model, optimizer, batch, loss_of, steps=2)
    assert Keeping.recompute in executor_of(model).choices.keeping.values()
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert {weight.dtype for weight in vramgov.unwrap(model).parameters()} == {torch.float32}
    assert type(optimizer) is torch.optim.AdamW


def test_a_governor_takes_over_a_compact_model_that_has_no_budget(tmp_path):
    pytest.importorskip("bitsandbytes")

    def governed(steps, budget=None):
        torch.manual_seed(0)
        model, batch, loss_of = stack(samples=8)
        optimizer = adamw(model.to(DEVICE))
        vramgov.wrap(model, optimizer, budget, compact=True)
        try:
            with vramgov.Governor(model, optimizer, policy=at_most(4), run_dir=tmp_path) as gov:
                for _ in range(gov.resume(), steps):
                    assert gov.step(batch, lambda b: loss_of(model, b)).pieces == [4, 4]
                    if gov.steps == 1:
                        gov.save()
            assert model[0].up.weight.dtype == torch.bfloat16
        finally:
            vramgov.unwrap(model)
        assert model[0].up.weight.dtype == torch.float32 and type(optimizer) is torch.optim.AdamW
        return model.parameters()

    assert_match(governed(2), governed(2))  # the second resumes after the first step
    with pytest.raises(vramgov.InvalidInput, match="has no budget"):
        governed(1, "min")


def test_an_unwrapped_model_is_freed():
    with wrapped(stack(type("Local", (Block,), {}))) as (model, optimizer, batch, loss_of):
        train(model, optimizer, batch, loss_of, steps=2)
    type(model[0]).owner = model  # as a script's classes hold its globals
    alive = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None


def test_torch_is_as_it_was_once_a_model_is_unwrapped_or_dropped():
    pytest.importorskip("bitsandbytes")  # whose import may log an error that holds the frames
    gc.collect()
    entry = torch.autograd._engine_run_backward  # torch's, or the dry-run GPU's

    def patches():
        gc.collect()
        return "data" in vars(torch.Tensor), torch.autograd._engine_run_backward is not entry

    with wrapped(stack(samples=16)) as (model, *rest):
        train(model, *rest, steps=1)
        assert all(patches())
    assert not any(patches())
    train(vramgov.wrap(model, rest[0], compact=True), *rest, steps=1)
    del model, rest
    _torch.release_last_backward(torch.device(DEVICE))
    assert not any(patches())


def test_weights_of_eight_bits_are_streamed():
    class Quantised(Block):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(torch.rand(128, 512).to(torch.float8_e4m3fn), False)

        def forward(self, x):
            return super().forward(x * self.codes.float().mean(1))

    with wrapped(stack(Quantised, 16)) as (model, *rest):
        train(model, *rest, steps=1)
        assert executor_of(model).weights.is_away(model[0].codes)


@pytest.mark.skipif(DEVICE != "cuda", reason="it checks where the weights are only on a card")
def test_a_model_in_data_parallel():
    model, *rest = stack()
    assert assert_trains_alike((nn.DataParallel(model, [0]), *rest), "min").savings


def test_bad_input():
    model = stack()[0].to(DEVICE)
    for arguments, cause in [
        (("model",), "torch.nn.Module"),
        ((model, None, "8 gigs"), "unknown unit"),
        ((model, adamw(Block())), "None of the optimizer"),
    ]:
        with pytest.raises(vramgov.InvalidInput, match=cause):
            vramgov.wrap(*arguments)
    with wrapped((model, {}, None)), pytest.raises(vramgov.InvalidInput, match="unwrap"):
        vramgov.Governor(model, adamw(model))
    assert vramgov.unwrap(model) is model


@cpu_only
@pytest.mark.parametrize("how", ["the model", "its loss", "each block", "a part of each"])
def test_a_wrapped_model_under_torch_compile(how):
    def loop(model, optimizer, batch, loss_of):
        if how == "the model":
            model = torch.compile(model, backend="aot_eager")
        elif how == "its loss":
            loss_of = torch.compile(loss_of, backend="aot_eager")
        else:
            for block in model[:2]:
                (block if how == "each block" else block.up).compile(backend="aot_eager")
        train(model, optimizer, batch, loss_of)

    prepare = forcing(Keeping.recompute, Home.streamed)
    made = nn.Sequential(Block(), Block(), nn.Linear(128, 1024)), *stack(samples=128)[1:]
    assert_trains_alike(made, "min", loop=loop, prepare=prepare)
    assert prepare.used or how == "a part of each"


@pytest.mark.skipif(DEVICE != "cuda", reason="on the CPU nothing is moved")
def test_inputs_on_the_host_are_moved_but_lengths_beside_placed_ones_are_not():
    class Measured(nn.Sequential):
        def forward(self, x, lengths=None):
            assert x.is_cuda and (lengths is None or lengths.is_cpu)
            return super().forward(x)

    with wrapped((Measured(Block(), Block()), {}, None), "4GiB") as (model, *_):
        for _ in range(3):
            model(torch.rand(8, 128).cuda(), torch.tensor([8])).sum().backward()
            model(torch.rand(8, 128)).sum().backward()
        assert model[0].up.weight.is_cuda
    model = vramgov.wrap(Block()).cuda()
    with pytest.raises(vramgov.InvalidInput, match="moved to cuda"):
        model(torch.rand(8, 128).cuda())
    vramgov.unwrap(model)
