"""Prints whether 60 and 70 MiB fit here, and in forked and spawned loader workers."""

import torch
from torch.utils.data import DataLoader


def fits(mib):
    try:
        return torch.ones(mib << 20, dtype=torch.uint8).sum(dtype=torch.uint8).numel()
    except RuntimeError:
        return 0


def collate(sizes):
    return fits(sizes[0])


if __name__ == "__main__":
    print(fits(60), fits(70))
    for method in ("fork", "spawn"):
        options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": method}
        print(*DataLoader([60, 70], **options))
