"""Copies what a run did into plain data, and finds where two such copies differ."""

import dataclasses
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch

# Their entries are judged against the norm of them all, since one may be rounding noise alone.
_JUDGED_TOGETHER = "weights", "gradients"


@dataclasses.dataclass
class Array:
    kind: str  # the type and dtype
    data: np.ndarray


def freeze(value):
    """The copy holds no tensor, so it takes nothing from a budget."""
    if isinstance(value, torch.Tensor):
        copy = value.detach().to_dense().clone()  # numpy() would pin the original's storage
        copy = copy.float() if copy.dtype == torch.bfloat16 else copy
        return Array(str(value.dtype), copy.numpy().copy())
    if isinstance(value, np.ndarray | np.generic):
        return Array(f"numpy.{value.dtype}", np.array(value))
    if isinstance(value, float):
        return Array("float", np.array(value))
    if isinstance(value, torch.nn.Module):
        gradients = {name: weight.grad for name, weight in value.named_parameters()}
        return freeze({"state": value.state_dict(), "gradients": gradients})
    if isinstance(value, Mapping):
        return {str(key): freeze(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | deque):
        return [freeze(entry) for entry in value]
    if isinstance(value, set | frozenset):
        return sorted(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return freeze(vars(value))
    if isinstance(value, bytearray):
        return bytes(value)
    return value if isinstance(value, int | str | bytes | None) else type(value).__name__


def differences(actual, expected, tolerance, path="", scale=0.0):
    """Yields a sentence for each. With an infinite tolerance only shapes and finiteness count."""
    if type(actual) is not type(expected):
        yield f"{path} is {_show(actual)}, and in plain PyTorch {_show(expected)}"
    elif isinstance(expected, dict):
        if actual.keys() != expected.keys():
            extra, missing = sorted(actual.keys() - expected), sorted(expected.keys() - actual)
            yield f"{path} has the extra keys {extra} and lacks {missing}"
        for key in filter(actual.__contains__, expected):
            inner = _norm(expected[key]) if key in _JUDGED_TOGETHER else scale
            yield from differences(actual[key], expected[key], tolerance, f"{path}/{key}", inner)
    elif isinstance(expected, list):
        if len(actual) != len(expected):
            yield f"{path} has {len(actual)} entries, and in plain PyTorch {len(expected)}"
            return
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from differences(*pair, tolerance, f"{path}[{index}]", scale)
    elif isinstance(expected, Array):
        if fault := _compare_arrays(actual, expected, tolerance, scale):
            yield f"{path} {fault}: {_show(actual)}, and in plain PyTorch {_show(expected)}"
    elif actual != expected:
        yield f"{path} is {_show(actual)}, and in plain PyTorch {_show(expected)}"


def _compare_arrays(actual, expected, tolerance, scale):
    ours, plain = actual.data, expected.data
    if (actual.kind, ours.shape) != (expected.kind, plain.shape):
        return "has another type or shape"
    if np.array_equal(ours, plain):
        return None
    if plain.dtype.kind not in "fc":
        return "differs" if np.isfinite(tolerance) else None
    is_finite = np.isfinite(plain)
    if not np.array_equal(ours[~is_finite], plain[~is_finite], equal_nan=True):
        return "is finite in other places"
    if not np.isfinite(ours[is_finite]).all():
        return "is not finite"
    if plain.dtype == np.float32:
        tolerance = max(tolerance, 1e-5)
    # The floor is for values that cancel to nothing.
    norm = max(np.linalg.norm(plain[is_finite]), scale, 1e-4)
    error = np.linalg.norm(ours[is_finite] - plain[is_finite]) / norm
    return f"has a relative error of {error:.2g}" if error > tolerance else None


def _norm(value):
    if isinstance(value, Array):
        return float(np.linalg.norm(value.data[np.isfinite(value.data)]))
    return float(np.linalg.norm([*map(_norm, value.values())])) if isinstance(value, dict) else 0.0


def _show(value):
    if not isinstance(value, Array):
        return f"{value!r:.200}"
    first = ", ".join(f"{number:.8g}" for number in value.data.flatten()[:3].tolist())
    return f"{value.kind}{list(value.data.shape)} ({first}{', ...' * (value.data.size > 3)})"
