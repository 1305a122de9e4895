"""The settings of torch that decide what an operator computes, and that a context can change."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .bottom_mode import BottomMode, set_dispatch_modes
from .modes import function_modes, only_function_modes

_C: Any = torch._C
_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads it, and writes it

_ATTENTION_KERNELS = "flash", "mem_efficient", "math", "cudnn", "overrideable"
_FLAG_NAMES = (
    *("float32_matmul_precision", "cudnn_allow_tf32", "sdp_priority_order"),
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled"),
    "math_sdp_allow_fp16_bf16_reduction",
)
_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


def _named_flag(reader: str, writer: str, *key: str) -> list[_Flag]:
    if not (hasattr(_C, reader) and hasattr(_C, writer)):
        return []
    return [(partial(getattr(_C, reader), *key), partial(getattr(_C, writer), *key))]


def _all_flags() -> list[_Flag]:
    """The older flags for precision come first, since writing one also writes the newer."""
    cache = vars(parametrize)
    flags: list[_Flag] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (partial(cache.get, "_cache_enabled"), partial(cache.__setitem__, "_cache_enabled")),
    ]
    for name in _FLAG_NAMES:
        flags += _named_flag(f"_get_{name}", f"_set_{name}")
    for name in _ATTENTION_KERNELS:
        flags += _named_flag(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}")
    for key in _PRECISIONS:
        flags += _named_flag("_get_fp32_precision_getter", "_set_fp32_precision_setter", *key)
    return flags


_FLAGS = _all_flags()


def _read(reader: Callable[[], Any]) -> Any:
    try:
        return reader()
    except RuntimeError:  # an older flag for precision, after a newer one has been set
        return None


def caches_weights_of(module: torch.nn.Module) -> bool:
    """Under `parametrize.cached()`."""
    return bool(parametrize._cache_enabled) and any(
        map(parametrize.is_parametrized, module.modules())
    )


class Autocast:
    """As it is when this is made. Its cache, which would keep every cast alive, is off."""

    def __init__(self, device: torch.device) -> None:
        self.state = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in sorted({"cpu", device.type})
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype, is_enabled in self.state:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            yield


class Settings:
    """As they are when it is made. Of the modes, it has those whose class `is_users`."""

    def __init__(self, is_users: Callable[[type], bool]) -> None:
        self._is_users = is_users
        self._values = [_read(reader) for reader, _ in _FLAGS]
        self._cached_weights = dict(parametrize._cache)
        self._function_modes = [mode for mode in function_modes() if is_users(type(mode))]
        self._dispatch_modes = [
            mode for mode in _get_current_dispatch_mode_stack() if is_users(type(mode))
        ]

    @property
    def modes(self) -> list[Any]:
        return [*self._function_modes, *self._dispatch_modes]

    @contextmanager
    def applied(self) -> Iterator[None]:
        now, active = Settings(self._is_users), _get_current_dispatch_mode_stack()
        bottom = [mode for mode in active if isinstance(mode, BottomMode)]
        top = [mode for mode in active if mode not in (*bottom, *now._dispatch_modes)]
        others = [mode for mode in function_modes() if mode not in now._function_modes]
        has_other_modes = self._dispatch_modes != now._dispatch_modes
        try:
            self._write()
            if has_other_modes:
                set_dispatch_modes([*bottom, *self._dispatch_modes, *top])
            with only_function_modes([*others, *self._function_modes]):
                yield
        finally:
            if has_other_modes:
                set_dispatch_modes(active)
            now._write()

    def _write(self) -> None:
        for (reader, writer), value in zip(_FLAGS, self._values, strict=True):
            if value is not None and _read(reader) != value:
                writer(value)
        parametrize._cache = dict(self._cached_weights)
