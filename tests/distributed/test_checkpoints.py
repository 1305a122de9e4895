"""Ranks save and resume together."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import vramgov
from distributed.models import whole
from distributed.pool import on_ranks
from distributed.resumable import Run, place, unbroken_weights
from support.training import assert_match, at_most, cpu_only
from vramgov._checkpoint import signals
from vramgov._cli import main as cli


def steps_in(run_dir):
    dist.barrier()
    steps = [found.step for found in vramgov._core.list_checkpoints(run_dir)]
    dist.barrier()
    return steps


@on_ranks("ddp", "fsdp", "hybrid-4")
def test_a_run_resumes_bit_for_bit_from_the_last_whole_checkpoint(engine, tmp_path):
    with Run(engine, None, noisy=True) as run:
        expected = run.train().bits()
    run_dir = tmp_path
    with Run(engine, run_dir, noisy=True, checkpoint_every=1, keep_checkpoints=2) as run:
        assert run.gov.resume() == 0
        run.train(until=7)
    assert steps_in(run_dir) == [7, 6]
    if place()[0] == 0:  # one byte of the last rank's
        file = max((run_dir / "checkpoints").glob("*-step-7/rank-*.rest.safetensors"))
        *kept, last = file.read_bytes()
        file.write_bytes(bytes([*kept, last ^ 1]))
    with Run(engine, run_dir, seed=5, noisy=True) as run:
        assert run.gov.resume() == 6
        assert run.train().bits() == expected


@on_ranks("ddp", "fsdp")
def test_each_rank_gets_back_what_nobody_has_registered(engine, tmp_path):
    def train(run, until=None):
        model, optimizer = run.model, run.optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
        run.gov.resume()

        def after_step():
            model.seen = getattr(model, "seen", torch.zeros(())) + place()[0] + 1
            plateau.step(1.0)

        return run.train(until, after_step).bits(), float(model.seen), plateau.state_dict()

    with Run(engine, tmp_path / "whole") as run:
        expected = train(run)
    with Run(engine, tmp_path / "parts", checkpoint_every=3) as run:
        train(run, until=7)
    with Run(engine, tmp_path / "parts", seed=5) as run:
        assert train(run) == expected


@on_ranks("ddp", "fsdp")
def test_ranks_agree_on_a_branch_and_hand_their_folder_over(engine, tmp_path):
    old = Run(engine, tmp_path, checkpoint_every=2).train(until=6)
    with Run(engine, tmp_path, checkpoint_every=1, keep_checkpoints=1) as run:
        run.train(until=2)
    with pytest.raises(vramgov.Error, match="took over"):
        old.train()
    with Run(engine, tmp_path, checkpoint_every=1, keep_checkpoints=1) as run:
        assert run.gov.resume() == 6
        assert run.gov.resume(tmp_path / "checkpoints" / "000001-step-2") == 2
        run.train(until=4)
    assert steps_in(tmp_path) == [4, 2, 6, 4, 2]
    with Run(engine, tmp_path, checkpoint_every=1) as run:
        assert run.gov.resume() == 4
        run.gov.save(wait=True)
        dist.barrier()
        if place()[0] == 0:
            (tmp_path / "checkpoints").rename(tmp_path / "moved")
        run.train(until=5)
    assert steps_in(tmp_path) == [5]


def save_seven_steps(engine, run_dir):
    with Run(engine, run_dir) as run:
        run.train(until=7).gov.save()


@pytest.fixture(scope="module", params=["ddp", "fsdp"])
def saved_by_two(request, rank_pool, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp(request.param)
    rank_pool.run(2, save_seven_steps, request.param, run_dir)
    return run_dir


@on_ranks("ddp-4", "fsdp-4", "hybrid-4")
def test_a_run_resumes_on_more_ranks(engine, saved_by_two, tmp_path):
    with Run(engine, tmp_path, 5, policy=at_most(1)) as run:
        assert run.gov.resume(saved_by_two) == 7
        dist.all_gather_object(draws := [0] * place()[1], float(torch.rand(())))
        assert len(set(draws)) == len(draws)
        assert_match(run.train().weights(), unbroken_weights())
        assert whole([run.optimizer.state[run.model.gain]["tally"]])[0].tolist() == [10] * 3


@cpu_only
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_process_resumes_and_exports_what_ranks_have_saved(saved_by_two, tmp_path):
    with Run(None, tmp_path / "alone", seed=5) as run:
        assert run.gov.resume(saved_by_two) == 7
        saved = {key: tensor.clone() for key, tensor in run.model.state_dict().items()}
        assert_match(run.train().weights(), unbroken_weights())

    del saved["tied.weight"]  # which is stored under its first name
    target = tmp_path / "weights.safetensors"
    assert cli.main(["checkpoints", str(saved_by_two), "--export", str(target)]) == 0
    readings = [load_file(target)]
    if saved_by_two.name.startswith("fsdp"):
        readings.append({key: torch.empty_like(tensor) for key, tensor in saved.items()})
        (path,) = saved_by_two.glob("checkpoints/*-step-7")
        dcp.load(readings[-1], storage_reader=dcp.HuggingFaceStorageReader(str(path)))
    for found in readings:
        assert found.keys() == saved.keys() and all(found[key].equal(saved[key]) for key in saved)


@on_ranks("ddp", "fsdp")
def test_a_save_is_committed_for_all_ranks_or_none(engine, tmp_path):
    rank, run_dir = place()[0], tmp_path / "shared"
    with Run(engine, run_dir) as run:
        run.train(until=1).gov.save(wait=True)
        for steps, where in enumerate(["snapshot", "disk"], 2):
            run.train(until=steps)
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1 and where == "snapshot":
                    patch.setitem(run.notes, "odd", object())
                elif rank == 1:  # it writes where there is no folder
                    patch.setattr(
                        run.gov._checkpoints._save_group.channel, "heard", lambda *_: [[1]]
                    )
                with pytest.raises(vramgov.CheckpointError, match="Cannot save"):
                    run.gov.save(wait=True)
        assert steps_in(run_dir) == [1]
        assert not [*(run_dir / "checkpoints").glob(".unfinished-*")]

        # A failure in the background comes out of the same step on every rank.
        if rank == 1:
            run.notes["odd"] = object()
        run.gov.save()
        with pytest.raises(vramgov.CheckpointError):
            run.train()
        assert run.gov.steps == 4
        run.notes.pop("odd", None)
        with pytest.raises(vramgov.Error, match="together"):
            run.train(until=5) if rank else run.gov.save()
        run.gov.save(wait=True)
        assert steps_in(run_dir) == [4, 1]
    with pytest.raises(vramgov.CheckpointError, match="same run_dir" if rank else "rank 1"):
        Run(engine, tmp_path / str(rank))


@on_ranks("ddp", "fsdp")
def test_all_ranks_save_when_one_asks(engine, tmp_path):
    """By its clock, and on a signal."""
    rank, run_dir = place()[0], tmp_path / "asked"

    def after_step():
        if rank == 1 and run.gov.steps == 2:
            run.gov._checkpoints._cadence.restart(0, time.monotonic() - 3601)
        if rank == 1 and run.gov.steps == 5:
            signal.raise_signal(signal.SIGTERM)
        if run.gov.steps == 6:  # one rank's time is up while the other is still at work
            time.sleep(0.5 * rank)
            dist.barrier()

    with pytest.raises(SystemExit) as stop, pytest.MonkeyPatch.context() as patch:
        patch.setattr(signals, "GRACE_SECONDS", 0.01)
        idle = Run(engine, tmp_path / "idle").train(until=1)
        with idle, Run(engine, run_dir, checkpoint_every="1h") as run:
            run.train(after_step=after_step)
    assert steps_in(tmp_path / "idle") == [1]
    assert stop.value.code == 75 and steps_in(run_dir) == [6, 3]


@cpu_only
def test_a_killed_rank_ends_the_others_and_torchrun_resumes_them(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    script = Path(__file__).with_name("killed_rank.py")
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # Otherwise torch's own gloo group may look for the ranks of the first start.
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", script, tmp_path],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert "Another rank has ended" in done.stdout
