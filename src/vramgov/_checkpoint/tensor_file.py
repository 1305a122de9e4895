"""Lays tensors out as a safetensors file, and copies them into a save."""

import json
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .. import _core, _torch
from . import shards

_NAMES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
    **{
        f"{sign}int{bits}": f"{sign.upper() or 'I'}{bits}"
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}
DTYPES: dict[torch.dtype, str] = {getattr(torch, name): code for name, code in _NAMES.items()}


class TensorFile:
    """It refers to the tensors, which must not change until `copy_into` has passed them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[object, str] = {}
        self._wholes: dict[str, tuple[str, torch.Size]] = {}
        self._offsets: dict[str, list[int]] = {}

    def add(self, name: str, tensor: Tensor) -> str:
        """Returns the name that it is stored under. Tied tensors are stored once."""
        view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        key = (tensor.device, tensor.dtype, *view) if tensor.numel() else object()
        if key not in self._names:
            self.tensors[self._claim(key, name)] = tensor
        return self._names[key]

    def add_shard(self, name: str, tensor: Tensor) -> str:
        """Of a DTensor. Its name is the same on every rank, whether or not that has a part."""
        part = _torch.local(tensor).detach()
        key = part.untyped_storage(), part.storage_offset(), tensor.shape, tensor.dtype
        if key not in self._names:
            name = self._claim(key, name)
            self._wholes[name] = str(tensor.dtype).removeprefix("torch."), tensor.shape
            if (offsets := shards.offsets_of(name, tensor)) is not None:
                self.tensors[name], self._offsets[name] = part, offsets
        return self._names[key]

    def _claim(self, key: object, name: str) -> str:
        name = name.encode(errors="backslashreplace").decode()
        while name in self.tensors or name in self._wholes or name == "__metadata__":
            name += "'"
        self._names[key] = name
        return name

    def _metadata(self) -> dict[str, str]:
        if not self._wholes:
            return {"format": "pt"}
        places = {
            name: {shards.OFFSETS: self._offsets.get(name, [0] * tensor.ndim)}
            for name, tensor in self.tensors.items()
        }
        return {
            "format": "pt",
            shards.PLACES: json.dumps(places),
            shards.WHOLES: json.dumps(self._wholes),
        }

    def seal(self) -> int:
        """Returns the file's size. Wide types come first, so that every tensor is aligned."""
        self.tensors = dict(sorted(self.tensors.items(), key=lambda pair: -pair[1].itemsize))
        entries: dict[str, object] = {"__metadata__": self._metadata()}
        end = 0
        for name, tensor in self.tensors.items():
            offsets = [end, end := end + tensor.nbytes]
            entries[name] = {
                "dtype": DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": offsets,
            }
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        return len(self._header) + end

    def copy_into(self, save: _core.Save) -> Iterator[tuple[str, Tensor]]:
        """Gives each tensor once it is copied, and lets go of it."""
        copy_bytes(self._header, save)
        for name in [*self.tensors]:
            _copy(self.tensors[name], save)
            yield name, self.tensors.pop(name)


def copy_bytes(data: bytes, save: _core.Save) -> None:
    save.append(np.frombuffer(data, np.uint8).ctypes.data, len(data))


def _copy(tensor: Tensor, save: _core.Save) -> None:
    if not tensor.is_cpu and not tensor.is_contiguous():
        tensor = tensor.cpu()  # which keeps the strides, so the card needs no room for a copy
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        save.append(tensor.data_ptr(), tensor.nbytes)  # torch's threads would slow the step's
    elif tensor.nbytes > save.most_claim_bytes:
        rows = tensor.view(-1) if tensor.is_contiguous() else tensor.squeeze()
        for part in rows.split(max(save.most_claim_bytes // rows[0].nbytes, 1)):
            _copy(part, save)
    elif tensor.nbytes:
        place = torch.frombuffer(save.claim(tensor.nbytes), dtype=tensor.dtype)
        place.view(tensor.shape).copy_(tensor)
