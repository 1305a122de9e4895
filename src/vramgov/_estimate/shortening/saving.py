"""Saves large checkpoints as sparse files: their values mean nothing, and would fill the disk."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._batch.tree import tensors_in
from ..._torch import Patch
from .startup import when_imported

_MOST_WRITTEN_BYTES = 64 << 20
_NAMES = {"bfloat": "BF", "float": "F", "uint": "U", "int": "I"}  # of safetensors' dtypes


def install(on_saving: Callable[[], None]) -> None:
    def replace_save(save: Any) -> Any:
        @functools.wraps(save)
        def save_sparse(thing: Any, *args: Any, **kwargs: Any) -> Any:
            on_saving()
            if not _is_large(thing) or len(args) > 1 or kwargs.keys() - {"f"}:
                return save(thing, *args, **kwargs)
            with torch.serialization.skip_data():
                return save(thing, *args, **kwargs)

        return save_sparse

    def replace_state_dict(state_dict: Any) -> Any:
        @functools.wraps(state_dict)
        def tell_and_collect(*args: Any, **kwargs: Any) -> Any:
            if "destination" not in kwargs:
                on_saving()
            return state_dict(*args, **kwargs)

        return tell_and_collect

    Patch(torch, "save", replace_save).install()
    Patch(nn.Module, "state_dict", replace_state_dict).install()
    when_imported("safetensors.torch", lambda module: Patch(module, "save_file", _sparse).install())


def _is_large(thing: Any) -> bool:
    tensors = thing.parameters() if isinstance(thing, nn.Module) else tensors_in(thing)
    reals = (tensor for tensor in tensors if tensor.is_floating_point())
    return sum(tensor.numel() * tensor.itemsize for tensor in reals) > _MOST_WRITTEN_BYTES


def _sparse(save_file: Any) -> Any:
    @functools.wraps(save_file)
    def save_sparse(tensors: Any, filename: Any, metadata: Any = None) -> Any:
        if not _is_large(tensors):
            return save_file(tensors, filename, metadata)
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        end = 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            start, end = end, end + tensor.numel() * tensor.itemsize
            form = {"dtype": _name_of(tensor.dtype), "shape": [*tensor.shape]}
            header[name] = form | {"data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(filename, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
        return None

    return save_sparse


def _name_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.").removesuffix("fn")
    prefix = next((prefix for prefix in _NAMES if name.startswith(prefix)), "")
    return (_NAMES.get(prefix, "") + name.removeprefix(prefix)).upper()
