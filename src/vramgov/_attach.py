"""Runs a function of ours inside unmodified Python programs, once they have imported torch."""

import os
from collections.abc import Mapping
from pathlib import Path

from . import _core

_PACKAGE = Path(__file__).resolve().parent


def environ(
    base: Mapping[str, str], function: str, witness: str | None = None, *, optional: bool = False
) -> dict[str, str]:
    """`base`, extended so that every Python that imports torch then calls "module:function".

    A Python that ignores PYTHONPATH (-E, -I) or site (-S) never calls it, so the caller must have
    its own sign that the function ran. One that cannot load vramgov says so and exits with 2, or
    goes on if all its functions are `optional`.

    Every Python that is reached maps the shared memory at `witness` and sets its first byte.
    """
    theirs = base["PYTHONPATH"].split(os.pathsep) if base.get("PYTHONPATH") else []
    paths = [str(_PACKAGE / "_site"), *theirs]
    functions = [*base.get("VRAMGOV_ATTACH", "").split(), function + "?" * optional]
    # An editable install keeps the binaries apart from the sources.
    folders = [str(_PACKAGE), str(Path(_core.__file__).resolve().parent)]
    return {
        **base,
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        "VRAMGOV_ATTACH": " ".join(dict.fromkeys(functions)),
        "VRAMGOV_PACKAGE": os.pathsep.join(dict.fromkeys(folders)),
        **({"VRAMGOV_WITNESS": witness} if witness else {}),
    }


def without(base: Mapping[str, str], function: str) -> dict[str, str]:
    """`base`, in which no Python calls `function` any more."""
    env = dict(base)
    functions = env.pop("VRAMGOV_ATTACH", "").split()
    if others := [other for other in functions if other.removesuffix("?") != function]:
        env["VRAMGOV_ATTACH"] = " ".join(others)
    return env
