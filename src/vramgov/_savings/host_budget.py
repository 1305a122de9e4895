"""The host memory that savings may take."""

import os
import weakref

import torch

from .. import _core
from ..policy import Size, read_folder, read_size

Folder = str | os.PathLike[str]


def read_host_budget(host_budget: Size | None, spill_dir: Folder | None) -> _core.HostBudget:
    return _core.HostBudget(
        None if host_budget is None else read_size(host_budget, "host_budget", zero_allowed=True),
        "" if spill_dir is None else read_folder(spill_dir, "spill_dir"),
    )


class HostBudget:
    """It holds until it is closed or dropped, and host memory keeps free buffers meanwhile."""

    def __init__(self, device: torch.device, budget: _core.HostBudget | None = None) -> None:
        tier = _core.LowerTier.beneath(gpu=device.type == "cuda")
        self.close = weakref.finalize(
            self, tier.close, tier.open(budget or read_host_budget(None, None))
        )
        self.close.atexit = False
