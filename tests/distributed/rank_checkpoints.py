"""What each rank does with checkpoints, for test_ranks.py."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import vramgov
from distributed.rank_runs import Model, by_token, spread, whole
from support.training import assert_match, at_most, padded_tokens
from vramgov._checkpoint import signals

BATCH, STEPS_IN_EPOCH = 8, 5


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def folder(*words):
    return Path(os.environ["RANKS_FOLDER"], "-".join(map(str, words)))


class Tallying(torch.optim.AdamW):
    """It also has state of another shape than its parameter's."""

    def step(self):
        super().step()
        for parameter, state in self.state.items():
            state["tally"] = state.get("tally", parameter.detach().new_zeros(3)) + 1


class Run:
    """With `noisy`, each rank has its own dropout and BatchNorm, so its size matters."""

    def __init__(self, engine, run_dir, seed=0, noisy=False, **options):
        rank, size = place() if engine else (0, 1)
        torch.manual_seed(0)
        data = padded_tokens([3, 12, 7, 1] * (BATCH * STEPS_IN_EPOCH // 4), 12)
        rows = [{key: one[i] for key, one in data.items()} for i in range(len(data["labels"]))]
        self.loader = DataLoader(rows, BATCH // size, sampler=DistributedSampler(rows, size, rank))
        torch.manual_seed(seed)
        middle = (lambda: nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(12))) if noisy else nn.Tanh
        self.model = Model(middle).double()
        self.model.tied = nn.Linear(2, 2).double()
        self.model.tied.weight = self.model.unused.weight
        self.outer = spread(self.model, engine)
        torch.manual_seed(seed + rank)
        self.optimizer = Tallying(self.model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        self.gov = vramgov.Governor(
            self.outer, self.optimizer, scheduler=scheduler, run_dir=run_dir, **options
        )
        self.notes = {"rank": rank - seed, "seen": []}
        self.second = torch.optim.SGD([self.model.layers[1].bias], 0, momentum=0.5)
        self.gov.register(notes=self.notes, second=self.second)

    def train(self, until=None, after_step=lambda: None):
        for batch in self.gov.batches(self.loader, epochs=2):
            self.gov.step(batch, lambda piece: by_token(self.outer, piece))
            self.notes["seen"].append(int(batch["input_ids"].sum()))
            self.second.step()
            after_step()
            if self.gov.steps == until:
                break
        return self

    def weights(self):
        return whole(one.detach() for one in self.model.parameters())

    def bits(self):
        state = [one for entry in self.optimizer.state.values() for one in entry.values()]
        tensors = whole([*self.model.state_dict().values(), *state])
        return self.gov.steps, self.notes, [one.numpy().tobytes() for one in tensors]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.gov.close()


def unbroken_weights():
    with Run(None, None) as run:
        return run.train().weights()


def steps_in(run_dir):
    dist.barrier()
    found = [one.step for one in vramgov._core.list_checkpoints(run_dir)]
    dist.barrier()
    return found


def check_store_resumes_bit_for_bit(engine):
    with Run(engine, None, noisy=True) as run:
        expected = run.train().bits()
    run_dir = folder("exact", engine, place()[1])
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


def check_store_saves_for_another_size(engine):
    with Run(engine, folder(engine, place()[1])) as run:
        run.train(until=7).gov.save()


def check_loading_from_another_size(engine):
    for saved_by in "ddp", "fsdp":
        with Run(engine, folder("again", engine), 5, policy=at_most(1)) as run:
            assert run.gov.resume(folder(saved_by, 2)) == 7
            dist.all_gather_object(draws := [0] * place()[1], float(torch.rand(())))
            assert len(set(draws)) == len(draws)
            assert_match(run.train().weights(), unbroken_weights())
            assert whole([run.optimizer.state[run.model.gain]["tally"]])[0].tolist() == [10] * 3


def check_store_commits_for_all_ranks_or_none(engine):
    rank, run_dir = place()[0], folder("none", engine)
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
        Run(engine, folder("own", rank))


def check_store_saves_when_one_rank_asks(engine):
    """By its clock, and on a signal."""
    rank, run_dir = place()[0], folder("asked", engine)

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
        idle = Run(engine, folder("idle", engine)).train(until=1)
        with idle, Run(engine, run_dir, checkpoint_every="1h") as run:
            run.train(after_step=after_step)
    assert steps_in(folder("idle", engine)) == [1]
    assert stop.value.code == 75 and steps_in(run_dir) == [6, 3]


def check_killed(engine):
    """Under `torchrun --max-restarts`."""
    rank, is_first = place()[0], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    def after_step():
        if is_first and rank == 1 and run.gov.steps == 7:
            os.kill(os.getpid(), signal.SIGKILL)

    with Run(engine, folder("killed"), checkpoint_every=2) as run:
        assert run.gov.resume() in ([0] if is_first else [4, 6])
        try:
            run.train(after_step=after_step)
        except vramgov.Error as error:
            print(error, flush=True)
            raise
        assert_match(run.weights(), unbroken_weights())
