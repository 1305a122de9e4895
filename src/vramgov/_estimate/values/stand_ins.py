"""Placeholder values for a model's outputs in an estimate."""

import torch
from torch import Tensor

from ..._dryrun.values.contents import MOST_ELEMENTS


def scores(shape: tuple[int, ...], dtype: torch.dtype, lopsided: bool) -> Tensor:
    """Finite, positive and the same each time, so that a recomputed block repeats its choices.

    As scores, they spread the rows evenly over the columns. Lopsided ones send a row to each column
    and all other rows to the same few.
    """
    elements = torch.Size(shape).numel()
    if not 1 < elements <= MOST_ELEMENTS:
        return torch.full((), 0.5, dtype=dtype).expand(shape)
    columns = shape[-1]
    values = torch.rand(elements // columns, columns, generator=torch.Generator().manual_seed(0))
    if lopsided:
        values[:] = values[0].clone()
    values.diagonal().fill_(1.0)
    return (0.25 + values / 2).to(dtype).view(shape)
