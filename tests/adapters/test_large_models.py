"""A model gets from `from_pretrained` to its steps without ever being whole on the device."""

import gc
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import vramgov
from support.processes import on_card
from support.savings_models import adamw
from support.training import assert_match, held_bytes
from vramgov import dryrun
from vramgov._savings.executor import executor_of

transformers, peft, trl = map(pytest.importorskip, ("transformers", "peft", "trl"))
tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("bitsandbytes")

from accelerate.state import AcceleratorState  # noqa: E402

from vramgov import hf  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"
MIB = 2**20
small_card = on_card(memory="400MiB", context="300MiB")


def save_checkpoint(folder, width, inner, layers):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, ".": 1, "the": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(
        folder
    )
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    def run(*arguments):
        AcceleratorState._reset_state(True)
        monkeypatch.setattr(sys, "argv", ["qlora.py", *map(str, arguments)])
        monkeypatch.delitem(sys.modules, "text", raising=False)
        torch.manual_seed(0)
        return runpy.run_path(str(EXAMPLES / "qlora.py"))["trainer"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, "text", raising=False)  # it reads the arguments once
    if dryrun.active():  # which runs no Triton, and TRL's kernels allocate nothing
        monkeypatch.setattr("triton.runtime.JITFunction.run", lambda *_, **__: None)
    yield run
    AcceleratorState._reset_state(True)
    sys.modules.pop("text", None)


@pytest.mark.cpu_only
def test_the_qlora_example_learns_what_plain_trl_does(tmp_path, run_example, monkeypatch):
    name = save_checkpoint(tmp_path / "model", 512, 1024, 6)
    with monkeypatch.context() as plainly:
        plainly.setattr(hf, "govern", lambda trainer, **_: trainer)
        model = run_example(2, 8, name).model
    expected = [weight.float().numpy(force=True) for weight in adapters(model)]
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    del model
    gc.collect()
    were_away = []

    class Watches(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            packed = (weight for weight in model.parameters() if hasattr(weight, "quant_state"))
            were_away.append(any(map(executor_of(model).weights.is_away, packed)))

    def govern(trainer, govern=hf.govern, **options):
        trainer.add_callback(Watches())
        return govern(trainer, **options)

    monkeypatch.setattr(hf, "govern", govern)
    trainer = run_example(2, 8, name, f"{(held_bytes() + 3 * weight_bytes // 2) >> 10}KiB")
    assert were_away == [True, True]
    assert_match(adapters(trainer.model), map(torch.from_numpy, expected), 1e-5)
    assert (tmp_path / "runs/qlora/adapter_model.safetensors").exists()


def adapters(model):
    return [weight for name, weight in model.named_parameters() if "lora_B" in name]


@small_card
def test_the_qlora_example_never_has_its_model_on_the_card(tmp_path, run_example):
    name = save_checkpoint(tmp_path / "model", 512, 4096, 8)
    before_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer = run_example(1, 8, name, f"{(held_bytes() + 64 * MIB) >> 10}KiB")
    weight_bytes = sum(weight.nbytes for weight in trainer.model.parameters())
    assert trainer.state.global_step == 1
    assert torch.cuda.max_memory_allocated() - before_bytes < 0.8 * weight_bytes


@small_card
def test_a_trainer_trains_evaluates_and_resumes_a_model_larger_than_the_card(tmp_path):
    name = save_checkpoint(tmp_path / "model", 512, 4096, 8)
    rows = [{"input_ids": [2] * 8, "labels": [2] * 8}] * 2

    def make_trainer(steps):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, device_map="cpu")
        assert sum(weight.nbytes for weight in model.parameters()) > 100 * MIB
        model = peft.get_peft_model(vramgov.keep_on_host(model), peft.LoraConfig())
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=steps, save_steps=1, bf16=True, report_to=[], disable_tqdm=True
        )
        return hf.govern(transformers.Trainer(model, arguments, None, rows, rows))

    before_bytes = dryrun.counters().to_host_bytes
    trainer = make_trainer(1)
    trainer.train()
    assert "eval_runtime" in trainer.evaluate()
    del trainer
    gc.collect()
    trainer = make_trainer(2)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.global_step == 2
    assert (
        dryrun.counters().to_host_bytes - before_bytes < 20 * MIB
    )  # no frozen weight has come down
    AcceleratorState._reset_state(True)


@small_card
def test_a_kept_model_is_cast_but_not_moved_until_something_takes_it():
    model = vramgov.keep_on_host(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    outer = nn.Sequential(model, nn.Linear(4, 4)).to("cuda", torch.bfloat16)
    kinds = [(tensor.device.type, tensor.dtype) for tensor in model.state_dict().values()]
    assert kinds == [("cpu", torch.bfloat16)] * 6 + [("cpu", torch.int64)]
    with vramgov.Governor(outer, torch.optim.SGD(outer.parameters())):
        assert all(tensor.is_cuda for tensor in outer.state_dict().values())
    with pytest.raises(vramgov.InvalidInput, match=r"0\.weight is on cuda.*device_map"):
        vramgov.keep_on_host(model)
    with vramgov.Governor(outer.cpu(), torch.optim.SGD(outer.parameters())):
        assert not any(weight.is_cuda for weight in outer.parameters())


@small_card
def test_a_kept_model_is_evaluated_then_trained_and_then_runs_on_the_host():
    layers = (nn.Sequential(nn.Linear(2048, 2048), nn.LayerNorm(2048)) for _ in range(8))
    model, batch = vramgov.keep_on_host(nn.Sequential(*layers)), torch.ones(2, 2048)
    for layer in model:
        layer[0].requires_grad_(False)
    with torch.inference_mode(), vramgov.Governor(model) as governor:
        assert governor.map(batch, model).shape == batch.shape
    with vramgov.Governor(model, adamw(model)) as governor:
        assert governor.step(batch, lambda rows: model(rows).sum()).pieces == [2]
    assert model(batch).is_cuda
    assert model.cpu()(batch).is_cpu
