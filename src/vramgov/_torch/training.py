"""Autograd and optimizers."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from .modes import unobserved

_HOOKS, _LATE_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def forget_unscaling(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
    if scaler.is_enabled():
        scaler._per_optimizer_states.pop(id(optimizer), None)


@contextmanager
def suspended_hooks(parameters: list[Tensor]) -> Iterator[None]:
    tables = [*filter(None, map(_HOOKS, parameters)), *filter(None, map(_LATE_HOOKS, parameters))]
    hooks = list(map(dict, tables))
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, entries in zip(tables, hooks, strict=True):
            table.update(entries)


@torch.no_grad()
def run_gradient_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    for hook in list((_HOOKS(parameter) or {}).values()):
        result = hook(gradient)
        gradient = gradient if result is None else result
    return gradient


@torch.no_grad()
def run_accumulation_hooks(parameter: Tensor) -> None:
    for hook in list((_LATE_HOOKS(parameter) or {}).values()):
        hook(parameter)


def skip_hooks_of(accumulator: Any, parameter: Tensor) -> None:
    """The node is about to run without a gradient, and would call the parameter's hooks."""
    suspension = ExitStack()
    suspension.enter_context(suspended_hooks([parameter]))
    suspension.enter_context(accumulator.register_hook(lambda *_: suspension.close()))


def weighted_backward(loss: Tensor, weight: float | Tensor, with_threads: bool) -> None:
    """`(loss * weight).backward()`, with two kernels less.

    While all is on one device, a thread for the GPU only costs two wake-ups and a cuBLAS workspace.
    """
    had_threads = torch._C._is_multithreading_enabled()
    torch._C._set_multithreading_enabled(had_threads and with_threads)
    try:
        is_plain = type(loss) is Tensor and not torch.overrides.has_torch_function((loss,))
        if not isinstance(weight, Tensor) and weight == 1:
            loss.backward()
        elif isinstance(weight, Tensor) or not (is_plain and loss.is_floating_point()):
            (loss * weight).backward()
        else:
            seeds = (torch.full_like(loss, weight),)
            torch.autograd._engine_run_backward(  # type: ignore[attr-defined]
                (loss,), seeds, False, False, (), allow_unreachable=True, accumulate_grad=True
            )
    finally:
        torch._C._set_multithreading_enabled(had_threads)


def release_last_backward(device: torch.device) -> None:
    """Frees what autograd still holds of passes that have returned or raised.

    A failed pass leaves its ready tasks, with their gradients, in this thread's queue until the
    next pass. And a GPU's thread drops a pass only after the caller has gone on. So passes of no
    memory go through both queues. The first on a GPU may overtake the tasks that wait there.
    """
    run = torch.autograd.Variable._execution_engine.run_backward
    places = [torch.device("cpu"), device, device] if device.type == "cuda" else [device]
    # After a device fault this fails too, and the fault's own error says more.
    with suppress(RuntimeError), outside_transforms(), torch.inference_mode(False), unobserved():
        for place in places:
            empty = (torch.empty(0, device=place, requires_grad=True),)
            run(empty, empty, False, False, empty, allow_unreachable=True, accumulate_grad=False)


def backward_pass_id() -> int:
    return int(torch._C._current_graph_task_id())


def in_backward() -> bool:
    return backward_pass_id() != -1


def in_autograd_function() -> bool:
    """In the forward pass of one, such as a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_forward_gradients() -> bool:
    """Whether tensors may carry tangents, which `detach` drops."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def saved_tensor_hooks() -> Any:
    """The innermost pair that packs and unpacks what autograd saves, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saving_hook() -> Any:
    return (hooks := saved_tensor_hooks()) and hooks[0]


def home_of_saving_hook() -> str:
    """The name of the module that it is written in; empty without a hook."""
    hook = saving_hook()
    while isinstance(hook, functools.partial):
        hook = hook.func
    return "" if hook is None else str(getattr(hook, "__module__", "builtins"))


def has_users_saving_hook() -> bool:
    return home_of_saving_hook().partition(".")[0] not in ("", "torch", "vramgov")


def is_transformed() -> bool:
    """Whether the code runs under `torch.func`, or is being traced or exported."""
    return (
        torch._C._functorch.maybe_current_level() is not None
        or not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        or torch._C._get_tracing_state() is not None
        or torch.compiler.is_exporting()
    )


def outside_transforms() -> AbstractContextManager[Any]:
    """Hides those of `torch.func`."""
    if torch._C._functorch.maybe_current_level() is None:
        return nullcontext()
    return temporarily_clear_interpreter_stack()


def after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


@contextmanager
def without_step_hooks(kind: type[torch.optim.Optimizer]) -> Iterator[None]:
    """Also in the step of a base class, which has hooks once that has had an instance."""
    hooked = _hooked_steps(kind)
    try:
        for base, step in hooked.items():
            base.step = step.__wrapped__
        yield
    finally:
        for base, step in hooked.items():
            base.step = step


def repeated_step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Those that `super().step()` would run again."""
    if len(_hooked_steps(type(optimizer))) < 2:
        return []
    module = sys.modules["torch.optim.optimizer"]
    tables = (
        *(optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks),
        *(module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks),
    )
    return [hook for table in tables for hook in table.values()]


def _hooked_steps(kind: type[torch.optim.Optimizer]) -> dict[Any, Any]:
    steps = {base: vars(base).get("step") for base in kind.__mro__}
    return {base: step for base, step in steps.items() if hasattr(step, "hooked")}


def compiles() -> bool:
    """Whether `torch.compile` is in effect."""
    is_off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return not is_off and torch._dynamo.eval_frame._stance.stance != "force_eager"


def make_step_hooks_innermost(before: Any, after: Any) -> None:
    before.hooks_dict_ref().move_to_end(before.id)
    after.hooks_dict_ref().move_to_end(after.id, last=False)


def keeps_graph() -> bool:
    """Whether the backward pass under way has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def gradient_hook_table(tensor: Tensor) -> dict[int, Any]:
    return _HOOKS(tensor) or {}


def gradient_hooks(parameters: list[Tensor]) -> list[Any]:
    tables = filter(None, (*map(_HOOKS, parameters), *map(_LATE_HOOKS, parameters)))
    return [hook for table in tables for hook in table.values()]
