"""How the pieces of a batch add up to the whole."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType

import torch
from torch import nn

from .. import _core, _torch
from .replay import Program

# The operator, and the place in the source that called it.
Location = tuple[int, CodeType, int]
# With the number of calls from there that came before it, since the recipe's marker.
SiteKey = tuple[Location, int]


class Refusal(Exception):
    """The batch may not be split; the message says why."""


@dataclass(frozen=True)
class Method:
    sites: tuple[tuple[SiteKey, _core.SiteKind], ...] = ()
    # A module's nth return, after which all sites come. Without one, they may come anywhere.
    marker: tuple[nn.Module, int] | None = None
    count_depth: int = 0
    output_axes: tuple[int, ...] = (-1,)  # for each tensor that the function returns
    output_dtypes: tuple[torch.dtype, ...] | None = None
    one_mean_of_targets: bool = False
    has_compiled_code: bool = False
    has_compiled_sites: bool = False
    reads_numbers: bool = False  # whether Python may pass numbers from the batch to any operator
    adds_up: bool = False  # whether the pieces' results are sums that need no weights


@dataclass
class Recipe:
    method: Method
    # Computes each site's whole-batch count from the batch alone. Without it they take a pass.
    programs: dict[int, Program] | None = None
    trusting: bool = False  # whether the operators were not shown to keep the samples apart
    approximate: bool = False  # whether the user accepts a result that differs from the whole's
    fewest_samples: int = 1
    epsilon: float = 0.0  # of the coarsest floating-point type in use
    traced_as_asked: bool = True  # false if only shapes, or fewer samples, fitted in memory
    confirmed: bool = False  # numerically

    signatures: set[int] = field(default_factory=set)  # of the operator sequences that were checked
    compatible: set[frozenset[int]] = field(default_factory=set)  # pairs that may share a step
    by_quick_hash: dict[tuple[int, int], int] = field(default_factory=dict)
    trims: set[Hashable] = field(default_factory=set)  # kinds of padding that it ignores

    @property
    def weighs_by_targets(self) -> bool:
        """Whether a piece's weight is its share of the targets, and its site is left alone."""
        if not (self.method.one_mean_of_targets and self.programs):
            return False
        return not self.programs[0].has_weights

    @property
    def has_corrections(self) -> bool:
        return bool(self.method.sites) and not self.weighs_by_targets

    @property
    def runs_uncompiled(self) -> bool:
        return self.method.has_compiled_sites and not self.weighs_by_targets


def caller(op: _torch.Op) -> Location:
    frames = _torch.frames()
    next(frame for frame in frames if frame.f_code.co_name == "__torch_dispatch__")
    frame = next(frame for frame in frames if not _torch.is_dispatch_plumbing(frame))
    return id(op), frame.f_code, frame.f_lasti
