"""The adapters under DDP, beside the same frameworks without them."""

import contextlib
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from distributed.models import rank
from distributed.pool import on_ranks
from support.training import assert_match, at_most, mlp, sgd, table


@on_ranks("ddp")
@pytest.mark.parametrize("kind", ["plain", "sft"] if find_spec("trl") else ["plain"])
def test_trainer_learns_and_logs_the_same(engine, kind, tmp_path):
    from adapters.framework_runs import fit_trainer

    with as_under_torchrun():
        plain = fit_trainer(tmp_path, kind)
        ours = fit_trainer(tmp_path, kind, policy=at_most(3) if rank() else None)
    assert_match(ours.model.parameters(), plain.model.parameters(), 1e-5)
    for actual, expected in zip(ours.state.log_history, plain.state.log_history, strict=True):
        for key in expected.keys() & {"loss", "eval_loss", "num_tokens", "entropy"}:
            assert actual[key] == pytest.approx(expected[key], rel=1e-4), key


@on_ranks("ddp")
@pytest.mark.parametrize(("accumulation", "coupled"), [(1, True), (2, True), (2, False)])
def test_lightning_learns_the_same(engine, accumulation, coupled):
    from adapters.framework_runs import fit_module

    settings = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": accumulation}
    with as_under_torchrun():
        plain = fit_module(coupled, trainer_options=settings)[0]
        ours = fit_module(coupled, trainer_options=settings, policy=at_most(3 + 5 * rank()))[0]
    assert_match(ours.state_dict().values(), plain.state_dict().values())


@on_ranks("ddp")
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("is_joining", [False, True], ids=["even", "join"])
def test_accelerate_learns_the_same_with_a_weight_for_each_rank(engine, accumulation, is_joining):
    with as_under_torchrun():
        ours, plain = (fit_accelerated(accumulation, is_joining, it) for it in (True, False))
    assert_match(ours, plain)


def fit_accelerated(accumulation, is_joining, governed):
    from accelerate import Accelerator

    from vramgov.accelerate import Governor

    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = mlp(6, 40, 40, 5).double()
    model, optimizer = accelerator.prepare(model, sgd(model))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    torch.manual_seed(1 + rank())

    def loss_of(batch):
        return F.cross_entropy(model(batch["x"]), batch["y"])

    policy = at_most(3) if rank() else None
    with contextlib.ExitStack() as stack:
        if governed:
            gov = stack.enter_context(Governor(accelerator, model, optimizer, policy=policy))
        if is_joining:
            stack.enter_context(model.join())
        for batch in [table(8) for _ in range(4 + 2 * rank() * is_joining)]:
            with accelerator.accumulate(model):
                loss = gov.loss(batch, loss_of) if governed else loss_of(batch)
                accelerator.backward(loss * (1 + rank()))
                optimizer.step()
                optimizer.zero_grad()
    return model.parameters()


def as_under_torchrun():
    places = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank()))
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(dist.get_world_size()))
    job = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    return mock.patch.dict(os.environ, places | sizes | job)
