"""Joins the weights of a sharded checkpoint in one file."""

import tempfile
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from .. import _core
from .._core import CheckpointError
from . import names
from .codec import decode
from .files import Files, ascii_name
from .shards import joined


def export_shards(checkpoint: _core.Checkpoint, target: Path) -> None:
    """It needs the weights' size in memory."""
    files, tensors = Files(checkpoint), {}

    def fetch(name: str, *_: object) -> Tensor:
        tensors[name] = joined(files.tensor(0, names.MODEL, name))
        return tensors[name]

    decode(files.state(0)["model"], fetch)
    try:
        with (
            tempfile.TemporaryDirectory(dir=target.parent) as drafts,
            ascii_name(Path(drafts)) as folder,
        ):
            save_file(tensors, draft := folder / names.MODEL, {"format": "pt"})
            target.hardlink_to(draft)  # which replaces nothing
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error.strerror}.") from None
