"""Trainer, Lightning and Accelerate learn and log with a governor what they do without."""

import logging
from contextlib import closing

import pytest
import torch
from torch import nn

import vramgov
from support.processes import (
    on_card,
)
from support.training import DEVICE, assert_match, at_most, classify, held_bytes, mlp, sgd, table
from vramgov._adapters.framework_governor import FrameworkGovernor

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from accelerate import Accelerator  # noqa: E402
from accelerate.state import AcceleratorState  # noqa: E402

from adapters.framework_runs import fit_module, fit_trainer  # noqa: E402
from vramgov import accelerate, hf  # noqa: E402


@pytest.fixture(autouse=True)
def _fresh_state():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    AcceleratorState._reset_state(True)


def assert_same_logs(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        for key, value in theirs.items():
            if not any(part in key for part in ("runtime", "second", "flos")):
                assert ours[key] == pytest.approx(value, rel=1e-4), key


@pytest.mark.parametrize("kind", ["plain", "lora", "own loss", "sft"])
def test_a_trainer_learns_and_logs_the_same(tmp_path, kind):
    plain = fit_trainer(tmp_path, kind)
    ours = fit_trainer(tmp_path, kind, policy=at_most(3))
    assert_match(ours.model.parameters(), plain.model.parameters(), 1e-5)
    assert_same_logs(ours.state.log_history, plain.state.log_history)
    size = next(logs for logs in ours.state.log_history if "loss" in logs)["vramgov/micro_batch"]
    if kind == "sft":  # its metrics go through Python numbers
        assert size == 8
    else:
        assert max(size, *ours.eval_sizes) <= 3 < max(plain.eval_sizes)
    assert hf.governor_of(ours) is None


@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_a_trainer_trims_its_padding_with_plenty_of_memory(tmp_path, kind):
    plain, ours = (fit_trainer(tmp_path, kind, 256, **how) for how in ({}, {"budget": None}))
    assert_match(ours.model.parameters(), plain.model.parameters(), 1e-5)
    assert_same_logs(ours.state.log_history, plain.state.log_history)
    assert min(ours.widths) < 0.7 * min(plain.widths)


def test_sft_uses_savings_under_pressure(tmp_path):
    plain, ours = (fit_trainer(tmp_path, "sft", 256, **how) for how in ({}, {"budget": "min"}))
    assert_match(ours.model.parameters(), plain.model.parameters(), 1e-5)
    assert_same_logs(ours.state.log_history, plain.state.log_history)
    assert any(logs.get("vramgov/savings") for logs in ours.state.log_history)


def test_a_trainer_resumes_and_meets_a_budget_that_falls(tmp_path):
    class Squeeze(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, optimizer, **_):
            governor = hf.governor_of(self.trainer)
            governor.budget = held_bytes() + (5 << 20) if state.global_step == 2 else None

    plain = fit_trainer(tmp_path, "plain", width=128, save_steps=2)
    ours = fit_trainer(
        tmp_path, "plain", width=128, resume=tmp_path / "checkpoint-2", hook=Squeeze(), split="auto"
    )
    assert_match(ours.model.parameters(), plain.model.parameters(), 1e-5)
    assert max(entry.get("vramgov/pieces", 0) for entry in ours.state.log_history) > 1


def test_the_outputs_of_an_evaluation_may_exceed_the_budget(tmp_path):
    class Wide(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x)}

    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=DEVICE == "cpu")
    trainer, rows = transformers.Trainer(Wide(1, 1 << 16), arguments), [{"x": [1.0]}] * 256
    outputs = hf.govern(trainer, budget=held_bytes() + (48 << 20)).predict(rows).predictions
    assert outputs.nbytes == 64 << 20 and arguments.eval_accumulation_steps is None


def test_what_is_not_supported_is_refused_by_name(tmp_path, monkeypatch):
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=DEVICE == "cpu")
    trainer = transformers.Trainer(mlp(2, 2), arguments)
    with pytest.raises(vramgov.InvalidInput, match="max_grad_norm is not an option"):
        hf.govern(trainer, max_grad_norm=1)
    with monkeypatch.context() as patch, pytest.raises(vramgov.InvalidInput, match="training_step"):
        patch.setattr(transformers.Trainer, "training_step", lambda *_: torch.zeros(()))
        hf.govern(transformers.Trainer(mlp(2, 2), arguments, None, [{"input": 0}])).train()
    kinds = type(trainer.accelerator.distributed_type)
    monkeypatch.setattr(trainer.accelerator.state, "distributed_type", kinds.DEEPSPEED)
    with pytest.raises(vramgov.InvalidInput, match=r"DeepSpeed.*DistributedDataParallel"):
        hf.govern(trainer)


@pytest.mark.parametrize("habit", [None, "coupled", "has_metrics", "logs_perplexity"])
def test_lightning_learns_and_logs_the_same(habit):
    pytest.importorskip("lightning")
    habits = {"coupled": False} | ({habit: True} if habit else {})
    plain, plain_logs = fit_module(**habits)
    ours, logs = fit_module(**habits, policy=at_most(3))
    assert_match(ours.state_dict().values(), plain.state_dict().values())
    figures = [entry for entry in logs if "vramgov/pieces" in entry]
    assert [entry["vramgov/micro_batch"] for entry in figures] == [8 if habit else 3] * 4
    assert_same_logs([entry for entry in logs if entry not in figures], plain_logs)
    assert_match(*([output["logits"] for output in side.outputs] for side in (ours, plain)))
    assert ours.guesses == plain.guesses


@pytest.mark.parametrize("budget", [None, "min"])
def test_an_accelerate_loop_with_accumulation_and_a_scaled_loss(budget):
    def train(governed):
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=3)
        model = mlp(6, 128, 128, 128, 5)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        governor = governed and accelerate.Governor(accelerator, model, optimizer, budget=budget)
        losses = []
        for _ in range(6):
            batch = {key: tensor.to(DEVICE) for key, tensor in table().items()}
            with accelerator.accumulate(model):
                function = lambda piece: classify(model, piece)  # noqa: E731
                losses.append(governor.loss(batch, function) if governed else function(batch))
                accelerator.backward(0.5 * losses[-1])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        if governed:
            assert governor.map(batch, lambda piece: model(piece["x"])).shape == (11, 5)
            governor.close()
        return *model.parameters(), *losses

    assert_match(train(True), train(False))


def _hooked(loss):
    loss.register_hook(lambda gradient: 3 * gradient)
    return loss / 2


USES = {
    "as it is": lambda loss: loss,
    "by numbers": lambda loss: 3 * (loss / 4) * 0.5,
    "by one": lambda loss: loss / 1,
    "by zero": lambda loss: loss * 0,
    "in place": lambda loss: loss.mul_(2) / 3,
    "in place afterwards": lambda loss: (loss / 3).mul_(2),
    "by a tensor": lambda loss: torch.tensor(2.0) * loss / 3,
    "squared": lambda loss: (loss / 2) * loss,
    "with a hook": _hooked,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("arguments", [(), (torch.tensor(5.0),)])
def test_the_gradients_follow_whatever_is_done_to_the_loss(use, arguments):
    model, batch = mlp(6, 16, 5), {key: tensor.to(DEVICE) for key, tensor in table().items()}
    use(classify(model, batch)).backward(*arguments)
    expected = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    with accelerate.Governor(Accelerator(cpu=DEVICE == "cpu"), model, sgd(model)) as governor:
        loss = use(governor.loss(batch, lambda piece: classify(model, piece)))
        loss.backward(*arguments)
        for weight, gradient in zip(model.parameters(), expected, strict=True):
            torch.testing.assert_close(weight.grad, gradient)
        with pytest.raises((vramgov.InvalidInput, RuntimeError), match="backward"):
            loss.backward()


def test_a_governed_loss_prints_and_saves_as_a_tensor_and_is_not_scaled_again(tmp_path):
    model, accelerator = nn.Linear(4, 1).to(DEVICE), Accelerator(cpu=DEVICE == "cpu")
    with accelerate.Governor(accelerator, model, sgd(model)) as governor:
        loss = governor.loss(torch.ones(2, 4), lambda piece: model(piece).mean())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            accelerator.backward(loss)
    assert not [event.name for event in profile.events() if "_mul" in event.name]
    assert model.bias.grad.item() == 1 and f"{loss:.3f}" == f"{loss.item():.3f}"
    assert type(loss) is torch.Tensor
    torch.save({"loss": loss}, tmp_path / "loss.pt")
    assert torch.load(tmp_path / "loss.pt")["loss"] == loss


def test_a_scaler_is_applied_once():
    model, scaler = nn.Linear(4, 1).to(DEVICE), torch.amp.GradScaler(DEVICE)
    accelerator = Accelerator(cpu=DEVICE == "cpu")
    accelerator.scaler = scaler
    with accelerate.Governor(accelerator, model, torch.optim.SGD(model.parameters())) as governor:
        accelerator.backward(governor.loss(torch.ones(2, 4), lambda piece: model(piece).mean()))
    assert model.bias.grad.item() == scaler.get_scale()


def test_a_retry_reaches_the_logger():
    model, accelerator, logs = nn.Linear(4, 1).to(DEVICE), Accelerator(cpu=DEVICE == "cpu"), []
    accelerator.log = lambda values, step: logs.append(values)

    def function(piece):
        if len(piece) == 8:
            raise torch.OutOfMemoryError("out of memory")
        return model(piece).mean()

    with accelerate.Governor(accelerator, model, torch.optim.SGD(model.parameters())) as governor:
        governor.loss(torch.ones(8, 4), function)
        governor.log({"loss": 1})
    assert [logs[0][key] for key in ("loss", "vramgov/retries", "vramgov/waits")] == [1, 1, 0]


@on_card()
def test_accumulation_needs_no_room_for_two_sets_of_gradients():
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16))).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    with closing(FrameworkGovernor(model, optimizer, None, {"savings": False})) as governor:
        governor.budget = held_bytes() + (394 << 20)  # the gradients take 256 MiB
        for _ in range(3):
            loss, _ = governor.loss(torch.ones(4, 2048), lambda piece: model(piece).mean(), 1.0)
            loss.backward()
            assert all(weight.grad.is_cuda for weight in model.parameters())
