"""`python plain_loop.py MODULE:FACTORY SHAPE` trains, and prints the card's figures."""

import importlib
import json
import sys

import torch

module, name = sys.argv[1].split(":")
model = getattr(importlib.import_module(module), name)().cuda()
x = torch.rand(*json.loads(sys.argv[2]), device="cuda")
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    torch.nn.functional.cross_entropy(
        model(x), torch.zeros(len(x), dtype=torch.long, device="cuda")
    ).backward()
    optimizer.step()
    optimizer.zero_grad()
free_bytes, total_bytes = torch.cuda.mem_get_info()
print(
    json.dumps(
        [
            torch.cuda.get_device_name(),
            total_bytes,
            total_bytes - free_bytes - torch.cuda.memory_reserved(),
            torch.cuda.max_memory_allocated(),
            torch.cuda.max_memory_reserved(),
        ]
    )
)
