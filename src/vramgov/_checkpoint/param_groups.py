"""Parameter groups that a script adds to its optimizer in mid-run."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def resize(optimizer: Optimizer, count: int, added: list[list[tuple[str, nn.Parameter]]]) -> None:
    """Keeps the first `count` groups, and adds others, whose options are yet to be loaded."""
    del optimizer.param_groups[count:]
    has_names = "param_names" in optimizer.param_groups[0]
    for named in added:
        parameters = named if has_names else [parameter for _, parameter in named]
        type(optimizer).add_param_group(optimizer, {"params": parameters})
    if added:
        vars(optimizer)["add_param_group"] = _Adder(optimizer, count)


class _Adder:
    """A resumed script may come to its `add_param_group` again, as at the top of an epoch. The
    group that is there already then stays, with its state and its learning rate."""

    def __init__(self, optimizer: Optimizer, first: int) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._restored = slice(first, len(optimizer.param_groups))

    def __call__(self, param_group: dict[str, Any]) -> None:
        optimizer = self._optimizer()
        assert optimizer is not None
        given = param_group["params"]
        if not isinstance(given, set):  # which torch refuses
            param_group["params"] = given = [given] if isinstance(given, Tensor) else [*given]
            ids = [id(item[1] if isinstance(item, tuple) else item) for item in given]
            groups = optimizer.param_groups[self._restored]
            if any([*map(id, group["params"])] == ids for group in groups):
                return
        type(optimizer).add_param_group(optimizer, param_group)
