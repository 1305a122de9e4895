"""The jobs of examples/jobs finish in their share of the plain peak, and learn the same."""

import gc
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch

import vramgov
from benchmarks.spills import noting_spills
from examples.jobs import JOBS, Run
from support.processes import on_card
from support.savings_models import held_bytes, memory
from support.tiling import room_for
from support.training import DEVICE, cpu_only, gradients, mlp, sgd
from vramgov._batch.batch import Batch

transformers = pytest.importorskip("transformers")
VOCABULARY = 256
SLOW = "padding_free", "rnn", "vlm", "moe"


class Outcome(NamedTuple):
    peak_bytes: int
    tensors: np.ndarray  # weights and buffers
    moments: np.ndarray  # which follow the gradients, however small the learning rate is


@pytest.fixture
def train(monkeypatch, tmp_path):
    optimizers, initialise = [], torch.optim.Optimizer.__init__
    wrapped, plain_wrap = [], vramgov.wrap

    def note(optimizer, *args, **kwargs):
        initialise(optimizer, *args, **kwargs)
        optimizers.append(optimizer)

    def wrap(model, *args, **kwargs):
        wrapped.append(plain_wrap(model, *args, **kwargs))

    def run(job, budget=None, is_small=True, after_step=lambda: None):
        for library in job.libraries:
            pytest.importorskip(library)
        function = job.load()
        if is_small and (utils := sys.modules.get("trl.trainer.utils")):
            # Its buffer is for 32,768 classes, whatever the model has.
            monkeypatch.setattr(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", VOCABULARY, raising=False)
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(True)
        transformers.set_seed(0)
        memory().restart_peak()
        models = function(
            Run(budget, is_small, device=DEVICE, after_step=after_step, folder=str(tmp_path))
        )
        peak_bytes = memory().usage().peak_bytes
        weights = [weight for model in models for weight in model.parameters()]
        states = [it.state[weight] for weight in weights for it in optimizers if weight in it.state]
        optimizers.clear()
        moments = (state.get("exp_avg", state.get("momentum_buffer")) for state in states)
        tensors = (tensor for model in models for tensor in model.state_dict().values())
        return Outcome(peak_bytes, *(map(flat, (tensors, moments)) if is_small else (None, None)))

    monkeypatch.setattr(torch.optim.Optimizer, "__init__", note)
    monkeypatch.setattr(vramgov, "wrap", wrap)
    yield run
    for model in wrapped:
        vramgov.unwrap(model)


def flat(tensors):
    return np.concatenate([tensor.cpu().numpy().ravel() for tensor in tensors], dtype=np.float64)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def plainly_and_in_its_share(train, job, is_small):
    before_bytes = held_bytes()
    plain = train(job, is_small=is_small)
    gc.collect()
    overhead_bytes = memory().supply().overhead_bytes
    budget = held_bytes() + int(job.share * (plain.peak_bytes + overhead_bytes - before_bytes))
    spilled = []

    def after_step():
        memory().restart_peak()
        spilled.append(max(spills, default=0))
        spills.clear()

    with noting_spills(memory()) as spills:
        ours = train(job, budget, is_small, after_step)
    assert spilled[1:] == [0, 0] and not spills  # only the profiled step may
    return plain, ours


@cpu_only
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in SLOW)) for name in JOBS]
)
def test_a_job_matches_plain_training(train, name):
    plain, ours = plainly_and_in_its_share(train, JOBS[name], is_small=True)
    assert error(ours.tensors, plain.tensors) < 1e-5
    assert error(ours.moments, plain.moments) < 1e-4


@on_card(memory="24GiB")
@pytest.mark.parametrize("name", ["unet", "unet_3d", "gan", "rnn", "graph", "distillation"])
def test_a_job_of_its_real_size_finishes_on_a_gpu(train, name):
    plain, _ = plainly_and_in_its_share(train, JOBS[name], is_small=False)
    assert plain.peak_bytes > 3 << 30


@on_card(memory="24GiB")
@pytest.mark.parametrize("is_governed", [False, True])
def test_a_ctc_loss_takes_its_lengths_from_the_host(is_governed):
    model, own = mlp(8, 8, 8, dtype=torch.float32), torch.ctc_loss
    optimizer, sound = sgd(model), torch.randn(20, 2, 8, device=DEVICE)

    def loss_of(sound):
        print("An effect, so that a governor watches the operators.")
        labels = torch.ones(2, 3, dtype=torch.long, device=DEVICE)
        lengths = torch.tensor([[20, 17], [3, 2]])
        return torch.nn.functional.ctc_loss(model(sound).log_softmax(-1), labels, *lengths)

    if is_governed:
        with vramgov.Governor(model, optimizer, budget="2GiB") as governor:
            governor.step(sound, loss_of)
    else:
        vramgov.wrap(model, optimizer, "2GiB")
        loss_of(sound).backward()
        vramgov.unwrap(model)
    assert len(gradients(model)) == 4 and torch.ctc_loss is own


@cpu_only
def test_pairs_are_not_cut_apart_on_trust(train, monkeypatch):
    def govern(trainer, budget):
        trainers.append(trainer)
        plain_govern(trainer, split="always", policy=vramgov.Policy(max_micro_batch=4))

    hf = pytest.importorskip("vramgov.hf")
    plain_govern, trainers = hf.govern, []
    monkeypatch.setattr(hf, "govern", govern)
    ours, plain = (train(JOBS["dpo"], budget) for budget in ("1GiB", None))
    assert trainers[0].state.log_history[0]["vramgov/pieces"] == 1
    assert error(ours.moments, plain.moments) < 1e-5


@pytest.mark.parametrize("is_by_sample", [False, True])
def test_the_samples_of_a_detection_batch_are_counted(is_by_sample):
    images = tuple(torch.rand(3, 8, 8 + row) for row in range(12))
    targets = tuple({"boxes": torch.rand(row % 3, 4)} for row in range(12))
    rows = [target | {"image": image} for image, target in zip(images, targets, strict=True)]
    batch = Batch(rows if is_by_sample else (images, targets))
    assert batch.samples == 12 and "items of lists" in batch.obstacle


@on_card(memory="24GiB")
def test_generation_under_autocast_has_room_for_the_casts():
    with torch.device(DEVICE):
        model = torch.nn.Sequential(*(torch.nn.Linear(1 << 14, 1 << 14) for _ in range(3)))
    vramgov.wrap(model, budget=room_for((3 << 30) + (500 << 20)))
    try:
        with noting_spills(memory()) as spills, torch.no_grad(), torch.autocast(DEVICE):
            model(torch.ones(1, 1 << 14, device=DEVICE))
    finally:
        vramgov.unwrap(model)
    assert not spills
