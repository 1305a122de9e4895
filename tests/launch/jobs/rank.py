"""A rank that takes 1,500 MiB of its own card, and asks for 600 more."""

import os

import torch

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
held = torch.empty(1500 << 20, dtype=torch.uint8, device="cuda")
assert not torch._C._cuda_hasPrimaryContext(1 - rank)
try:
    torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print("refused")
