"""The tensors that an optimizer keeps for a parameter, and which of them move with it."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._batch.tree import tensors_in
from .._memory.fetching import in_host_memory

# Such as a table of 8-bit codes, which parameters may share.
_MOST_STAYING_ELEMENTS = 256


class OptimizerState:
    def __init__(self, *optimizers: Optimizer) -> None:
        self._optimizers = optimizers

    def of(self, parameter: Tensor) -> dict[str, Any]:
        for optimizer in self._optimizers:
            if isinstance(state := optimizer.state.get(parameter), dict):
                return state
        return {}

    def tensors_of(self, parameter: Tensor) -> list[Tensor]:
        """Without bitsandbytes' paged ones, which are in managed memory that the driver moves."""
        return [it for it in parts_in(self.of(parameter)) if not hasattr(it, "is_paged")]

    def bytes_of(self, parameter: Tensor) -> int:
        return sum(tensor.nbytes for tensor in self.moving_with(parameter))

    def moving_with(self, parameter: Tensor) -> list[Tensor]:
        return [tensor for tensor in self.tensors_of(parameter) if _moves(tensor, parameter)]

    @contextmanager
    def around_loading(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
    ) -> Iterator[None]:
        """Of each `load_state_dict`. Hooks would not do, since another class's may run none."""

        def replace(load: Callable[..., Any]) -> Callable[..., Any]:
            def load_state_dict(*args: Any, **kwargs: Any) -> Any:
                before()
                try:
                    result = load(*args, **kwargs)
                    for tensor in parts_in([*optimizer.state.values()]):
                        vars(tensor).pop("is_paged", None)  # a copy of paged state is not paged
                    return result
                finally:
                    after()

            return load_state_dict

        with _torch.Patch(optimizer, "load_state_dict", replace).applied():
            yield

    def bring_the_rest(self, parameters: Container[Tensor], device: torch.device) -> None:
        """What does not move with its parameter belongs on the device, or with the counts."""
        for options in (group for each in self._optimizers for group in each.param_groups):
            counts_on_device = options.get("fused") or options.get("capturable")
            for parameter in filter(parameters.__contains__, options["params"]):
                state = self.of(parameter)
                count = None if counts_on_device else state.get("step")
                for tensor in self.tensors_of(parameter):
                    if not (
                        tensor is count
                        or _torch.true_device(tensor) == device
                        or _moves(tensor, parameter)
                    ):
                        _torch.set_data(tensor, in_host_memory(tensor).to(device))
                for wrapper in filter(_torch.is_wrapper, tensors_in(state)):
                    if wrapper.device != device:
                        _torch.set_wrapper_device(wrapper, device)


def parts_in(value: Any) -> list[Tensor]:
    """Its tensors, with the inner ones of a wrapper in the wrapper's place."""
    parts: list[Tensor] = []
    for tensor in tensors_in(value):
        is_wrapper = _torch.is_wrapper(tensor)
        parts += parts_in(_torch.unwrap_tensor(tensor)[0]) if is_wrapper else [tensor]
    return parts


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() > _MOST_STAYING_ELEMENTS


def _moves(tensor: Tensor, parameter: Tensor) -> bool:
    return tensor.shape == parameter.shape or (is_large(tensor) and _torch.has_storage(tensor))
