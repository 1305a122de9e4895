"""Where tensors and modules keep their state, for saving it and putting it back."""

import ctypes
import zlib
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .modes import function_modes, without_function_modes
from .tensors import (
    address_of,
    assign_data,
    data_listeners,
    data_of,
    has_storage,
    storage_address,
    storage_of,
)

VERSION_FIELD = "_version"
TENSOR_STATE_FIELDS = ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_ALL_MODULE_TABLES = {name for name in vars(nn.Module()) if name.startswith("_")}
MODULE_TABLES_UNUSED_IN_A_STEP = frozenset(
    name for name in _ALL_MODULE_TABLES if "state_dict" in name or "persistent" in name
)
MODULE_TABLES = frozenset(_ALL_MODULE_TABLES - MODULE_TABLES_UNUSED_IN_A_STEP)
LAZY_HOOKS = ("_load_hook", "_initialize_hook")  # which a lazy module drops at its first call
#: How the names begin of attributes that Python and torch add as caches.
CACHE_PREFIXES = ("__", "_dynamo", "_is_torch_compile")
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_GLOBAL_HOOK_TABLES = [getattr(nn.modules.module, f"_global_{name}") for name in _GLOBAL_HOOKS]
_CHECKSUM_CHUNK_BYTES = 1 << 20
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def global_module_hooks() -> list[Any]:
    return _GLOBAL_HOOK_TABLES


def non_persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Its own, also those that are None."""
    left_out = vars(module).get("_non_persistent_buffers_set")
    return {
        name: module._buffers[name] for name in sorted(left_out or ()) if name in module._buffers
    }


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Of a sequence or a chain."""
    return [*getattr(scheduler, "_schedulers", ())]


def put_tensor_field(tensor: Tensor, name: str, value: Any) -> None:
    """A tensor that had a history before a write in place keeps the longer one."""
    if name == "requires_grad":
        if tensor.is_leaf:
            tensor.requires_grad = value
        elif not value and tensor._base is None:
            tensor.detach_()
    elif (hooks := getattr(tensor, name)) is not None:
        hooks.clear()
        hooks.update(value or {})


def is_dense(tensor: Tensor) -> bool:
    """It has memory of its own, in which no element lies twice."""
    return is_plain(tensor) and (tensor.is_contiguous() or 0 not in tensor.stride())


def has_plain_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


def is_plain(tensor: Tensor) -> bool:
    return (
        has_plain_dispatch(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and has_storage(tensor)
        and not nn.parameter.is_lazy(tensor)
    )


def is_bare(tensor: Tensor) -> bool:
    """It has a storage, and is neither a parameter nor of any other subclass."""
    return type(tensor) is Tensor and has_storage(tensor)


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Aliases of the memory that holds its values. None if that cannot be told."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for value in inner if isinstance(value, Tensor) for part in plain_parts(value)]
    if not is_plain(tensor) or (tensor.numel() and not address_of(tensor)):
        return []
    alias = data_of(tensor)
    for dim, stride in enumerate(alias.stride()):
        if stride == 0 and alias.shape[dim] > 1:
            alias = alias.narrow(dim, 0, 1)
    return [alias]


def memory_id(tensor: Tensor) -> int:
    """Equal for tensors that share a storage."""
    return storage_address(tensor) if has_storage(tensor) else id(tensor)


def extent(tensor: Tensor) -> tuple[Any, ...]:
    if not is_plain(tensor):
        return (id(tensor),)
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def fills_its_storage(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes == storage_of(tensor).nbytes()


def joined(tensors: list[Tensor]) -> Tensor:
    """A flat copy."""
    flat: Tensor = torch._C._nn.flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def overwrite_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Their versions stay, so what autograd has saved of them stays valid."""
    with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView():
        # The GPU's kernel raises the versions itself, so it gets aliases that have their own.
        torch._foreach_copy_([*map(data_of, targets)], sources)


def active_modes() -> list[Any]:
    return [*_get_current_dispatch_mode_stack(), *function_modes()]


def is_generated_by_dynamo(code: CodeType) -> bool:
    return code.co_name.startswith("torch_dynamo_resume") or any(
        name.startswith(("__compiled_fn", "__resume_at")) for name in code.co_names
    )


def version_counter(tensor: Tensor) -> Tensor:
    """An empty tensor that shares its version, and not its memory."""
    with torch.inference_mode(tensor.is_inference()):
        counter = tensor.detach()
        assign_data(counter, tensor.new_empty(0))
    return counter


def set_versions(tensors: list[Tensor], versions: list[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def checksum(data: Tensor) -> int:
    """Of contiguous bytes. It takes no device memory, and unlike `numpy()` it leaves the storage
    resizable."""
    total = 0
    for chunk in data.split(_CHECKSUM_CHUNK_BYTES):
        on_host = chunk.cpu()
        total = zlib.crc32(ctypes.string_at(on_host.data_ptr(), on_host.numel()), total)
    return total


def has_other_owners(tensor: Tensor) -> bool:
    """A view, or an alias from `.data`, shares its storage."""
    if type(tensor) is not nn.Parameter or not has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    ours = sum(listener.has_alias_of(tensor) for listener in data_listeners or ())
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2 + ours)


class DataListener:
    """It is told of uses of `.data` while it lives, as long as `data_patch` is held."""

    def __init__(self) -> None:
        data_listeners.add(self)

    def after_access(self, tensor: Tensor, alias: Tensor) -> None:
        pass

    def before_assignment(self, tensor: Tensor) -> None:
        pass

    def before_move(self, tensor: Tensor, value: Tensor) -> None:
        """By `set_data`."""

    def has_alias_of(self, tensor: Tensor) -> bool:
        return False


class DataAliases(DataListener):
    """The memory that tensors had before code assigned to their `.data`, which runs no operator.
    Where vramgov moves a tensor, the new memory takes the place of the old."""

    def __init__(self) -> None:
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self._assigned: set[int] = set()  # although vramgov carries it out
        super().__init__()

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._aliases.values()]

    def has_alias_of(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._aliases and is_plain(tensor):
                self._aliases[id(tensor)] = tensor, data_of(tensor)

    def before_assignment(self, tensor: Tensor) -> None:
        self._assigned.add(id(tensor))

    def before_move(self, tensor: Tensor, value: Tensor) -> None:
        known = self._aliases.get(id(tensor))
        if known is not None and id(tensor) not in self._assigned and _is_alias(*known):
            self._aliases[id(tensor)] = tensor, data_of(value)

    def assigned(self) -> Iterator[Tensor]:
        return (tensor for tensor, alias in self._aliases.values() if not _is_alias(tensor, alias))

    def restore(self) -> None:
        for tensor in [*self.assigned()]:
            assign_data(tensor, self._aliases[id(tensor)][1])
        self._assigned.clear()


def is_same_memory(tensor: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor):
        return False
    with without_function_modes():
        are_plain = all(is_plain(t) and not (t.is_conj() or t.is_neg()) for t in (tensor, other))
        return are_plain and _is_alias(tensor, other)


def _is_alias(tensor: Tensor, alias: Tensor) -> bool:
    return memory_id(tensor) == memory_id(alias) and extent(tensor) == extent(alias)
