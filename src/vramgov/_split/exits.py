"""Sees what a function does with tensors that runs no operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_EXITS = {"tolist", "numpy", "__array__", "__dlpack__"}
_OPEN_END = 1 << 30


class Exits(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.values_left_torch = False
        self.slices: list[tuple[int, int]] = []  # the size of a dimension, and where a slice ends

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _EXITS:
            self.values_left_torch = True
        elif name in ("__getitem__", "__setitem__") and isinstance(args[0], Tensor):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            for size, index in zip(args[0].shape, indices, strict=False):
                if not isinstance(index, (slice, int)):
                    break
                if isinstance(index, slice) and type(index.stop) is int and index.stop < _OPEN_END:
                    self.slices.append((size, index.stop))
        return func(*args, **kwargs or {})

    def fixed_bound(self, other: "Exits") -> int | None:
        """A slice of samples that ends beyond both traces' batches, and so ran no operator."""
        for (size, stop), (other_size, other_stop) in zip(self.slices, other.slices, strict=False):
            if size != other_size and stop == other_stop and stop >= min(size, other_size):
                return stop
        return None
