"""The options that a governor and the adapters share, checked before anything is changed."""

import os
from dataclasses import dataclass
from typing import Any

from .. import _arguments, _core
from .._savings.host_budget import read_host_budget
from ..policy import Policy, Size, SplitFunction, check_budget, read_folder


@dataclass(frozen=True)
class Options:
    budget: Size | None
    host_budget: _core.HostBudget
    spill_dir: str | None
    policy: Policy
    split: str
    split_function: SplitFunction | None
    savings: bool


def read_options(
    budget: Size | None = None,
    host_budget: Size | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    policy: Policy | None = None,
    split: Any = "auto",
    savings: bool = True,
) -> Options:
    _arguments.read_policy(policy)
    return Options(
        check_budget(budget),
        read_host_budget(host_budget, spill_dir),
        None if spill_dir is None else read_folder(spill_dir, "spill_dir"),
        policy or Policy(),
        *_arguments.read_split(split),
        savings,
    )
