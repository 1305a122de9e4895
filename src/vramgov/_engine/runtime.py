"""What the passes of one model run on."""

from dataclasses import dataclass

import torch

from .._distributed.data_parallel import DataParallel
from .._memory import Memory
from .._memory.limit import Limit
from .._savings.manager import SavingsManager
from .._telemetry.oom_report.reporter import OomReporter
from .gradients import Gradients


@dataclass(frozen=True)
class Runtime:
    """A model on its device, with all that its passes go through."""

    device: torch.device
    memory: Memory
    limit: Limit
    gradients: Gradients
    scaler: torch.amp.GradScaler | None
    savings: SavingsManager
    parallel: DataParallel
    oom_reporter: OomReporter
    spill_dir: str | None
