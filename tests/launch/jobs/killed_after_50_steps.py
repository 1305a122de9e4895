"""Kills itself once its journal has 50 steps."""

import os
import time
from pathlib import Path

import torch

import vramgov

model = torch.nn.Linear(4, 4)
governor = vramgov.Governor(model, torch.optim.SGD(model.parameters()))
for _ in range(50):
    governor.step(torch.ones(8, 4), lambda x: model(x).sum())
path = os.environ["VRAMGOV_RUN_DIR"] + "/journal/rank3/000001.jsonl"
while '"step":50' not in Path(path).read_text():
    time.sleep(0.01)
os.kill(os.getpid(), 9)
