"""FSDP2 and its tensors. Its modules are slow to import, so they are looked up only if in use."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .._core import Error, InvalidInput
from .ddp import ddp_would_communicate
from .modes import dispatch_depth, unobserved, without_function_modes
from .patches import Patch
from .ranks import is_gloo, replaced

#: Stands around a collective, which it gets a name for.
Guard = Callable[[str], AbstractContextManager[None]]


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_wrappers_forward(module_name: str, function_name: str) -> bool:
    """Whether it is what DDP or FSDP2 runs before a module's forward pass."""
    homes = "torch.nn.parallel.distributed", "torch.distributed.fsdp._fully_shard._fsdp_state"
    return function_name == "_pre_forward" and module_name in homes


def wrapper_communicates(frame: FrameType) -> bool:
    """Of such a call: whether it leads to collectives that no governor stands in for."""
    wrapper = frame.f_locals["self"]
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return ddp_would_communicate(wrapper)
    return _gathers_by_itself(wrapper)


def _gathers_by_itself(state: Any) -> bool:
    return any(type(unit._all_gather_comm) is not _Collective for unit in _units_of(state))


def fsdp_kept_silent() -> AbstractContextManager[Any]:
    """A sharded module that would gather by itself raises, before its own state has changed."""
    if "torch.distributed.fsdp" not in sys.modules:
        return nullcontext()
    return nn.modules.module.register_module_forward_pre_hook(_require_governed)


def _require_governed(module: Any, _: object) -> None:
    if is_fully_sharded(module) and _gathers_by_itself(module._get_fsdp_state()):
        raise Error("The function calls a sharded model that makes collectives of its own.")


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

    def __init__(self, own: Any, before: Callable[..., bool], guard: Guard) -> None:
        self._own, self._before, self._guard = own, before, guard
        self.allocate = own.allocate

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **options: Any
    ) -> Any:
        op = options.get("op")
        rows = (output_tensor if op is None else input_tensor).view(group.size(), -1)
        with unobserved():
            if is_gloo(group, rows.device):
                torch.empty_like(rows)  # gloo makes a copy, and only here may memory run out
            if not self._before(rows, group.rank() if op is None else output_tensor):
                return None
            with self._guard("FSDP's all-gather" if op is None else "FSDP's reduce-scatter"):
                return _launch(self._own, output_tensor, input_tensor, group, **options)


def _launch(own: Any, output: Tensor, given: Tensor, group: Any, **options: Any) -> Any:
    work = own(output, given, group=group, **options)
    if work is not None and is_gloo(group, given.device):
        work.wait()  # while the limit is lifted
    return work


class Sharded:
    """The units of a model that `fully_shard` has been applied to."""

    def __init__(self, model: nn.Module) -> None:
        modules: list[Any] = list(filter(is_fully_sharded, model.modules()))
        self._states = list(dict.fromkeys(module._get_fsdp_state() for module in modules))
        for state in self._states:
            state._lazy_init()
        self._units: list[Any] = [unit for state in self._states for unit in _units_of(state)]
        self._roots = [state for state in self._states if state._is_root]
        self._meshes = list({id(unit.mesh_info): unit.mesh_info for unit in self._units}.values())
        if not self._units:
            raise InvalidInput("The sharded model has no parameters.")
        self.mesh = self._meshes[0].mesh
        self.device: torch.device = self._units[0].device
        self._replicas = [getattr(info, "replicate_process_group", None) for info in self._meshes]
        self._require_plain()
        self.settle()

    def _require_plain(self) -> None:
        what = ""
        if any(info.mesh != self.mesh for info in self._meshes):
            what = "over more than one mesh"
        elif any(part.is_dtensor for unit in self._units for part in unit.fsdp_params):
            what = "with tensor parallelism"
        elif self.mesh.size() > 1 and getattr(self._meshes[0], "shard_mesh_size", 1) == 1:
            what = "that only replicates"
        if what:
            raise InvalidInput(
                f"vramgov does not support FSDP {what}. It works with fully_shard over one mesh, "
                "flat or hybrid, and with DistributedDataParallel."
            )

    def groups(self) -> list[Any]:
        """Those of the units, which may have some beside the mesh's."""
        each = (
            (*_gather_groups(unit), unit._reduce_scatter_process_group) for unit in self._sharding
        )
        return [group for groups in each for group in groups]

    @property
    def _sharding(self) -> list[Any]:
        return self._units if self.mesh.size() > 1 else []

    def warm_ups(self, lone_group: Any) -> dict[Hashable, Callable[[], Callable[[], object]]]:
        """The collectives of a step in which every trained parameter gets a gradient."""
        found: dict[Hashable, Callable[[], Callable[[], object]]] = {}
        groups = [*dict.fromkeys([*self.mesh.get_all_groups(), *self.groups(), lone_group])]

        def add(own: Any, group: Any, elements: int, dtype: torch.dtype, op: Any) -> None:
            name = type(own).__name__, groups.index(group), str(getattr(op, "op", op))
            found[name, elements, dtype] = partial(
                _prepare, own, group, elements, dtype, op, self.device
            )

        for unit in self._sharding:
            shards, parts = unit.mesh_info.shard_mesh_size, unit.fsdp_params
            sizes = {part: part.padded_sharded_param_size.numel() for part in parts}
            types = {part: part.param_dtype or part.orig_dtype for part in parts}
            size_bytes = shards * sum(sizes[part] * types[part].itemsize for part in parts)
            for group in _gather_groups(unit):  # NCCL gathers bytes, whatever their type
                add(unit._all_gather_comm, group, size_bytes, torch.uint8, None)
            if not (trained := [part for part in parts if part.sharded_param.requires_grad]):
                continue
            dtype = unit._reduce_dtype or _gradient_type(trained[0])
            elements = sum(sizes[part] for part in trained)
            group = unit._reduce_scatter_process_group
            replicas = getattr(unit.mesh_info, "replicate_process_group", None)
            scatter_op, sum_op = _reduce_ops(unit, group, replicas, dtype)
            add(unit._reduce_scatter_comm, group, shards * elements, dtype, scatter_op)
            for group in (replicas, lone_group) if replicas else ():
                add(None, group, elements, dtype, sum_op)
            for group in self.mesh.get_all_groups():  # of the norm, and of a scaler's overflow
                add(None, group, 1, trained[0].orig_dtype, dist.ReduceOp.SUM)
                add(None, group, 1, torch.float32, dist.ReduceOp.MAX)
        return found

    def gathered(self, units: list[Any] | None = None) -> list[Tensor]:
        """The whole parameters, which have memory only while their unit runs."""
        parts = (part for unit in units or self._units for part in unit.fsdp_params)
        return [part._unsharded_param for part in parts if hasattr(part, "_unsharded_param")]

    @contextmanager
    def communicating(
        self,
        gather: Callable[[int, Tensor, int], bool],
        before_reduce: Callable[[int, list[Tensor]], None],
        reduce: Callable[[Tensor, Tensor], bool],
        guard: Guard,
    ) -> Iterator[None]:
        """They get a unit's number, a row for each rank, and this rank's number or its result."""

        def post_backward(index: int, unit: Any, *args: Any) -> None:
            before_reduce(index, self.gathered([unit]))
            # In older versions, a hybrid mesh's all-reduce has no object that could be replaced.
            with Patch(dist, "all_reduce", lambda own: partial(guarded_all_reduce, own)).applied():
                type(unit).post_backward(unit, *args)

        def guarded_all_reduce(all_reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with guard("FSDP's all-reduce"):
                return all_reduce(*args, **kwargs)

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
                        unit._all_gather_comm, partial(gather, index), guard
                    ),
                    _reduce_scatter_comm=_Collective(unit._reduce_scatter_comm, reduce, guard),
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
        for owner in (*self._states, *self._units):
            owner._training_state = idle
        self.settle()
        for part in (part for unit in self._units for part in unit.fsdp_params):
            part.to_sharded()  # also where it was gathered only in part
        for whole in self.gathered():
            whole.grad = None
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


def _gather_groups(unit: Any) -> list[Any]:
    meshes = filter(None, (unit.mesh_info, unit.post_forward_mesh_info))
    return [info.shard_process_group for info in meshes]


def _gradient_type(part: Any) -> torch.dtype:
    dtype: torch.dtype = (
        getattr(part, "unsharded_grad_dtype", None) or part.param_dtype or part.orig_dtype
    )
    return dtype


def _reduce_ops(unit: Any, shards: Any, replicas: Any, dtype: torch.dtype) -> Any:
    collectives = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_collectives"]
    options = unit.device.type, unit.gradient_divide_factor, unit.force_sum_reduction_for_comms
    return collectives._get_gradient_divide_factors(shards, replicas, dtype, *options)[2:]


def _prepare(
    own: Any, group: Any, elements: int, dtype: torch.dtype, op: Any, device: torch.device
) -> Callable[[], object]:
    """An all-reduce without `own`, an all-gather without `op`, or else a reduce-scatter."""
    if own is None:
        return partial(
            dist.all_reduce, torch.zeros(elements, dtype=dtype, device=device), op, group
        )
    whole = own.allocate((elements,), dtype=dtype, device=device)
    part = whole.view(group.size(), -1)[group.rank()]
    if op is None:
        return partial(_launch, own, whole, part, group)
    return partial(_launch, own, part, whole, group, op=op)


def _hidden(method: Callable[..., None], *args: Any) -> None:
    """From modes, but not from DTensor."""
    with without_function_modes(), _disable_current_modes() if dispatch_depth() else nullcontext():
        method(*args)
