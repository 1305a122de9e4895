"""Trains in 12 GiB. Prints the card's size, and then what it needed."""

import torch
from torch import nn

free, total = torch.cuda.mem_get_info()
print(total)
# Weights, gradients and Adam's state come to 9.25 GiB; activations and the context to the rest.
model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(37)))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(3):
    model(torch.ones(4096, 4096, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
print(torch.cuda.max_memory_reserved() + total - free)
