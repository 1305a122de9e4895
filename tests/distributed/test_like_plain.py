"""Programs that plain DDP and FSDP2 run leave the same behind under a governor, on every rank."""

import contextlib
import dataclasses
from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import vramgov
from distributed.models import mesh_of, rank, whole
from distributed.pool import on_ranks
from support.training import assert_match, at_most, held_bytes, mlp, sgd, table
from vramgov._adapters.framework_governor import FrameworkGovernor

STEPS = 5


@dataclasses.dataclass
class Program:
    model: nn.Module
    loss_of: Callable = None
    others: tuple = ()  # modules, and lists of tensors that the program appends to
    steps: int = STEPS
    scope: Callable = contextlib.nullcontext
    splits: bool = False

    def __post_init__(self):
        model = self.model
        self.loss_of = self.loss_of or (lambda b: F.cross_entropy(model(b["x"]), b["y"]))

    def state(self):
        tensors = []
        for part in self.model, *self.others:
            is_module = isinstance(part, nn.Module)
            if is_module:
                tensors += [*part.parameters(), *part.buffers()]
                tensors += [leaf.grad for leaf in part.parameters() if leaf.grad is not None]
            else:
                tensors += part
        return whole(tensors)


def net(*middle):
    return nn.Sequential(mlp(6, 40, 40), *middle, mlp(40, 40, 5)).double()


def shard(model, engine):
    for unit in *model.children(), model:
        if any(True for _ in unit.parameters()):
            fully_shard(unit, mesh=mesh_of(engine))
    return model


def spread(model, engine):
    return DDP(model) if engine == "ddp" else shard(model, engine)


def gathered_negatives(engine):
    model = spread(net(), engine)

    def loss_of(b):
        own = model(b["x"])
        targets = torch.arange(len(own)) + rank() * len(own)
        return F.cross_entropy(own @ torch.cat(differentiable.all_gather(own)).T, targets)

    return Program(model, loss_of)


def count_of_all_ranks(engine):
    model = spread(net(), engine)

    def loss_of(b):
        dist.all_reduce(count := (b["y"] > 0).sum())
        return F.cross_entropy(model(b["x"]), b["y"], ignore_index=0, reduction="sum") / count

    return Program(model, loss_of)


def collective_that_starts_late(engine):
    model, seen = spread(net(), engine), []

    def loss_of(b):
        loss = F.cross_entropy(model(b["x"]), b["y"])
        seen.append(loss.detach().clone())
        if len(seen) > 2:
            dist.all_reduce(seen[-1])
        return loss

    return Program(model, loss_of, (seen,))


class AcrossRanks(nn.Module):
    """As SyncBatchNorm, which runs only on a GPU, it communicates in both passes."""

    def forward(self, x):
        return x - differentiable.all_reduce(x.mean(0)) / dist.get_world_size()


def collectives_in_the_model(engine):
    return Program(spread(net(AcrossRanks()), engine))


def log_on_the_first_rank(engine):
    model, logged = spread(net(), engine), []

    def loss_of(b):
        loss = F.cross_entropy(model(b["x"]), b["y"])
        if rank() == 0:
            logged.append(loss.detach().clone())
            print(f"loss {loss:.2f}")
        return loss

    return Program(model, loss_of, (logged,), splits=engine == "ddp")


def samples_coupled_on_the_first_rank(engine):
    """Under FSDP2 that rank adds muted passes, which must leave its other leaves alone."""
    model, gain = spread(net(), engine), nn.Linear(5, 5).double()

    def loss_of(b):
        logits = gain(model(b["x"]))
        return F.cross_entropy(logits if rank() else logits - logits.mean(0), b["y"])

    return Program(model, loss_of, (gain,), splits=True)


def count_that_needs_the_model(engine):
    model = spread(net(), engine)

    def loss_of(b):
        logits = model(b["x"])
        is_counted = logits > 0
        return (logits * is_counted).sum() / is_counted.sum() if rank() else logits.std()

    return Program(model, loss_of, splits=True)


def sharded_teacher(engine):
    model, teacher = spread(net(), engine), shard(net().requires_grad_(False), "fsdp")

    def loss_of(b):
        with torch.no_grad():
            target = teacher(b["x"])
        return F.mse_loss(model(b["x"]), target)

    return Program(model, loss_of)


def critic_without_a_governor(engine):
    model, critic = spread(net(), engine), DDP(mlp(5, 8, 1))
    return Program(model, lambda b: critic(model(b["x"])).mean(), (critic,))


def parameter_hooks(engine):
    inner, seen = net(), []
    model = spread(inner, engine)
    inner[0][0].weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(weight.grad.clamp_(-1e-2, 1e-2).clone())
    )
    if engine == "ddp":
        inner[1][0].bias.register_hook(lambda gradient: gradient.sign())
    return Program(model, others=(seen,), splits=engine == "ddp")


def unsharded_parameters(_):
    model = net()
    shard(model[0], "fsdp")
    return Program(model, splits=True)


def batch_norm(engine):
    return Program(spread(net(nn.BatchNorm1d(40)), engine))


class Centre(nn.Module):
    """Its buffer decides its output, so each broadcast shows in the gradients."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(40))

    def forward(self, x):
        self.centre.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


def buffers_and_two_forward_passes(_):
    model = DDP(net(Centre()))
    return Program(model, lambda b: F.mse_loss(model(b["x"]), model(-2 * b["x"])))


def constant_buffers_and_two_forward_passes(_):
    model = DDP(net(nn.BatchNorm1d(40).eval()))
    return Program(model, lambda b: F.mse_loss(model(b["x"]), model(-2 * b["x"])), splits=True)


def buffers_that_stay_apart(_):
    model = net(Centre())
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.centre", "0.0.bias"])
    return Program(DDP(model))


def sparse_embedding(_):
    model = DDP(nn.Sequential(nn.Embedding(5, 6, sparse=True), net()).double())
    return Program(model, lambda b: F.mse_loss(model(b["y"]), b["target"]), splits=True)


def thawed_after_wrapping(_):
    inner = net()
    inner[0].requires_grad_(False)
    model = DDP(inner)
    inner.requires_grad_(True)
    return Program(model, splits=True)


def module_beneath_the_wrapper(_):
    model = DDP(net(nn.BatchNorm1d(40)))
    return Program(model, lambda b: F.cross_entropy(model.module(b["x"]), b["y"]))


def steps_without_sync(_):
    model = DDP(net())
    return Program(model, scope=model.no_sync, splits=True)


def bucket_views(_):
    return Program(DDP(net(), gradient_as_bucket_view=True), splits=True)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(net() for _ in range(3))

    def forward(self, x):
        return self.heads[rank()](x)


def unused_parameters(_):
    return Program(DDP(Branches(), find_unused_parameters=True), splits=True)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 40)

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=True)
        return x


def static_graph(_):
    return Program(DDP(net(Twice()), static_graph=True))


def delayed_parameters(_):
    inner = net()
    delayed = [(f"1.{name}", parameter) for name, parameter in inner[1].named_parameters()]
    first = inner[0][0].weight
    torch.set_default_dtype(torch.float64)  # for its buffer
    model = DDP(inner, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=first)
    torch.set_default_dtype(torch.float32)
    first.register_hook(lambda _: dist.barrier())  # DDP does not wait for that all-reduce
    return Program(model)


def with_hook(model, state=None, hook=None):
    def signs(_, bucket):
        bucket.buffer().sign_()
        return default_hooks.allreduce_hook(None, bucket)

    model.register_comm_hook(state, hook or signs)
    return model


def communication_hook(_):
    return Program(with_hook(DDP(net())), splits=True)


def power_sgd(_):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    return Program(with_hook(DDP(net()), state, powerSGD_hook.powerSGD_hook), splits=True)


def hook_and_unused_parameters(_):
    return Program(with_hook(DDP(Branches(), find_unused_parameters=True)), splits=True)


def hook_and_bucket_views(_):
    return Program(with_hook(DDP(net(), gradient_as_bucket_view=True)), splits=True)


def hook_and_static_graph(_):
    return Program(with_hook(DDP(net(Twice()), static_graph=True)))


def uneven_inputs(_):
    model = DDP(net(nn.BatchNorm1d(40)))
    return Program(model, steps=2 + 2 * rank(), scope=model.join)


def compiled(_):
    return Program(torch.compile(DDP(net(nn.BatchNorm1d(40))), backend="eager"))


def batches(count):
    with torch.random.fork_rng():
        torch.manual_seed(1 + rank())
        return [table(8) for _ in range(count)]


def train(make, engine, governed, **options):
    """The losses, and all that the program has after each step."""
    torch.manual_seed(0)
    program, record, pieces = make(engine), [], set()
    optimizer = sgd(program.model)
    gov = vramgov.Governor(program.model, optimizer, **options) if governed else None
    with gov or contextlib.nullcontext(), program.scope():
        for batch in batches(program.steps):
            if gov:
                result = gov.step(batch, program.loss_of)
                loss = result.loss
                pieces.add(len(result.pieces))
            else:
                optimizer.zero_grad()
                (loss := program.loss_of(batch)).backward()
                optimizer.step()
            record += [loss, *program.state()]
    assert not (options.get("policy") and program.splits) or max(pieces) > 1
    return record


def assert_same_as_plain(make, engine, pressure):
    policy = at_most(3) if pressure and rank() else None
    assert_match(train(make, engine, True, policy=policy), train(make, engine, False))


PRESSURE = pytest.mark.parametrize("pressure", [False, True], ids=["plenty", "small_pieces"])
WITH_COLLECTIVES = [
    gathered_negatives,
    count_of_all_ranks,
    collective_that_starts_late,
    collectives_in_the_model,
    sharded_teacher,
    critic_without_a_governor,
]
UNLIKE_RANKS = [
    log_on_the_first_rank,
    samples_coupled_on_the_first_rank,
    count_that_needs_the_model,
]
OF_DDP = [
    buffers_and_two_forward_passes,
    constant_buffers_and_two_forward_passes,
    buffers_that_stay_apart,
    sparse_embedding,
    thawed_after_wrapping,
    module_beneath_the_wrapper,
    steps_without_sync,
    bucket_views,
    unused_parameters,
    static_graph,
    delayed_parameters,
    communication_hook,
    power_sgd,
    hook_and_unused_parameters,
    hook_and_bucket_views,
    hook_and_static_graph,
    uneven_inputs,
    compiled,
]


@on_ranks("ddp", "fsdp")
@PRESSURE
@pytest.mark.parametrize("make", [*WITH_COLLECTIVES, *UNLIKE_RANKS, parameter_hooks, batch_norm])
def test_program(engine, make, pressure):
    assert_same_as_plain(make, engine, pressure)


@on_ranks("ddp")
@PRESSURE
@pytest.mark.parametrize("make", OF_DDP)
def test_feature_of_ddp(engine, make, pressure):
    assert_same_as_plain(make, engine, pressure)


@on_ranks("fsdp")
@PRESSURE
@pytest.mark.parametrize("make", [unsharded_parameters])
def test_feature_of_fsdp(engine, make, pressure):
    assert_same_as_plain(make, engine, pressure)


@on_ranks("ddp", "fsdp")
@pytest.mark.parametrize("make", [count_of_all_ranks, sharded_teacher])
def test_no_rank_makes_a_collective_alone_for_a_split_that_is_vouched_for(engine, make):
    ours = train(make, engine, True, split="always", policy=at_most(3) if rank() else None)
    assert_match(ours, train(make, engine, False))


@on_ranks("ddp")
@PRESSURE
def test_an_evaluation_has_the_first_ranks_buffers(engine, pressure):
    outputs = []
    for governed in True, False:
        torch.manual_seed(0)
        program = batch_norm(engine)
        model, optimizer = program.model, sgd(program.model)
        policy = at_most(3) if pressure and rank() else None
        with vramgov.Governor(model, optimizer, policy=policy) as gov:
            evaluate = gov.map if governed else torch.no_grad()(lambda x, module: module(x))
            for batch in batches(3):
                model.train()
                if governed:
                    gov.step(batch, program.loss_of)
                else:
                    optimizer.zero_grad()
                    program.loss_of(batch).backward()
                    optimizer.step()
                model.eval()
                modules = [*[model.module] * rank(), model, model]  # the first on one rank alone
                outputs += [evaluate(batch["x"], module) for module in modules]
    assert_match(outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :])


@on_ranks("ddp")
@PRESSURE
@pytest.mark.parametrize(
    "make", [batch_norm, bucket_views, communication_hook, static_graph, hook_and_static_graph]
)
def test_accumulation_under_no_sync(engine, make, pressure):
    records = []
    for governed in True, False:
        torch.manual_seed(0)
        program, record = make(engine), []
        optimizer = sgd(program.model)
        options = {"policy": at_most(3) if pressure and rank() else None}
        gov = FrameworkGovernor(program.model, optimizer, None, options) if governed else None
        with contextlib.closing(gov) if gov else contextlib.nullcontext():
            for syncs, batch in zip([1, 1, 0, 0, 1, 1, 0, 1], batches(8), strict=True):
                with contextlib.nullcontext() if syncs else program.model.no_sync():
                    loss_of = program.loss_of
                    loss = gov.loss(batch, loss_of, 1 / 3)[0] if gov else loss_of(batch)
                    (loss / 3).backward()
                record += program.state()
                if syncs:
                    optimizer.step()
                    optimizer.zero_grad()
        records.append(record)
    assert_match(*records)


@on_ranks("ddp", "fsdp")
@pytest.mark.parametrize("make", [gathered_negatives, count_of_all_ranks, sharded_teacher])
@pytest.mark.parametrize("cause", ["memory", "error"])
def test_no_rank_is_left_in_a_collective_of_the_function(engine, make, cause):
    program = make(engine)
    first, second = batches(2)

    def weights():
        return [vramgov._torch.local(weight).clone() for weight in program.model.parameters()]

    with vramgov.Governor(program.model, sgd(program.model)) as gov:
        gov.step(first, program.loss_of)
        before, loss_of, expected = weights(), program.loss_of, vramgov.Error
        if rank() and cause == "memory":
            gov.budget = held_bytes() // 2
        elif rank():
            loss_of, expected = lambda _: 1 / 0, ZeroDivisionError
        with pytest.raises(expected, match=None if rank() else "rank 1"):
            gov.step(second, loss_of)
        gov.budget = None
    assert all(map(torch.equal, weights(), before))
