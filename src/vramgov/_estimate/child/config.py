"""Finds a Hugging Face model's config.json. Without torch, bad input fails at once."""

import json
import re
from pathlib import Path
from typing import Any

from ..._core import InvalidInput

_MOST_BYTES = 64 << 20
_DEEPEST = 32
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_FILES = ("config.json", "transformer/config.json", "unet/config.json")  # a pipeline's denoiser
# The first pattern that a key has decides. Each of the first two makes so many Python objects.
_LIMITS = {
    r"(^|_)(layers?|blocks|depths?|experts|heads?|stages)$|^layers_per|^attention_types$": 10_000,
    r"^num_(labels|classes)$": 250_000,
    r"(size|sizes|dim|embd|embeddings|positions|channels|^d_\w+|^n_inner)$": 1 << 28,
}


def read_config(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.is_dir():
        path = next((path / file for file in _FILES if (path / file).is_file()), path)
        if path.is_dir():
            raise InvalidInput(f"the folder {name} has no config.json.")
    elif not path.is_file():
        path = _download(name)
    if path.stat().st_size > _MOST_BYTES:
        raise InvalidInput(f"{path} is over 64 MiB, so it is no config.json.")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError, OSError) as error:
        hint = " To estimate a script, put `-- python` before it." if path.suffix == ".py" else ""
        raise InvalidInput(f"{path} cannot be read as JSON: {error}.{hint}") from None
    kinds = {"model_type", "pretrained_cfg", "_class_name"}
    if not isinstance(config, dict) or not kinds & config.keys():
        raise InvalidInput(f'{path} has no "model_type", so it describes no transformers model.')
    _check_numbers(config, "", path, 0)
    return config


def _check_numbers(value: Any, key: str, path: Path, depth: int) -> None:
    if depth > _DEEPEST:
        raise InvalidInput(f"{path} is nested over {_DEEPEST} deep, so it is no config.json.")
    if isinstance(value, dict):
        for name, inner in value.items() if key not in ("id2label", "label2id") else ():
            _check_numbers(inner, name, path, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            _check_numbers(inner, key, path, depth + 1)
    elif isinstance(value, int | float) and value > min(_LIMITS.values()):
        most = next((most for pattern, most in _LIMITS.items() if re.search(pattern, key)), None)
        if most is not None and value > most:
            raise InvalidInput(f'"{key}" in {path} is {value:,}; the limit is {most:,}.')


def _download(name: str) -> Path:
    if not _HUB_NAME.fullmatch(name) or name.startswith(".") or name.endswith((".py", ".json")):
        raise InvalidInput(
            f'there is no folder or file "{name}", nor is it a hub name or module:factory.'
        )
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    errors = []
    for file in _FILES:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:
            errors.append(error)
            if not isinstance(error, EntryNotFoundError):
                break
    cause = " ".join(str(errors[0]).split())[:400]
    raise InvalidInput(
        f'there is no folder "{name}", and Hugging Face gave no config.json for it: {cause} '
        "Check the name, log in if the model is gated, or give a folder with its config.json."
    )
