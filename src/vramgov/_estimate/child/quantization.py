"""How weights are quantised, by `-d` or by a config's `quantization_config`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from ..._core import InvalidInput

_DEFAULT_BITS = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4, "awq": 4, "gptq": 4}
_SKIP_KEYS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore", "ignored_layers")


@dataclass(frozen=True)
class Quantization:
    name: str
    layer: Literal["4-bit", "int8", "packed"]  # bitsandbytes' two, or any other library's
    bits: float = 4  # for a weight of a packed layer, with its share of the scales
    compute_dtype: str | None = None
    has_nested_scales: bool = False
    skipped: tuple[str, ...] = ()  # parts of modules' names


BY_DTYPE = {
    "nf4": Quantization("nf4", "4-bit"),
    "int8": Quantization("int8", "int8"),
    "fp8": Quantization("fp8", "packed", 8 + 32 / 128**2),
}


def from_config(given: Any) -> Quantization | None:
    """Nothing for a method whose sizes the config does not give."""
    if not isinstance(given, dict):
        raise InvalidInput(f'"quantization_config" must be an object, not {given!r}.')
    skipped = tuple(str(name) for key in _SKIP_KEYS for name in given.get(key) or ())
    method = str(given.get("quant_method", "bitsandbytes")).lower()
    found = _bitsandbytes(given) if method.startswith("bitsandbytes") else _packed(method, given)
    return found and dataclasses.replace(found, skipped=skipped)


def _bitsandbytes(given: dict[str, Any]) -> Quantization | None:
    if given.get("load_in_4bit") or given.get("_load_in_4bit"):
        return Quantization(
            str(given.get("bnb_4bit_quant_type", "fp4")),
            "4-bit",
            compute_dtype=str(given.get("bnb_4bit_compute_dtype") or "float32"),
            has_nested_scales=bool(given.get("bnb_4bit_use_double_quant")),
        )
    return BY_DTYPE["int8"] if given.get("load_in_8bit") or given.get("_load_in_8bit") else None


def _packed(method: str, given: dict[str, Any]) -> Quantization | None:
    groups = [group.get("weights") or {} for group in (given.get("config_groups") or {}).values()]
    sizes = max(groups, key=lambda weights: weights.get("num_bits", 0), default=given)
    bits = sizes.get("num_bits") or sizes.get("bits") or _DEFAULT_BITS.get(method)
    if not isinstance(bits, int | float) or not 1 <= bits <= 8:
        return None
    if method == "mxfp4":
        return Quantization(method, "packed", 4 + 8 / 32)
    # A group shares a 16-bit scale and a zero. Without groups a row or a tile does.
    group = sizes.get("group_size")
    share = (16 + bits) / group if isinstance(group, int) and group > 0 else 0.01
    return Quantization(
        method if method == "fp8" else f"{method} {bits}-bit", "packed", bits + share
    )
