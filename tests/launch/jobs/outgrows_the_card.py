"""Its weights, gradients and state take 2 GiB. With an argument, its first start is killed."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(32))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    model(torch.ones(64, 2048, device="cuda")).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, flush=True)
    for mark in map(Path, sys.argv[1:]):
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
