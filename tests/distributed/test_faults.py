"""Collectives that fail, NCCL's first uses, and waits for memory on one rank."""

import datetime
import itertools
import threading
import time
from contextlib import closing, contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import vramgov
from distributed.models import (
    Model,
    by_token,
    even_batches,
    is_last_rank,
    new_mesh_names,
    rank,
    whole,
)
from distributed.pool import exhaustive, on_ranks
from support.training import assert_match, at_most, gradients, sgd
from vramgov import _torch
from vramgov._adapters.framework_governor import FrameworkGovernor
from vramgov._distributed import multi_process
from vramgov._torch import sharding

NCCL_ERROR = (
    "NCCL error in: ProcessGroupNCCL.cpp, unhandled cuda error\nncclUnhandledCudaError: Call to "
    "CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'"
)
LONG_SECONDS = 900  # a timeout that outlasts the test's own
SHORT_SECONDS = 6


@pytest.fixture(scope="module", autouse=True)
def new_ranks_afterwards(rank_pool):
    """DTensor's caches keep these tests' many process groups, each with a thread that polls."""
    yield
    rank_pool.close()


def new_model(engine, timeout_seconds=LONG_SECONDS, dtype=torch.float64, **options):
    """The module, and what is called, on process groups of their own."""
    torch.manual_seed(0)
    model = Model().to(dtype)
    del model.unused, model.rare
    model.register_buffer("count", torch.zeros(3))
    timeout = datetime.timedelta(seconds=timeout_seconds)
    if engine == "ddp":
        return model, DistributedDataParallel(model, process_group=dist.new_group(timeout=timeout))
    grid = (
        torch.arange(dist.get_world_size()).view(2, -1)
        if engine == "hybrid"
        else torch.arange(dist.get_world_size())
    )
    lines = [grid.T, grid] if engine == "hybrid" else [grid[None]]
    groups = [dist.new_subgroups_by_enumeration(line.tolist(), timeout)[0] for line in lines]
    mesh = DeviceMesh.from_group(groups, "cpu", grid, mesh_dim_names=new_mesh_names(len(groups)))
    for unit in *model.layers[1::2], model:
        fully_shard(unit, mesh=mesh, **options)
    return model, model


def local_weights(model):
    return [_torch.local(weight).detach().clone() for weight in model.parameters()]


def own_batch(seed=0):
    torch.manual_seed(seed)
    batches = even_batches()
    return batches[rank()], {key: torch.cat([b[key] for b in batches]) for key in batches[0]}


@contextmanager
def as_over_nccl(see):
    """Takes a GPU's paths on the CPU, and calls `see` before each collective and each wait."""
    all_reduce, launch, broadcast = dist.all_reduce, sharding._launch, dist._broadcast_coalesced
    norm, is_nested = nn.utils.clip_grad_norm_, []

    class Work:
        def __init__(self, work):
            self.work, self.is_completed, self.error = work, work.is_completed, None

        def wait(self, *timeout):
            self.work.wait(*timeout)
            try:
                self.error or see("wait")
            except RuntimeError as error:
                self.error = error
            if self.error:
                raise self.error

    def seen_all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if not is_nested:
            see("all-reduce", group, tensor.nbytes, tensor.dtype, str(op))
        work = all_reduce(tensor, op, group, async_op)
        return work and Work(work)

    def seen_launch(own, output, given, group, op=None, **options):
        if op is None:
            see("all-gather", group, output.nbytes)
        else:
            see("reduce-scatter", group, given.nbytes, given.dtype, str(op))
        is_nested.append(True)
        try:
            return launch(own, output, given, group, **options, **{"op": op} if op else {})
        finally:
            is_nested.pop()

    def seen_broadcast(group, *args):
        see("broadcast", group)
        broadcast(group, *args)

    def seen_norm(parameters, most):
        if _torch.is_shard(parameters[0]):
            see("norm")
        return norm(parameters, most)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multi_process, "_uses_nccl", lambda *_: True)
        patch.setattr(dist, "all_reduce", seen_all_reduce)
        patch.setattr(dist, "_broadcast_coalesced", seen_broadcast)
        patch.setattr(sharding, "_launch", seen_launch)
        patch.setattr(nn.utils, "clip_grad_norm_", seen_norm)
        yield


class Fault:
    """Once it is armed, raises at the collective of that number."""

    def __init__(self):
        self.seen, self.at, self.error = [], None, None

    def arm(self, at, error):
        self.seen, self.at, self.error = [], at, error

    def __call__(self, kind, *_):
        self.seen.append(kind)
        if len(self.seen) - 1 == self.at:
            raise self.error


def nccl_error():
    return dist.DistBackendError(NCCL_ERROR)


@contextmanager
def fails_on_all_ranks(model, cause="out of memory", ranks=None):
    before, ranks = local_weights(model), ranks or [dist.get_world_size() - 1]
    with pytest.raises(vramgov.Error, match=cause) as caught:
        yield
    assert any(f"failed on rank {failed}" in str(caught.value) for failed in ranks), caught.value
    assert all(map(torch.equal, local_weights(model), before))


@on_ranks("ddp", "fsdp", exhaustive("hybrid-4"))
def test_any_collective_of_a_step_may_fail(engine):
    fault, batch, kinds = Fault(), own_batch()[0], set()
    with as_over_nccl(fault):
        for at in itertools.count():
            for ranks in [dist.get_world_size() - 1], range(dist.get_world_size()):
                model, outer = new_model(engine)
                with vramgov.Governor(outer, sgd(model), max_grad_norm=1.0) as gov:
                    step = lambda it=outer: gov.step(batch, lambda b: by_token(it, b))  # noqa: E731
                    step()
                    fault.arm(None, None)
                    step()
                    if at == len(fault.seen):
                        wanted = {"all-reduce", "wait", "broadcast"}
                        if engine != "ddp":
                            wanted = {"all-gather", "reduce-scatter", "norm"}
                            wanted |= {"all-reduce"} if engine == "hybrid" else set()
                        assert kinds == wanted
                        return
                    kinds.add(fault.seen[at])
                    error = torch.OutOfMemoryError("out of memory") if at % 2 else nccl_error()
                    fault.arm(at if rank() in ranks else None, error)
                    for _ in range(2):  # and it stays failed
                        with fails_on_all_ranks(model, ranks=ranks):
                            step()
                    fault.arm(None, None)


@on_ranks("ddp", "fsdp")
def test_a_failed_collective_leaves_a_checkpoint_possible(engine, tmp_path):
    fault, batch = Fault(), own_batch()[0]
    with as_over_nccl(fault):
        model, outer = new_model(engine)
        with vramgov.Governor(outer, sgd(model), run_dir=tmp_path) as gov:
            gov.step(batch, lambda b: by_token(outer, b))
            fault.arm(1 if is_last_rank() else None, nccl_error())
            with fails_on_all_ranks(model):
                gov.step(batch, lambda b: by_token(outer, b))
            gov.save(wait=True)
    again, outer = new_model(engine)
    with vramgov.Governor(outer, sgd(again), run_dir=tmp_path) as gov:
        assert gov.resume() == 1
    assert_match(local_weights(again), local_weights(model))


@on_ranks("ddp", "fsdp", "ddp-4")
def test_a_collective_fails_in_the_function_or_the_warm_up(engine):
    batch, failing = own_batch()[0], []

    def loss_of(b):
        if failing and is_last_rank():
            raise RuntimeError(NCCL_ERROR)
        return by_token(outer, b)

    for steps_before in 0, 1:
        model, outer = new_model(engine)
        with vramgov.Governor(outer, sgd(model)) as gov:
            failing.clear()
            for _ in range(steps_before):
                gov.step(batch, loss_of)
            failing.append(True)
            with fails_on_all_ranks(model):
                gov.step(batch, loss_of)

    with as_over_nccl(fault := Fault()):
        model, outer = new_model(engine)
        fault.arm(dist.get_world_size() // 2 + 1 if is_last_rank() else None, nccl_error())
        with fails_on_all_ranks(model, "warm-up.*"):
            vramgov.Governor(outer, sgd(model))


@on_ranks("ddp", "fsdp")
def test_a_failure_frees_a_rank_that_waits_for_its_gpu(engine):
    """Over NCCL, only a rank's own abort ends its kernels."""
    aborted, batch, is_armed = threading.Event(), own_batch()[0], []
    abort = _torch.abort_groups

    def see(*_):
        if is_armed and is_last_rank():
            raise nccl_error()
        assert not is_armed or aborted.wait(LONG_SECONDS)

    with as_over_nccl(see), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_torch, "abort_groups", lambda *args: (abort(*args), aborted.set()))
        model, outer = new_model(engine)
        with vramgov.Governor(outer, sgd(model)) as gov:
            is_armed.append(True)
            with fails_on_all_ranks(model):
                gov.step(batch, lambda b: by_token(outer, b))


@on_ranks("ddp")
def test_a_failure_frees_a_rank_that_gloo_has_not_told(engine):
    """As when a connection closes in the middle of a message."""
    batch = own_batch()[0]
    with as_over_nccl(fault := Fault()), pytest.MonkeyPatch.context() as patch:
        aborts = []
        patch.setattr(_torch, "abort_groups", lambda *args: aborts.append(args))
        model, outer = new_model(engine)
        with vramgov.Governor(outer, sgd(model)) as gov:
            fault.arm(1 if is_last_rank() else None, nccl_error())
            with fails_on_all_ranks(model):
                gov.step(batch, lambda b: by_token(outer, b))
    _torch.abort_groups(*aborts[0])


@on_ranks("ddp", "fsdp")
def test_a_hook_that_raises_on_one_rank_stops_all_before_the_update(engine):
    model, outer = new_model(engine, dtype=torch.float32)
    twin, (own, everything) = new_model("ddp", dtype=torch.float32)[0], own_batch()
    scaler = torch.amp.GradScaler("cpu")
    with vramgov.Governor(outer, sgd(model), scaler=scaler) as gov:
        before = local_weights(model)
        with model.gain.register_post_accumulate_grad_hook(lambda _: [None][rank()]):
            with pytest.raises(IndexError if rank() else vramgov.Error):
                gov.step(own, lambda b: by_token(outer, b))
        assert all(map(torch.equal, local_weights(model), before))
        gov.step(own, lambda b: by_token(outer, b))
    by_token(twin, everything).backward()
    sgd(twin).step()
    assert_match(whole(model.parameters()), twin.parameters(), 1e-5)


@on_ranks("ddp")
def test_a_collective_fails_under_a_framework(engine):
    batch = own_batch()[0]
    with as_over_nccl(fault := Fault()):
        for accumulates in False, True:
            model, outer = new_model(engine)
            with closing(FrameworkGovernor(outer, sgd(model), None, {})) as gov:
                for _ in range(accumulates):
                    with outer.no_sync():
                        gov.loss(batch, lambda b, it=outer: by_token(it, b), 1)[0].backward()
                fault.arm(1 if is_last_rank() else None, nccl_error())
                with fails_on_all_ranks(model):
                    gov.loss(batch, lambda b, it=outer: by_token(it, b), 1)[0].backward()


@on_ranks("ddp", "fsdp-4", "hybrid-4")
def test_every_collective_is_warmed_up(engine):
    seen, is_in_step = set(), []

    def see(*signature):
        if signature[0] not in ("wait", "norm"):
            assert not is_in_step or signature in seen, signature
            seen.add(signature)

    def loss_of(b):
        is_in_step.append(True)
        logits = outer(b["input_ids"])
        return logits.square().mean(), logits.sum(0).repeat(10, 1)

    options = [{}]
    if engine != "ddp":
        options += [
            {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, dtype)}
            for dtype in (None, torch.float32)
        ]
        options += [{"reshard_after_forward": 2}] * (
            dist.get_world_size() == 4 and engine == "fsdp"
        )
    for sharding_options in options:
        with as_over_nccl(see):
            model, outer = new_model(engine, dtype=torch.float32, **sharding_options)
            model.layers[1].bias.requires_grad_(False)
            with vramgov.Governor(outer, sgd(model), policy=at_most(2 + rank())) as gov:
                for thaws in False, False, True, False:
                    count = len(seen)
                    if thaws:
                        model.layers[1].bias.requires_grad_(True)
                    if engine == "ddp" and rank() == 0:  # which notices the change alone
                        gov.map(own_batch()[0]["input_ids"], model)
                    gov.step(own_batch()[0], loss_of)
                    is_in_step.clear()
                    assert thaws or len(seen) == count


@contextmanager
def neighbour(gov, seconds):
    """It leaves the last rank nothing for so long."""
    limit, end = gov._engine.limit, time.monotonic() + seconds
    read_room = limit.read_room

    def squeezed(gauge, *args):
        room = read_room(gauge, *args)
        if is_last_rank() and time.monotonic() < end:
            room.calm_bytes = room.now_bytes = 1024
        return room

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limit, "read_room", squeezed)
        yield


@on_ranks("ddp", "fsdp")
def test_a_wait_for_memory_may_outlast_the_timeout(engine):
    model, outer = new_model(engine, SHORT_SECONDS)
    twin = new_model("ddp")[0]
    optimizer = sgd(twin)
    with vramgov.Governor(outer, sgd(model), policy=vramgov.Policy(max_wait=None)) as gov:
        for seed, seconds in enumerate([0.5, 0, SHORT_SECONDS + 1, 0.5, 0]):
            own, everything = own_batch(seed)
            dist.barrier()
            with neighbour(gov, seconds):
                result = gov.step(own, lambda b: by_token(outer, b))
            optimizer.zero_grad()
            loss = by_token(twin, own)
            by_token(twin, everything).backward()
            optimizer.step()
            assert_match([result.loss, *whole(model.parameters())], [loss, *twin.parameters()])
        assert not is_last_rank() or gov._engine.telemetry.events["wait"]

    with vramgov.Governor(outer, sgd(model), policy=vramgov.Policy(max_wait=0.5)) as gov:
        with neighbour(gov, LONG_SECONDS), pytest.raises(vramgov.DoesNotFit):
            gov.step(own, lambda b: by_token(outer, b))
        assert_match(whole(model.parameters()), twin.parameters())
        gov.step(own, lambda b: by_token(outer, b))


@on_ranks("ddp")
def test_a_wait_under_a_framework(engine):
    model, outer = new_model(engine, SHORT_SECONDS)
    twin, (own, everything) = new_model("ddp")[0], own_batch()
    options = {"policy": vramgov.Policy(max_wait=None)}
    with closing(FrameworkGovernor(outer, sgd(model), None, options)) as gov:
        loss = lambda: gov.loss(own, lambda b: by_token(outer, b), 1)[0]  # noqa: E731
        with neighbour(gov, SHORT_SECONDS + 1):  # while the others send their gradients
            loss().backward()
        by_token(twin, everything).backward()
        assert_match(gradients(model), gradients(twin))

        with neighbour(gov, LONG_SECONDS):
            if is_last_rank():
                with pytest.raises(vramgov.DoesNotFit, match="init_process_group"):
                    gov.map(own["input_ids"], model)
            dist.barrier()
            with pytest.raises(vramgov.DoesNotFit, match=f"timeout of {SHORT_SECONDS} s"):
                with outer.no_sync():
                    loss().backward()
                loss().backward()
