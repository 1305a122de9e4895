"""Prints by how many MiB it has grown after a small tensor, and after a large one."""

from pathlib import Path

import torch


def resident():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) >> 10


before = resident()
torch.empty(1 << 20)
print(resident() - before)
held = torch.ones(200 << 20, dtype=torch.uint8)
print(resident() - before)
