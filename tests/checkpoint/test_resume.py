"""A run that is stopped and resumed ends as an unbroken one does."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import vramgov
from support.processes import (
    also_on_card,
)
from support.resumable import Noisy, Run, checkpoints, shuffled, steps_in
from support.training import (
    DEVICE,
    assert_match,
    held_bytes,
    mlp,
    needs_values,
    padded_tokens,
)

pytestmark = also_on_card


class Stream(IterableDataset):
    def __iter__(self):
        data = Noisy()
        return (data[int(index)] for index in torch.randperm(len(data)))


def stateful(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(Noisy(), batch_size=4, shuffle=True, **options)


LOADERS = {
    "no workers": shuffled,
    "2 workers": lambda: shuffled(num_workers=2),
    "persistent workers": lambda: shuffled(num_workers=2, persistent_workers=True),
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(5), drop_last=True),
    "stream": lambda: DataLoader(Stream(), batch_size=4),
    "list": lambda: [(torch.ones(4, 6).cumsum(0) * i, torch.arange(4)) for i in range(4)],
    "torchdata": stateful,
}


@needs_values
@pytest.mark.parametrize("name", LOADERS)
def test_a_stop_at_every_step_of_three_epochs(tmp_path, name):
    make = LOADERS[name]
    with Run(None) as plain:
        loader = make()
        for _ in range(3):
            for batch in loader:
                plain.step(batch)
    with Run(tmp_path / "whole", checkpoint_every=1, keep_checkpoints=None) as whole:
        assert whole.train(make()).state() == plain.state()
    total = whole.gov.steps
    assert steps_in(tmp_path / "whole") == [*range(1, total + 1)]

    for step, checkpoint in enumerate(checkpoints(tmp_path / "whole"), 1):
        with Run(tmp_path / "again", seed=1) as run:
            assert run.gov.resume(checkpoint) == step
            loader = make()
            torch.rand(3)
            assert run.train(loader).state() == plain.state(), step
        if isinstance(data := getattr(loader, "dataset", None), Noisy):
            assert data.loads.sum() == sum(map(len, run.notes["order"][step:]))


@needs_values
@pytest.mark.parametrize("name", ["no workers", "persistent workers", "own generator", "torchdata"])
@pytest.mark.parametrize("when", ["before the step", "after the step", "after the epoch"])
def test_a_save_anywhere_in_a_loop_over_epochs(tmp_path, name, when):
    def train(run, saves, source=None):
        loader = LOADERS[name]()
        run.gov.resume(source)
        for _ in range(run.gov.epoch, 2):
            for batch in run.gov.batches(loader):
                saves and when == "before the step" and run.gov.save()
                run.step(batch)
                saves and when == "after the step" and run.gov.save()
            run.notes["order"].append(float(torch.rand(1)))
            saves and when == "after the epoch" and run.gov.save()
        return run.state()

    with Run(tmp_path / "whole", keep_checkpoints=None) as whole:
        expected = train(whole, True)
    for checkpoint in checkpoints(tmp_path / "whole")[:5]:
        if name == "torchdata" and checkpoint.name.endswith("step-0"):
            continue  # it draws its seed when it is made, and has no state before its first batch
        with Run(tmp_path / "again", seed=1) as run:
            assert train(run, False, checkpoint) == expected, checkpoint


@needs_values
def test_a_loop_that_is_left_goes_on_and_its_due_save_is_made(tmp_path):
    with Run(None) as whole:
        whole.train(shuffled())
    with Run(tmp_path, checkpoint_every=3) as run:
        loader = shuffled()
        for batch in run.gov.batches(loader, 3):
            run.step(batch)
            if run.gov.steps == 3:
                break
        for batch in run.gov.batches(loader, 3):
            if run.gov.steps == 7:
                break
            run.step(batch)
        assert run.train(loader).state() == whole.state()
        with pytest.raises(vramgov.InvalidInput, match="counts from the start"):
            run.gov.batches(loader, 1)
    assert steps_in(tmp_path) == [6, 9, 12]
    with Run(tmp_path) as run:
        run.gov.resume()
        assert run.train(shuffled()).gov.steps == 12
        assert run.train(shuffled(), epochs=4).gov.steps == 16


def test_epochs_are_passed_on_to_a_sampler():
    data = Noisy()
    loader = DataLoader(data, 14, sampler=DistributedSampler(data, 1, 0))
    with Run(None) as run:
        first, second = run.train(loader, 2).notes["order"]
        assert first != second
        with pytest.raises(vramgov.InvalidInput, match="only once"):
            run.train(iter(loader), math.inf)


def test_other_data_is_refused(tmp_path):
    with Run(tmp_path, checkpoint_every=3) as run:
        run.train(shuffled(), 1)
    with Run(tmp_path) as run:
        run.gov.resume()
        with pytest.raises(vramgov.CheckpointError, match="4 batches, but this one has 7"):
            run.train(DataLoader(Noisy(), 2))


@needs_values
def test_padded_pieces_with_dropout_and_a_scaler_repeat(tmp_path):
    def train(folder, resumes):
        torch.manual_seed(resumes)
        model = nn.Sequential(nn.Embedding(50, 16), nn.Dropout(0.2), nn.Linear(16, 50)).to(DEVICE)
        model[2].weight = model[0].weight
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=3)
        policy = vramgov.Policy(max_micro_batch=2)
        optimizer = torch.optim.NAdam(model.parameters())

        def loss(batch):
            logits = model(batch["input_ids"]).flatten(0, 1)
            return nn.functional.cross_entropy(logits, batch["labels"].flatten())

        options = {"scaler": scaler, "policy": policy, "checkpoint_every": "4 Steps"}
        with vramgov.Governor(model, optimizer, run_dir=folder, **options) as gov:
            for _ in range(gov.resume(), 7):
                gov.step(padded_tokens(torch.randint(1, 30, (6,)).tolist(), 30), loss)
        return model[0].weight, scaler.get_scale()

    whole, resumed = train(tmp_path, False), train(tmp_path, True)
    assert whole[0].equal(resumed[0]) and whole[1] == resumed[1] == 2**18


@pytest.mark.parametrize("order", ["tight, then roomy", "roomy, then tight"])
def test_another_budget_plan_and_a_compiled_model(tmp_path, order):
    base_bytes = held_bytes()
    model = mlp(*[1024] * 9, dtype=torch.float64)  # 64 MiB, and as much thrice more in training
    twin = copy.deepcopy(model).cpu()
    batch = torch.randn(4, 1024, dtype=torch.float64)
    if DEVICE == "cpu":
        plain = torch.optim.AdamW(twin.parameters())
        for _ in range(4):
            plain.zero_grad()
            twin(batch).square().mean().backward()
            plain.step()
        del plain
        twin.zero_grad()
        base_bytes += 65 << 20
    tight = base_bytes + ((70 if DEVICE == "cpu" else 170) << 20)

    for phase, budget in enumerate([tight, None] if order[0] == "t" else [None, tight]):
        optimizer = torch.optim.AdamW(model.parameters())
        governed = torch.compile(model, backend="eager") if phase and budget is None else model
        with vramgov.Governor(governed, optimizer, budget=budget, run_dir=tmp_path) as gov:
            assert gov.resume() == 2 * phase
            assert not phase or held_bytes() <= (budget or math.inf)
            for _ in range(2):
                gov.step(batch, lambda piece, net=governed: net(piece).square().mean())
            assert (gov.plan is None) == (budget is None)
            gov.save()
            if not phase:
                for parameter in model.parameters():
                    parameter.data.zero_()
        del gov, optimizer
        model.zero_grad()
    if DEVICE == "cpu":
        assert_match(model.parameters(), twin.parameters())


@needs_values
def test_float32_state_beside_bfloat16_weights_and_parameters_outside_the_model(tmp_path):
    class Kahan(torch.optim.Optimizer):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                exact = self.state[parameter].setdefault("exact", parameter.detach().float())
                parameter.data.copy_(exact.sub_(parameter.grad, alpha=1e-3))

    def train():
        model, scale = mlp(6, 3, dtype=torch.bfloat16), nn.Parameter(torch.ones((), device=DEVICE))
        optimizer = Kahan([*model.parameters(), scale], {})
        with vramgov.Governor(model, optimizer, run_dir=tmp_path, checkpoint_every=3) as gov:
            for _ in range(gov.resume(), 5):
                gov.step(torch.randn(4, 6).bfloat16(), lambda b: (model(b) * scale).square().sum())
        return [state["exact"].tolist() for state in optimizer.state.values()]

    assert train() == train()


def test_a_run_that_must_give_up_saves_first_and_keeps_its_batch(tmp_path):
    with Run(tmp_path) as run, pytest.raises(vramgov.DoesNotFit):
        for batch in run.gov.batches(shuffled(), 3):
            if run.gov.steps == 5:
                run.gov.budget = "1KiB"
            run.step(batch)
    assert steps_in(tmp_path) == [5]
    with Run(tmp_path, seed=1) as run:
        assert run.gov.resume() == 5
        actual = run.train(shuffled()).state()
    with Run(None) as whole:
        compared = slice(None if DEVICE == "cpu" else 3)
        assert actual[compared] == whole.train(shuffled()).state()[compared]


def test_resume_mends_a_half_updated_run(tmp_path):
    with Run(tmp_path, checkpoint_every=1) as run:
        run.step()

        def fail(*_):
            raise torch.OutOfMemoryError

        with run.optimizer.register_step_post_hook(fail), pytest.raises(vramgov.HalfUpdated):
            run.step()
        with pytest.raises(vramgov.HalfUpdated):
            run.gov.save()
        assert run.gov.resume() == 1
        run.step()
    assert steps_in(tmp_path) == [1, 2]


@needs_values
@pytest.mark.parametrize("seed", ["of the epoch", "the same", "global"])
def test_data_that_is_made_anew_for_each_epoch(tmp_path, seed):
    def train(run):
        for epoch in range(run.gov.epoch, 4):
            if seed == "global":
                data = [(torch.randn(4, 6), torch.randperm(4)) for _ in range(2)]
            else:
                generator = torch.Generator().manual_seed(epoch * (seed == "of the epoch"))
                data = shuffled(generator=generator)
            run.train(data, None).gov.save()
        return run.state()

    with Run(tmp_path / "whole") as whole:
        expected = train(whole)
    with Run(tmp_path / "again", seed=1) as run:
        run.gov.resume(checkpoints(tmp_path / "whole")[0])
        assert train(run) == expected


def test_an_exception_between_a_step_and_its_average_saves_nothing_torn(tmp_path):
    with pytest.raises(KeyboardInterrupt), Run(tmp_path, checkpoint_every=2) as run:
        for batch in run.gov.batches(shuffled(), 3):
            run.gov.step(batch, run.loss)
            if run.gov.steps == 4:
                raise KeyboardInterrupt
    assert steps_in(tmp_path) == [2]


@needs_values
def test_sparse_state_and_parameters_in_a_registered_dict(tmp_path):
    def train():
        model, extra = nn.Embedding(9, 4, sparse=True), {"scale": [nn.Parameter(torch.ones(()))]}
        optimizer = torch.optim.SGD([*model.parameters(), *extra["scale"]], 0.1, 0.9)
        with vramgov.Governor(model, optimizer, run_dir=tmp_path, checkpoint_every=3) as gov:
            gov.register(extra=extra)
            for _ in range(gov.resume(), 5):
                gov.step(torch.randint(9, (3,)), lambda b: (model(b) * extra["scale"][0]).sum())
        return model.weight.tolist(), extra["scale"][0].item()

    assert train() == train()
