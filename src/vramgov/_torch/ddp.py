"""DistributedDataParallel."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._core import Error
from .modes import not_compiled
from .patches import Patch

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def reduced_by_ddp(model: DistributedDataParallel) -> list[Tensor]:
    """The parameters of its reducer, in that one's order: those trained when it was made."""
    if not hasattr(model, "reducer"):
        return []
    parameters = model._module_parameters
    trained: list[Tensor] = [parameter for parameter in parameters if parameter.requires_grad]
    if len(trained) == len(model.reducer.get_backward_stats()):
        return trained
    buckets: Any = model.reducer._get_zeros_like_grad_buckets()
    known = {parameter for bucket in buckets for parameter in bucket.parameters()}
    return [parameter for parameter in parameters if parameter in known]


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those whose gradients DDP expects to be sparse."""
    kinds = nn.Embedding, nn.EmbeddingBag
    return {layer.weight for layer in module.modules() if isinstance(layer, kinds) and layer.sparse}


def is_joining(model: DistributedDataParallel) -> bool:
    return bool(model._join_config.enable)


def needs_native_ddp(model: DistributedDataParallel) -> str:
    """Names a feature in use that works only through DDP's own forward pass, if there is one."""
    if is_joining(model):
        return "join()"
    if model.mixed_precision is not None:
        return "its mixed precision"
    if model._use_python_reducer:
        return "its Python reducer"
    if hasattr(model, "buffer_hook"):
        return "its hook for buffers"
    if model._delay_all_reduce_params:
        return "its delayed parameters"
    if getattr(model, "_comm_hooks", None) and model.static_graph:
        return "a communication hook with a static graph"
    if hasattr(model._module_parameters[0], "_in_backward_optimizers"):
        return "its optimizer in the backward pass"
    return ""


def needs_ddps_reducer(model: DistributedDataParallel) -> str:
    """Names a feature in use that must see every gradient in DDP's buckets, if there is one."""
    has_hook = getattr(model, "_comm_hooks", None) or model._get_ddp_logging_data().get("comm_hook")
    return needs_native_ddp(model) or ("its communication hook" if has_hook else "")


def ignored_by_ddp(module: nn.Module) -> set[Tensor]:
    names = set(getattr(module, _IGNORED, ()))
    return {it for name, it in module.named_parameters(remove_duplicate=False) if name in names}


@contextmanager
def ignoring(module: nn.Module, parameters: list[Tensor]) -> Iterator[None]:
    """A DDP model that is made within it leaves these alone."""
    own = vars(module).get(_IGNORED)
    vars(module)[_IGNORED] = [*getattr(module, _IGNORED, ()), *_names_of(module, parameters)]
    try:
        yield
    finally:
        del vars(module)[_IGNORED]
        vars(module).update({} if own is None else {_IGNORED: own})


def rebuild_reducer(
    model: DistributedDataParallel, parameters: list[Tensor], is_ignored: bool
) -> None:
    """As unpickling does, without or again with these parameters. It makes no collective."""
    names, module = _names_of(model.module, parameters), model.module
    ignored = model.parameters_to_ignore = (
        model.parameters_to_ignore | names if is_ignored else model.parameters_to_ignore - names
    )
    model._module_parameters = [it for name, it in module.named_parameters() if name not in ignored]
    model._remove_autograd_hooks()
    del model.reducer, model.logger  # with the buckets
    reduced, are_sparse = model._build_params_for_reducer()
    names_by_index = model._build_debug_param_to_name_mapping(reduced)
    model._ddp_init_helper(reduced, are_sparse, names_by_index, model.static_graph)
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()


def _names_of(module: nn.Module, parameters: list[Tensor]) -> set[str]:
    """The reducer writes the name of the module's own parameter with a dot before it."""
    wanted = {*parameters}
    names = {name for name, it in module.named_parameters(remove_duplicate=False) if it in wanted}
    return names | {f".{name}" for name in names if "." not in name}


@not_compiled(recursive=False)
def forward_locally(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """DDP's forward pass, without making a collective or preparing one."""
    if model.device_ids:
        device = torch.device(model.device_type, model.device_ids[0])
        (args, *_), (kwargs, *_) = torch.distributed.utils._to_kwargs(args, kwargs, device, False)
    return model.module(*args, **kwargs)


def disarm_reducer(model: DistributedDataParallel) -> None:
    """A forward pass outside a step would have made it reduce in the next backward pass."""
    if hasattr(model, "reducer"):
        model.reducer._reset_state()


def ddp_kept_silent() -> AbstractContextManager[Any]:
    """DDP's own forward pass raises if it would communicate, now or in the backward pass."""
    return _SILENCE.applied()


def ddp_would_communicate(model: DistributedDataParallel) -> bool:
    """In its own forward pass, or in the backward pass that follows."""
    reduces = torch.is_grad_enabled() and model.require_backward_grad_sync
    return bool(reduces or needs_native_ddp(model) or model.will_sync_module_buffers())


def _forward_if_silent(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if ddp_would_communicate(model):
        raise Error("The function calls a DDP model that makes collectives of its own.")
    return forward_locally(model, *args, **kwargs)


_SILENCE = Patch(DistributedDataParallel, "forward", lambda _: _forward_if_silent)


def synced_buffers(model: DistributedDataParallel) -> list[Tensor]:
    """Those that it broadcasts."""
    syncs = getattr(model, "forward_sync_buffers", None)
    if not (model.broadcast_buffers if syncs is None else syncs):
        return []
    if not getattr(model, "modules_buffers", None):
        return []
    model._assign_modules_buffers()  # the module may have replaced some
    return list(model.modules_buffers)


def broadcast_like_ddp(model: DistributedDataParallel, tensors: list[Tensor]) -> None:
    if tensors:
        aliases = [tensor.data for tensor in tensors]  # whose versions autograd does not check
        model._distributed_broadcast_coalesced(aliases, model.broadcast_bucket_size)


class CommHook:
    """Passes finished gradients through DDP's own reducer, and so through the user's hook."""

    def __init__(self, model: DistributedDataParallel, parameters: list[Tensor]) -> None:
        self._model = model
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        self._is_built_in = bool(parameters and model._get_ddp_logging_data().get("comm_hook"))
        self._has_rebuilt = False

    @property
    def is_registered(self) -> bool:
        return self._is_built_in or bool(getattr(self._model, "_comm_hooks", None))

    def reduce(self, arrivals: Iterable[Tensor]) -> None:
        """DDP lays out its buckets by the order of `arrivals`, and hooks may depend on that."""
        reducer: Any = self._model.reducer
        parameters = [*dict.fromkeys([*arrivals, *self._indices])]
        searches = self._model.find_unused_parameters
        with torch.enable_grad():
            views = []
            if searches:  # it takes those that this graph does not reach for unused
                used = [parameter for parameter in parameters if parameter.grad is not None]
                parameters = used or parameters
                views = [parameter.view_as(parameter) for parameter in parameters]

            def mark_ready(_: Tensor) -> None:
                for parameter in parameters:
                    reducer._autograd_hook(self._indices[parameter])

            reducer.prepare_for_forward()
            reducer.prepare_for_backward(views)
            seed = torch.zeros((), device="cpu", requires_grad=True)
            seed.register_hook(mark_ready)  # the reducer finishes at the end of a backward pass
            seed.backward()
        if not self._has_rebuilt:
            self._has_rebuilt = True
            reducer._rebuild_buckets()
