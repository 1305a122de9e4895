"""DDP and FSDP2, with real processes over gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from distributed.rank_checkpoints import Run, folder, unbroken_weights
from support.training import assert_match, cpu_only
from vramgov._cli import main as cli

CHECKS = Path(__file__).with_name("rank_checks.py")
FAULTS = Path(__file__).with_name("rank_faults.py")


@pytest.fixture(autouse=True)
def _shared_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKS_FOLDER", str(tmp_path))


def launch(ranks, checks, count, *options, script=CHECKS, environment=os.environ):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", *options]
    done = subprocess.run(
        [*command, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", script, *checks.split()],
        env={**environment, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("passed:") == ranks * count
    return done.stdout


@cpu_only
def test_steps():
    launch(2, "any:ddp,fsdp ddp:ddp sharded:fsdp", 29)


@cpu_only
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_checkpoints_and_other_sizes(tmp_path):
    launch(2, "store:ddp,fsdp", 8)
    checks = (
        "loading:ddp,fsdp,hybrid pressure:ddp,fsdp failures:ddp,hybrid bit_for:hybrid options:fsdp"
    )
    launch(4, f"{checks} lone_bucket:ddp", 10)

    with Run(None, folder("alone"), seed=5) as run:
        assert run.gov.resume(folder("fsdp", 2)) == 7
        saved = {key: one.clone() for key, one in run.model.state_dict().items()}
        assert_match(run.train().weights(), unbroken_weights())

    del saved["tied.weight"]  # which is stored under its first name
    target = tmp_path / "weights.safetensors"
    assert cli.main(["checkpoints", str(folder("fsdp", 2)), "--export", str(target)]) == 0
    by_torch = {key: torch.empty_like(one) for key, one in saved.items()}
    (path,) = folder("fsdp", 2).glob("checkpoints/*-step-7")
    dcp.load(by_torch, storage_reader=dcp.HuggingFaceStorageReader(str(path)))
    for found in load_file(target), by_torch:
        assert found.keys() == saved.keys() and all(found[key].equal(saved[key]) for key in saved)


@cpu_only
def test_failing_collectives_warm_up_and_long_waits():
    launch(2, "any:ddp,fsdp ddp:ddp", 17, script=FAULTS)


@cpu_only
def test_failing_collectives_and_warm_up_on_four_ranks():
    launch(4, "each_collective:hybrid function_or:ddp warm_up_comes:fsdp,hybrid", 4, script=FAULTS)


def test_on_a_card(gpu):
    launch(2, "", 3, script=CHECKS.with_name("rank_cards.py"), environment=gpu.environ())


@cpu_only
def test_a_killed_rank_ends_the_others_and_torchrun_resumes_them(monkeypatch):
    # Otherwise torch's own gloo group may look for the ranks of the first start.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    assert "Another rank has ended" in launch(2, "killed:fsdp", 1, "--max-restarts=1")
