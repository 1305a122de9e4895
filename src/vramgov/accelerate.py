"""The governor for a loop on Hugging Face's Accelerate. See docs/frameworks.md."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._adapters.framework_governor import FrameworkGovernor, check_options, unsupported

Accelerator = Any  # it has no types
_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}


def check_engine(accelerator: Accelerator) -> None:
    kind = accelerator.distributed_type.name
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        raise unsupported(_ENGINES.get(kind, kind))
    if getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        raise unsupported("tensor, context or sequence parallelism")


class Governor:
    """Takes the model and the optimizer that `accelerator.prepare` has returned.

    The options are a governor's `budget`, `host_budget`, `spill_dir`, `policy`, `split`,
    `savings` and `run_dir`.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        **options: Any,
    ) -> None:
        check_options(options)
        check_engine(accelerator)
        self._accelerator = accelerator
        self._governor = FrameworkGovernor(model, optimizer, accelerator.scaler, options)
        self._governor.user_runs_backward = True

    def loss(self, batch: Any, function: Callable[[Any], Any]) -> Any:
        """What `function(batch)` returns: a loss for `accelerator.backward`, or it and extras."""
        weight = 1 / self._accelerator.gradient_accumulation_steps
        loss, extras = self._governor.loss(batch, function, weight)
        return loss if extras is None else (loss, extras)

    def map(self, batch: Any, function: Callable[[Any], Any]) -> Any:
        """What `function(batch)` returns under `no_grad`, computed in micro-batches if need be."""
        return self._governor.map(batch, function)

    def log(self, values: dict[str, Any], step: int | None = None) -> None:
        """As `accelerator.log`, with the governor's figures added."""
        self._accelerator.log({**values, **self._governor.figures()}, step)

    @property
    def budget(self) -> int | str | None:
        return self._governor.budget

    @budget.setter
    def budget(self, value: Any) -> None:
        self._governor.budget = value

    def close(self) -> None:
        self._governor.close()

    def __enter__(self) -> "Governor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
