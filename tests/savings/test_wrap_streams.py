"""Copies on side streams, under torch's CUDA sanitizer."""

import pytest

TRAINING = """
import sys, torch, vramgov
from torch.nn.functional import cross_entropy
from support.savings_models import Block, adamw, forcing, train
from vramgov._core import Home, Keeping
from vramgov._savings.mover import Mover

# The sanitizer numbers kernels with one counter, which two threads would mix up.
torch.autograd.set_multithreading_enabled(False)
if sys.argv[1] == "without a wait":
    Mover.wait = lambda self, ready: None
model = torch.nn.Sequential(Block(), Block(), torch.nn.Linear(128, 1024)).cuda()
batch = {"x": torch.rand(256, 128), "y": torch.zeros(256, dtype=torch.long)}
optimizer = adamw(model)
for keeping, home in (Keeping.offload, Home.streamed), (Keeping.recompute_from_lower, Home.lower):
    vramgov.wrap(model, optimizer, "min")
    forcing(keeping, home)(model)
    train(model, optimizer, batch, lambda m, b: cross_entropy(m(b["x"]), b["y"]), 2)
    vramgov.unwrap(model)
"""


@pytest.mark.parametrize("how", ["as it is", "without a wait"])
def test_the_sanitizer_sees_a_race_only_without_a_wait(gpu, how):
    done = gpu.run_python(
        TRAINING, {"TORCH_CUDA_SANITIZER": "1"}, args=[how], check=how == "as it is"
    )
    assert ("CSAN detected a possible data race" in done.stderr) == (how != "as it is")
