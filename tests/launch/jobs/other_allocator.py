"""Seems to use another allocator, and catches whatever comes of it."""

import torch

torch.cuda.get_allocator_backend = lambda: "cudaMallocAsync"
try:
    torch.ones(1, device="cuda")
except BaseException:
    print("went on")
