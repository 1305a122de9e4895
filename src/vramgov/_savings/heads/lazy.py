"""A tensor that holds a formula in place of its values."""

from typing import Any

from torch import Tensor

from ... import _torch
from ..._batch.tree import map_tensors


class LazyTensor(Tensor):
    """An operator that gets past a subclass's `__torch_function__` is given the real values."""

    def real_values(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    @_torch.not_compiled(recursive=True)
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(cls, lambda lazy: lazy.real_values().detach(), (args, kwargs))
        return func(*args, **kwargs or {})
