"""FSDP2 and its tensors. Its modules are slow to import, so they are looked up only if in use."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .._core import InvalidInput
from . import in_place
from .modes import dispatch_depth, unobserved, without_function_modes
from .ranks import replaced


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_shard(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return tensor
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def zero_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=parameter.grad_dtype)


class _Collective:
    """Stands in for one of a unit's. `before` says whether to make it."""

    def __init__(self, own: Any, before: Callable[..., bool], trade: in_place.Trade | None) -> None:
        self._own, self._before, self._trade = own, before, trade
        self.allocate = own.allocate

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **options: Any
    ) -> Any:
        op = options.get("op")
        rows = (output_tensor if op is None else input_tensor).view(group.size(), -1)
        with unobserved():
            if not self._before(rows, group.rank() if op is None else output_tensor):
                return None
        is_gloo = rows.is_cpu or isinstance(group._get_backend(rows.device), dist.ProcessGroupGloo)
        if not is_gloo or not type(self._own).__name__.startswith("Default"):
            return self._own(output_tensor, input_tensor, group=group, **options)
        if op is None:
            in_place.gather(rows, group, self._trade)
        else:
            in_place.reduce(rows, output_tensor, op, group, self._trade)
        return None


class Sharded:
    """The units of a model that `fully_shard` has been applied to."""

    def __init__(self, model: nn.Module) -> None:
        modules: list[Any] = list(filter(is_fully_sharded, model.modules()))
        self._states = list(dict.fromkeys(one._get_fsdp_state() for one in modules))
        for state in self._states:
            state._lazy_init()
        self._units: list[Any] = [unit for state in self._states for unit in _units_of(state)]
        self._roots = [one for one in self._states if one._is_root]
        self._meshes = list({id(one.mesh_info): one.mesh_info for one in self._units}.values())
        if not self._units:
            raise InvalidInput("The sharded model has no parameters.")
        self.mesh = self._meshes[0].mesh
        self.device: torch.device = self._units[0].device
        self.divisor: float = self._units[0].gradient_divide_factor or self.mesh.size()
        self._replicas = [getattr(one, "replicate_process_group", None) for one in self._meshes]
        self._require_plain()
        self.settle()

    def _require_plain(self) -> None:
        what = ""
        if any(one.mesh != self.mesh for one in self._meshes):
            what = "over more than one mesh"
        elif any(one.is_dtensor for unit in self._units for one in unit.fsdp_params):
            what = "with tensor parallelism"
        elif self.mesh.size() > 1 and getattr(self._meshes[0], "shard_mesh_size", 1) == 1:
            what = "that only replicates"
        if what:
            raise InvalidInput(
                f"vramgov does not support FSDP {what}. It works with fully_shard over one mesh, "
                "flat or hybrid, and with DistributedDataParallel."
            )

    def gathered(self, units: list[Any] | None = None) -> list[Tensor]:
        """The whole parameters, which have memory only while their unit runs."""
        parts = (one for unit in units or self._units for one in unit.fsdp_params)
        return [one._unsharded_param for one in parts if hasattr(one, "_unsharded_param")]

    @contextmanager
    def communicating(
        self,
        gather: Callable[[int, Tensor, int], bool],
        before_reduce: Callable[[int, list[Tensor]], None],
        reduce: Callable[[Tensor, Tensor], bool],
        trade: in_place.Trade | None,
    ) -> Iterator[None]:
        """They get a unit's number, a row for each rank, and this rank's number or its result."""

        def post_backward(index: int, unit: Any, *args: Any) -> None:
            before_reduce(index, self.gathered([unit]))
            type(unit).post_backward(unit, *args)

        self.settle()
        with ExitStack() as stack:
            stack.callback(self.sum_replicas_in, None)
            for root in self._roots:
                stack.enter_context(replaced(root._state_ctx, is_last_backward=True))
            for index, unit in enumerate(self._units):
                hidden = {
                    name: partial(_hidden, getattr(unit, name))
                    for name in ("unshard", "wait_for_unshard", "_to_sharded_post_forward")
                }
                changes = replaced(
                    unit,
                    _all_gather_comm=_Collective(
                        unit._all_gather_comm, partial(gather, index), trade
                    ),
                    _reduce_scatter_comm=_Collective(unit._reduce_scatter_comm, reduce, trade),
                    post_backward=partial(post_backward, index, unit),
                    reduce_grads=True,
                    all_reduce_grads=True,
                    **hidden,
                )
                stack.enter_context(changes)
            yield

    def sum_replicas_in(self, group: Any) -> None:
        """In place of a hybrid mesh's own group, unless it is None."""
        for mesh, own in zip(self._meshes, self._replicas, strict=True):
            if own is not None:
                mesh.replicate_process_group = own if group is None else group

    def settle(self) -> None:
        """Shards every unit, and forgets a forward pass that no backward pass has followed."""
        for unit in self._units:
            unit._wait_for_post_backward()
            unit.finalize_backward()
            unit._to_sharded()
        for root in self._roots:
            root._comm_ctx.post_forward_order.clear()

    def reset(self) -> None:
        """After a pass that has ended anywhere. The shards' gradients stay."""
        self._states[0]._device_handle.synchronize()
        idle = type(self._states[0]._training_state).IDLE
        for one in (*self._states, *self._units):
            one._training_state = idle
        self.settle()
        for one in (one for unit in self._units for one in unit.fsdp_params):
            one.to_sharded()  # also where it was gathered only in part
        for one in self.gathered():
            one.grad = None
        for state in self._states:
            state._modules_to_run_forward.clear()
        for root in self._roots:
            root._state_ctx.iter_forward_root = None
            root._state_ctx.post_backward_final_callback_queued = False
            root._comm_ctx.all_gather_state = root._comm_ctx.reduce_scatter_state = None
            getattr(root._comm_ctx, "reduce_scatter_states", []).clear()


def _units_of(state: Any) -> list[Any]:
    units = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if units is None else units))


def _hidden(method: Callable[..., None], *args: Any) -> None:
    """From modes, but not from DTensor."""
    with without_function_modes(), _disable_current_modes() if dispatch_depth() else nullcontext():
        method(*args)
