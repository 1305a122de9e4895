"""What public training scripts do, in small. benchmarks/public_scripts.py runs the scripts."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vramgov
from support.savings_models import MIB, memory
from support.training import DEVICE, cpu_only
from vramgov._savings.executor import executor_of

from .test_fit import assert_fits_a_quarter, blocks, budget_for, data, momentum, steps


class Mixing(nn.Module):
    """As a UNet's block, it keeps only the rows of the batch apart."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x - x.mean(1, keepdim=True)))) / 4


def few_rows_and_small_weights():
    """Tiles of the whole model would have two rows each, and only halve the peak."""
    model, x = nn.Sequential(*(Mixing() for _ in range(20))), torch.rand(4, 512, 32)
    yield from steps(lambda: model(x).square().mean(), momentum(model.parameters()))
    yield model[0].up.weight


@cpu_only
@pytest.mark.parametrize("program", [few_rows_and_small_weights])
def test_it_finishes_in_a_quarter_with_the_same_result(program):
    assert_fits_a_quarter(program)


def test_an_evaluation_before_training_goes_on_chunking_its_loss():
    """As in nanoGPT. All but the logits would fit without savings."""
    with vramgov.fit(budget_for(64 * MIB), device=DEVICE), torch.no_grad():
        model = nn.Sequential(nn.Embedding(8192, 32), nn.Linear(32, 8192)).to(DEVICE)
        tokens = torch.randint(8192, (2048,), device=DEVICE)
        memory().restart_peak()
        for _ in range(2):
            F.cross_entropy(model(tokens), tokens).item()
        assert not memory().usage().peak_spilled_bytes


def test_a_step_that_was_kept_before_the_first_call_is_seen():
    """Accelerate keeps it under float16, and puts it back after each step."""
    with vramgov.fit(device=DEVICE):
        model = blocks(2).to(DEVICE)
        optimizer = momentum(model.parameters())
        kept = optimizer.step
        for _ in range(2):
            model(data(8)).mean().backward()
            optimizer.step = kept
            optimizer.step()
            optimizer.zero_grad()
        assert executor_of(model) is None  # it has stepped aside
    assert "step" not in vars(optimizer)


def test_two_models_of_one_class_have_a_line_each(capsys):
    with vramgov.fit("min", device=DEVICE):
        models = [blocks(count).to(DEVICE) for count in (1, 2)]
        optimizers = [momentum(model.parameters()) for model in models]
        for _ in range(3):
            for model, optimizer in zip(models, optimizers, strict=True):
                [*steps(lambda model=model: model(data(8)).mean(), optimizer, count=1)]
    said = capsys.readouterr().err
    assert said.count("Sequential: ") == said.count("Sequential 2: ") == 1, said
