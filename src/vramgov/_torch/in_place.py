"""Collectives without the copies that gloo's make, which a limit could refuse on one rank.

`rows` has one for each rank of the group.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

#: Sends a tensor to one global rank while it receives one from another.
Trade = Callable[[Tensor, int, Tensor, int], None]


def gather(rows: Tensor, group: Any, trade: Trade | None) -> None:
    if trade is None:
        for work in [group.broadcast(row, rank) for rank, row in enumerate(rows)]:
            work.wait()
        return
    each, ranks = rows.unbind(), dist.get_process_group_ranks(group)
    for target, source in _partners(group):
        trade(each[group.rank()], ranks[target], each[source], ranks[source])


def reduce(rows: Tensor, total: Tensor, op: Any, group: Any, trade: Trade | None) -> None:
    """Gives `total` the sum or the mean of this rank's row, and spoils the rows."""
    each, is_mean = rows.unbind(), op == dist.ReduceOp.AVG
    if trade is None or not (is_mean or op == dist.ReduceOp.SUM):
        dist.all_reduce(rows, dist.ReduceOp.SUM if is_mean else op, group)
    else:
        ranks = dist.get_process_group_ranks(group)
        for target, source in _partners(group):
            trade(each[target], ranks[target], total, ranks[source])
            each[group.rank()].add_(total)
    total.copy_(each[group.rank()])
    if is_mean:
        total.div_(len(each))


def _partners(group: Any) -> Iterator[tuple[int, int]]:
    own, size = group.rank(), group.size()
    return (((own + step) % size, (own - step) % size) for step in range(1, size))
