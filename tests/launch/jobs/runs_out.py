"""Takes 900 MiB for a moment, and later runs out of memory in a forward pass."""

import time

import torch
from torch import nn

torch.empty(900 << 20, dtype=torch.uint8, device="cuda")
torch.cuda.empty_cache()
time.sleep(0.7)
model = nn.Sequential(nn.Linear(1024, 8192), nn.ReLU(), nn.Linear(8192, 8)).cuda()
model(torch.ones(32768, 1024, device="cuda"))
