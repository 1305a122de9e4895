"""What has been learned of one function on one kind of batch, and one request to run it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._batch.batch import Batch
from .._savings.manager import SavingsState
from .._split.function import BatchFunction
from .._split.splitter import Splitter
from .update import Update


@dataclass
class Workload:
    policy: _core.StepPolicy
    splitter: Splitter
    savings: SavingsState = field(default_factory=SavingsState)
    is_new: bool = True  # until a whole call has been watched
    writes_batch: bool = False
    may_use_cuda_graphs: bool = True
    # The digests of the function's state when the model's parameters, and the loss's other leaves,
    # were last looked for.
    scanned_at: int | None = None
    leaves_found_at: int | None = None


@dataclass(slots=True)
class Request:
    batch: Batch
    function: BatchFunction
    workload: Workload
    update: Update | None  # which must have its memory before the gradients count as made
    loss_weight: float  # that the loss is multiplied by in its backward pass
    roots: Sequence[Any]  # what the function reaches through our own code
