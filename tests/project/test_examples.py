"""The examples, on their pretrained weights. They skip where those cannot be downloaded."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

hub = pytest.importorskip("huggingface_hub")
EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = "1", "8"  # steps and tokens
MOST_LOSS = 8  # random weights give 10.8


@pytest.fixture(scope="module", autouse=True)
def _online():
    try:
        url = hub.hf_hub_url("distilbert/distilgpt2", "config.json")
        hub.get_session().head(url, timeout=10)
    except Exception as error:
        pytest.skip(f"no pretrained weights: {error}")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def one_step(name, library):
        pytest.importorskip(library)
        monkeypatch.setattr(sys, "argv", [name, *SIZES])
        return runpy.run_path(str(EXAMPLES / name))

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, "text", raising=False)  # it reads the arguments once
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
    return one_step


def test_the_plain_loop(run):
    names = run("plain_loop.py", "transformers")
    assert (names["gov"].steps, sum(names["result"].pieces)) == (1, 4)
    assert 1 < names["result"].loss < MOST_LOSS


def test_the_trainer(run):
    log = run("trainer.py", "accelerate")["trainer"].state.log_history[0]
    assert 1 < log["loss"] < MOST_LOSS and 0.6 < log["vramgov/peak_gib"] < 3


def test_lora(run):
    trainer = run("lora.py", "peft")["trainer"]
    log = trainer.state.log_history[0]
    assert 1 < log["loss"] < MOST_LOSS and log["vramgov/pieces"] > 1
    zeros_at_first = [
        parameter for name, parameter in trainer.model.named_parameters() if "lora_B" in name
    ]
    assert zeros_at_first and all(weight.any() for weight in zeros_at_first)


def test_the_resnet_in_lightning(run):
    timm = pytest.importorskip("timm")
    trained = run("lightning_resnet.py", "lightning")["trainer"].model.net
    first = timm.create_model("resnet18.a1_in1k", pretrained=True)
    # Adam's first step moves a weight by its rate.
    assert (trained.conv1.weight - first.conv1.weight).abs().median().item() == pytest.approx(
        1e-4, 0.1
    )
    assert trained.bn1.num_batches_tracked == first.bn1.num_batches_tracked + 1


def test_two_ranks():
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    done = subprocess.run(
        [sys.executable, *launch.split(), EXAMPLES / "ranks.py", *SIZES],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    # Each rank's loss is that of its own batch, as under plain DDP.
    first, second = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert 1 < min(first, second) < max(first, second) < MOST_LOSS
    assert re.search(r"rank 0: loss [\d.]+ in pieces of \[2, 2\]", done.stdout)
