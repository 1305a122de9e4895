"""Too large for a card of 1 GiB, unless it runs under a governor."""

import sys

import torch
from torch import nn

blocks = [nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8)]
model = nn.Sequential(*blocks).cuda()
optimizer = torch.optim.AdamW(model.parameters())
if "governor" in sys.argv:
    import vramgov

    governor = vramgov.Governor(model, optimizer)


def loss_of(batch):
    for _ in range(1):
        outputs = model(batch)
    return outputs.square().mean() if len(batch) > 0 else None


for _ in range(10**6):
    batch = torch.empty(1 << 15, 512, device="cuda")
    if "governor" in sys.argv:
        if governor.step(batch, loss_of).pieces == [len(batch)] and governor.steps > 2:
            sys.exit("the batch was not split")
    else:
        loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
