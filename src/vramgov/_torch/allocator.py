"""The CUDA allocator and its history."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .patches import Patch


def uses_expandable_segments() -> bool:
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"])


def user_chose_segments() -> bool:
    return "expandable_segments" in _allocator_settings()


def set_expandable_segments(is_on: bool) -> None:
    """torch resets most options that a call leaves out, though not this one. So the second call
    only puts the user's own text back."""
    given = [part for part in _allocator_settings().split(",") if part.strip()]
    others = [part for part in given if "expandable_segments" not in part]
    for settings in [*others, f"expandable_segments:{is_on}"], others:
        torch._C._accelerator_setAllocatorSettings(",".join(settings))


def _allocator_settings() -> str:
    """The text that torch was last given, in the environment or in a call."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return str(read())
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


_record_history = torch.cuda.memory._record_memory_history


def start_allocator_history() -> None:
    """Starts afresh, without the stack traces that make it slow. The program cannot stop it."""
    Patch(torch.cuda.memory, "_record_memory_history", lambda _: lambda *_, **__: None).install()
    # Leaving out the entries that we do not read saves a third of the time.
    can_skip = "skip_actions" in inspect.signature(_record_history).parameters
    options = {"skip_actions": ["free_requested"]} if can_skip else {}
    _record_history("all", context=None, clear_history=True, **options)


def stop_allocator_history() -> None:
    _record_history(None)


def allocator_history() -> list[dict[str, Any]]:
    return list(torch.cuda.memory._snapshot()["device_traces"][0])


def mark_allocator_history(mark: int) -> None:
    """The calling thread's entries carry the mark from now on."""
    torch._C._cuda_setMemoryMetadata(str(mark))


def raw_allocate(size_bytes: int, stream: int) -> int:
    return int(torch._C._cuda_cudaCachingAllocator_raw_alloc(size_bytes, stream))


def raw_free(address: int) -> None:
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def when_cuda_starts(function: Callable[[], None]) -> None:
    torch.cuda._lazy_call(function)


def current_raw_stream(index: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(index))


def extend_out_of_memory_errors(extend: Callable[[str], str]) -> Patch:
    """While the patch is held, the message of each `torch.OutOfMemoryError` goes through this."""

    def replace(original: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: BaseException, *args: Any) -> None:
            is_message = len(args) == 1 and isinstance(args[0], str)
            original(self, *([extend(args[0])] if is_message else args))

        return __init__

    return Patch(torch.OutOfMemoryError, "__init__", replace)
