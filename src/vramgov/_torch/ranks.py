"""torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel


def ignored_by_ddp(model: DistributedDataParallel) -> set[str]:
    return set(model.parameters_to_ignore)


@contextmanager
def bypassed(model: DistributedDataParallel) -> Iterator[None]:
    """Its `forward` calls the module, and neither makes a collective nor prepares one."""
    own = vars(model).get("forward")
    vars(model)["forward"] = model.module
    try:
        yield
    finally:
        del vars(model)["forward"]
        if own is not None:
            vars(model)["forward"] = own


def broadcast_buffers(model: DistributedDataParallel) -> None:
    model.require_forward_param_sync = True
    if model.will_sync_module_buffers():
        model._sync_buffers()
    model.require_forward_param_sync = False


def count_of_collectives(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def beneath_compile(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)
