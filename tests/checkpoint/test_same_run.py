"""A resumed run is the same run, or says how it differs before it trains."""

import dataclasses
import itertools
import json
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr

import vramgov
from support.processes import also_on_card
from support.resumable import checkpoints
from support.training import DEVICE, needs_values

pytestmark = also_on_card
STEPS = 6


class Script:
    """A subclass adds one habit, and tells what must come out the same."""

    def __init__(self, folder, every=1):
        torch.manual_seed(0)
        self.data = [torch.randn(4, 3) for _ in range(STEPS)]
        self.model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.trained(), 0.01)
        self.gov = vramgov.Governor(
            self.model,
            self.optimizer,
            scheduler=self.prepare(),
            run_dir=folder,
            checkpoint_every=every,
            keep_checkpoints=None,
        )

    def trained(self):
        return self.model.parameters()

    def prepare(self):
        return None

    def loss(self, batch):
        return self.model(batch).square().mean()

    def before_step(self):
        pass

    def after_step(self):
        pass

    def outcome(self):
        return None

    def train(self, source=None, in_batches=True):
        with self.gov as gov:
            start = gov.resume(source)
            for batch in gov.batches(self.data, 1) if in_batches else self.data[start:]:
                self.before_step()
                gov.step(batch, self.loss)
                self.after_step()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        weights = [tensor.tolist() for tensor in self.model.state_dict().values()]
        return repr(self.outcome()), rates, weights


def assert_resumes(script, tmp_path, first=1, **options):
    expected = script(tmp_path / "whole").train(**options)
    saved = checkpoints(tmp_path / "whole")
    assert len(saved) == STEPS
    for checkpoint in saved[first - 1 :]:
        assert script(tmp_path / checkpoint.name, None).train(checkpoint, **options) == expected


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@dataclasses.dataclass(slots=True)
class Annealer:
    heat: float = 1.0


class Attributes(Script):
    def prepare(self):
        model, zeros = self.model, torch.zeros(1, device=DEVICE)
        model.tau, model.annealer, model[0].window = 1.0, Annealer(), deque(maxlen=2)
        model.register_buffer("total", torch.zeros((), device=DEVICE), persistent=False)
        model.initial = model.hidden = zeros
        model.pair, model.counts = [zeros] * 2, np.zeros(2)
        model.mixed = {"layer": model[0], "calls": 0}
        self.total = model.total

    def loss(self, batch):
        model = self.model
        output = model(batch) / model.tau * model.annealer.heat + model.hidden + self.total
        model.tau *= 0.9
        model.annealer.heat += 0.5
        model.total.data.add_(0.25)
        model.hidden = output.detach().mean(0)
        model.pair = [model.pair[0] + 1, model.pair[1] - 1]
        model.counts[0] += 1
        model.mixed["calls"] += 1
        return output.square().mean()

    def after_step(self):
        self.model[0].window.append(self.gov.steps)
        if self.gov.steps == 2:
            self.model[1].eval()
            self.model[2].bias.requires_grad_(False)
            self.model[2].register_buffer("late", torch.ones(2, device=DEVICE), persistent=False)

    def outcome(self):
        model = self.model
        attributes = model.initial, model.pair, model.counts, model[0].window, model.mixed["calls"]
        return attributes, dict(model.named_buffers()).keys()


@needs_values
def test_attributes_that_training_changes_come_back(tmp_path, caplog):
    assert_resumes(Attributes, tmp_path)
    assert not warnings_in(caplog)


class Lazy(Script):
    def trained(self):
        self.model[0], self.model[1] = nn.LazyLinear(3), nn.LazyBatchNorm1d()
        return self.model.to(DEVICE).parameters()


@needs_values
def test_lazy_modules_take_their_shapes_from_the_checkpoint(tmp_path, caplog):
    assert_resumes(Lazy, tmp_path)
    assert not warnings_in(caplog)


class TakenBack(Script):
    def prepare(self):
        self.model.damping = 0.5
        self.model[1].eval()

    def loss(self, batch):
        return super().loss(batch) * getattr(self.model, "damping", 1)

    def after_step(self):
        if self.gov.steps == 2:
            del self.model.damping
            self.model[1].train()


@needs_values
def test_what_a_warm_up_takes_back_stays_so(tmp_path, caplog):
    assert_resumes(TakenBack, tmp_path)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    "first, change",
    [
        (lambda: torch.relu, lambda model: setattr(model, "part", torch.tanh)),
        (lambda: None, lambda model: setattr(model, "part", lambda x: x)),
        (nn.Identity, lambda model: setattr(model, "part", nn.Tanh())),
        (nn.Identity, lambda model: delattr(model, "part")),
        (itertools.count, lambda model: next(model.part)),
        (lambda: iter(range(9)), lambda model: next(model.part)),
    ],
    ids=["function", "first function", "layer", "no layer", "counter", "iterator"],
)
def test_a_change_of_code_or_an_iterator_is_named(tmp_path, caplog, first, change):
    class Changing(Script):
        def prepare(self):
            self.model.part = first()

        def after_step(self):
            if self.gov.steps == 2:
                assert not warnings_in(caplog)
                change(self.model)

    Changing(tmp_path).train()
    Changing(tmp_path).train()
    saving, resuming = warnings_in(caplog)
    assert "has changed model.part," in saving
    assert "cannot restore model.part," in resuming


@needs_values
def test_a_setting_that_training_leaves_alone_is_the_scripts(tmp_path):
    def make(setting):
        class Configured(Script):
            def prepare(self):
                self.model.setting, self.model.table = setting, torch.full((5 << 20,), setting)

        return Configured(tmp_path, STEPS)

    make(1.0).train()
    assert json.loads((checkpoints(tmp_path)[0] / "state.json").read_text())["attributes"] == []
    (script := make(2.0)).train()
    assert script.model.setting == script.model.table[0] == 2


def test_a_registered_modules_attributes_come_back_and_evaluation_mode_does_not(tmp_path):
    for resumes in False, True:
        script, teacher = Script(tmp_path), nn.Linear(1, 1)
        with script.gov as gov:
            gov.register(teacher=teacher)
            if resumes:
                gov.resume()
            else:
                teacher.momentum = 0.5
                script.model.eval()
                gov.save()
    assert teacher.momentum == 0.5 and all(module.training for module in script.model.modules())


def test_an_attribute_that_cannot_be_saved_is_named_at_the_save_and_at_resume(tmp_path, caplog):
    class Lazy(Script):
        def after_step(self):
            self.model[0].helper = object()

    Lazy(tmp_path).train()
    Lazy(tmp_path).train()
    saving, resuming = warnings_in(caplog)
    assert "changed model.0.helper" in saving and "cannot restore model.0.helper" in resuming


@needs_values
@pytest.mark.parametrize("teacher_is", ["frozen", "registered", "changed"])
def test_a_module_outside_the_checkpoint_is_named_if_it_changes(tmp_path, teacher_is, caplog):
    class Distilling(Script):
        def loss(self, batch):
            return (self.model(batch) - self.teacher(batch).detach()).square().mean()

        def after_step(self):
            if teacher_is != "frozen":
                self.teacher.weight.data.mul_(0.9)

    script = Distilling(tmp_path)
    script.teacher = nn.Linear(3, 1).to(DEVICE)
    if teacher_is == "registered":
        script.gov.register(teacher=script.teacher)
    script.train()
    warnings = warnings_in(caplog)
    assert ["uses a Linear" in text for text in warnings] == [True] * (teacher_is == "changed")


SCHEDULERS = {
    "cosine": lambda optimizer: [lr.CosineAnnealingLR(optimizer, 8)],
    "one cycle": lambda optimizer: [lr.OneCycleLR(optimizer, 0.1, 10)],
    "sequence": lambda optimizer: [
        lr.SequentialLR(optimizer, [lr.LinearLR(optimizer), lr.StepLR(optimizer, 2)], [3])
    ],
    "two of a class": lambda optimizer: [lr.StepLR(optimizer, 2), lr.StepLR(optimizer, 3, 0.5)],
    "function": lambda optimizer: [lr.LambdaLR(optimizer, lambda step: 1 / (step + 1))],
}


def stepping(make):
    class Stepping(Script):
        def prepare(self):
            self.schedulers = make(self.optimizer)

        def after_step(self):
            for scheduler in self.schedulers:
                scheduler.step()

    return Stepping


def passing(make):
    class Passing(Script):
        def prepare(self):
            return make(self.optimizer)

    return Passing


@needs_values
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_that_the_user_steps_is_found(tmp_path, name, caplog):
    assert_resumes(stepping(SCHEDULERS[name]), tmp_path)
    assert not warnings_in(caplog)


@needs_values
def test_a_save_between_the_step_and_the_users_scheduler(tmp_path, caplog):
    """After one step, nothing shows yet that the scheduler follows every step."""
    assert_resumes(stepping(SCHEDULERS["cosine"]), tmp_path, first=2, in_batches=False)
    (warning,) = warnings_in(caplog)
    assert "Step 1 was saved before your loop came to 'CosineAnnealingLR'" in warning


@needs_values
def test_a_scheduler_that_the_user_stops_stepping(tmp_path):
    class WarmUp(stepping(SCHEDULERS["cosine"])):
        def after_step(self):
            if self.gov.steps < 3:
                super().after_step()

    assert_resumes(WarmUp, tmp_path)


def test_a_rate_that_moves_without_a_scheduler_is_reported_once(tmp_path, caplog):
    class ByHand(Script):
        def after_step(self):
            self.optimizer.param_groups[0]["lr"] *= 0.5

    ByHand(tmp_path).train()
    (warning,) = warnings_in(caplog)
    assert "learning rate moves" in warning


@pytest.mark.parametrize(
    ("saved", "other", "cause"),
    [
        (lambda o: lr.StepLR(o, 9), lambda o: lr.ExponentialLR(o, 0.9), "StepLR there and Expon"),
        (
            lambda o: lr.ChainedScheduler([lr.StepLR(o, 9)]),
            lambda o: lr.ChainedScheduler([lr.LinearLR(o)]),
            r"\(StepLR\) there and ChainedScheduler\(LinearLR\)",
        ),
    ],
)
def test_another_scheduler_is_refused(tmp_path, saved, other, cause):
    passing(saved)(tmp_path, STEPS).train()
    script = passing(other)(tmp_path)
    with pytest.raises(vramgov.CheckpointError, match=cause):
        script.train()
    assert script.gov.steps == 0 and not script.optimizer.state


@pytest.mark.parametrize(
    ("saved", "other", "text"),
    [
        (
            passing(lambda o: lr.StepLR(o, 9)),
            passing(lambda o: lr.StepLR(o, 2)),
            "step_size=9 in place of 2",
        ),
        (
            passing(lambda o: lr.LambdaLR(o, lambda step: 1)),
            passing(lambda o: lr.LambdaLR(o, lambda step: 0.5)),
            "another function",
        ),
        (stepping(SCHEDULERS["cosine"]), Script, "had the scheduler 'CosineAnnealingLR'"),
        (Script, stepping(SCHEDULERS["cosine"]), "has no scheduler 'CosineAnnealingLR'"),
    ],
)
def test_another_schedule_is_reported(tmp_path, saved, other, text, caplog):
    saved(tmp_path, STEPS).train()
    other(tmp_path).train()
    (warning,) = warnings_in(caplog)
    assert text in warning


class Thawing(Script):
    is_thawed = False

    def trained(self):
        self.model[0].requires_grad_(False)
        return self.model[1:].parameters()

    def is_due(self):
        return self.gov.steps == 2

    def before_step(self):
        if self.is_due() and not self.is_thawed:
            self.is_thawed = True
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.1})


class ThawingAgain(Thawing):
    def is_due(self):
        return self.gov.steps >= 2


@needs_values
@pytest.mark.parametrize("script", [Thawing, ThawingAgain])
def test_a_parameter_group_that_is_added_in_mid_run(tmp_path, script):
    assert_resumes(script, tmp_path)


def test_going_back_to_before_a_group_was_added(tmp_path):
    script = Thawing(tmp_path)
    with script.gov as gov:
        for batch in script.data[:4]:
            script.before_step()
            gov.step(batch, script.loss)
        assert gov.resume(checkpoints(tmp_path)[0]) == 1
        assert len(script.optimizer.param_groups) == 1
        assert not script.model[0].weight.requires_grad


def test_an_added_group_outside_the_model_must_be_there(tmp_path):
    def make(adds):
        script = Script(tmp_path, STEPS)
        if adds:
            scale = nn.Parameter(torch.ones((), device=DEVICE))
            script.optimizer.add_param_group({"params": scale})
        return script

    make(True).train()
    with pytest.raises(vramgov.CheckpointError, match="must add before resume"):
        make(False).train()
    make(True).train()
