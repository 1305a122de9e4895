"""Runs a block so that its activations are made again in the backward pass, and nothing else is."""

import contextvars
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from .. import _core, _torch, dryrun
from .._memory.oom import is_out_of_memory
from .._state.attributes import (
    DEEPEST,
    MOST_ITEMS,
    PLAIN,
    Container,
    Contents,
    Snapshot,
    tensors_within,
)
from .._state.forward_state import ALWAYS_COPIED_BYTES, RandomState
from .effects import Effects
from .weights import uses_data

_ATTENTIONS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
)
_PRODUCTS = ("mm", "addmm", "convolution", *(f"_scaled_dot_product_{one}" for one in _ATTENTIONS))
_CHECKPOINT_OPTIONS = inspect.signature(checkpoint).parameters


class Call:
    """One call of a block, with the state from before it."""

    def __init__(
        self,
        block: nn.Module,
        forward: Any,
        args: Any,
        kwargs: dict[str, Any],
        around: Iterable[Container] = (),
    ) -> None:
        self._forward = forward
        self._context = contextvars.copy_context()
        self._modules = list(block.modules())
        self._count = len(args)
        self._names = list(kwargs)
        values = [*args, *kwargs.values()]
        self.inputs = [one for one in values if isinstance(one, Tensor)]
        # Inputs go through autograd, which may put them in the lower tier.
        self._others = [Tensor if isinstance(one, Tensor) else one for one in values]
        self.arguments_before = as_it_is(self._others)
        self.before = Contents(self._modules)
        for one in around:
            self.before.add(one)
        devices = {one.device.index for one in self.inputs if one.is_cuda}
        self._generators = [
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in devices),
            *self.before.generators,
            *(one for one in values if isinstance(one, torch.Generator)),
        ]
        self._random = RandomState(self._generators, foreign=False)
        with _torch.unobserved():
            self._buffers = [
                (table, name, one.clone())
                for table in map(_torch.buffer_table, self._modules)
                for name, one in table.items()
                if one is not None and one.nbytes <= ALWAYS_COPIED_BYTES
            ]

    def run(self, *inputs: Tensor) -> Any:
        """The first run gets the caller's own arguments, and later ones copies from before it."""
        others, self._others = self._others or as_it_is(self.arguments_before), []
        rest = iter(inputs)
        values = [next(rest) if one is Tensor else one for one in others]
        kwargs = dict(zip(self._names, values[self._count :], strict=True))
        return self._forward(*values[: self._count], **kwargs)

    def run_again(self, *inputs: Tensor) -> Any:
        return self._context.copy().run(self.run, *inputs)

    @contextmanager
    def as_before(self) -> Iterator[None]:
        """What the block changes meanwhile is thrown away."""
        now, random = Snapshot(self.before.containers), RandomState(self._generators, foreign=False)
        self.before.restore()
        self._random.restore()
        try:
            with _torch.unobserved():
                for table, name, buffer in self._buffers:
                    table[name] = buffer.clone()
            yield
        finally:
            now.restore()
            random.restore()

    def checkpointed(
        self, selective: bool, again: Callable[[], AbstractContextManager[Any]]
    ) -> Any:
        has_run = False

        def run(*inputs: Tensor) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return self.run(*inputs)
            with again(), self.as_before():
                return self.run_again(*inputs)

        options: dict[str, Any] = {}
        if selective:
            products = [getattr(torch.ops.aten, name).default for name in _PRODUCTS]
            options["context_fn"] = partial(create_selective_checkpoint_contexts, products)
            if "respect_saved_tensors_hooks" in _CHECKPOINT_OPTIONS:
                options["respect_saved_tensors_hooks"] = False  # the plan has them on the device
        inputs, self.inputs = self.inputs, []
        return checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False, **options)


def as_it_is(
    value: Any, leaf: type = Tensor, replace: Callable[[Any], Any] | None = None, depth: int = 0
) -> Any:
    """A copy that shares the tensors, or has what `replace` makes of each `leaf`. One of a
    key-value cache holds no later block's entries."""
    kind = type(value)
    if replace and isinstance(value, leaf):
        return replace(value)
    if kind in PLAIN or isinstance(value, Tensor | Enum) or callable(value) or depth > DEEPEST:
        return value
    inner = partial(as_it_is, leaf=leaf, replace=replace, depth=depth + 1)
    if kind in (list, tuple) and len(value) <= MOST_ITEMS:
        return kind(map(inner, value))
    if kind is dict and len(value) <= MOST_ITEMS:
        return {key: inner(one) for key, one in value.items()}
    if isinstance(value, ModuleType) or not getattr(value, "__dict__", None):
        return value
    twin = copy.copy(value)
    vars(twin).update(inner(vars(value)))
    return twin


class Rehearsal:
    """Runs a block a second time, to see whether recomputing it would change anything."""

    def __init__(self, block: nn.Module, call: Call, clock: Callable[[], float]) -> None:
        self._call = call
        self._clock = clock
        hooks = (hook for one in [*block.modules()][1:] for hook in _torch.forward_hooks(one))
        # The user's would be called twice.
        self._has_hooks = _torch.has_global_forward_hooks() or not all(
            str(getattr(hook, "func", hook).__module__).startswith("vramgov.") for hook in hooks
        )
        # Nothing would show a write through `.data` to a buffer that is too large to copy.
        self._may_write = any(one.nbytes > ALWAYS_COPIED_BYTES for one in block.buffers()) and any(
            uses_data(one, in_methods=True) for one in block.modules()
        )
        self._random = RandomState((), foreign=True)
        small = {id(one) for one in block.buffers() if one.nbytes <= ALWAYS_COPIED_BYTES}
        watched = [
            one
            for one in (
                *call.inputs,
                *call.before.tensors,
                *tensors_within(*call.arguments_before),
            )
            if id(one) not in small
        ]
        watched += block.parameters()
        self._versions = [(one, _torch.version(one)) for one in watched]
        self.effects = Effects(block, call.before, call.arguments_before)

    def after(self, outputs: Any) -> _core.Rehearsal | None:
        """Nothing if the block must not be recomputed."""
        has_written = any(_torch.version(one) != version for one, version in self._versions)
        if self._has_hooks or self._may_write or has_written or self._random.foreign_has_moved():
            return None
        if self.effects.mentions_data or self.effects.were_seen():
            return None
        if not self._call.inputs:  # which torch needs to find the device's generator
            return None
        products = _Products(self._clock)
        dropping = torch.autograd.graph.saved_tensors_hooks(
            lambda _: None, lambda _: torch.empty(0)
        )
        try:
            with self._call.as_before(), dropping, _torch.observer(products.dispatch, False):
                began = self._clock()
                again = self._call.run_again(*self._call.inputs)
                seconds = self._clock() - began
        except Exception as error:  # such as a block that cannot work on copies of its arguments
            if is_out_of_memory(error, refused=False):
                raise
            return None
        first, second = tensors_within(outputs), tensors_within(again)
        if len(first) != len(second) or not all(map(_agree, first, second)):
            return None
        return _core.Rehearsal(seconds, products.seconds, products.kept_bytes(), products.operators)


class _Products:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._bytes = 0
        self._is_written = False  # torch refuses to keep a result that is changed later
        self.seconds = 0.0
        self.operators = 0

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.operators += 1
        schema = _torch.schema(op)
        self._is_written |= bool(schema.written) and any(map(self._is_product, args[:1]))
        if schema.name not in _PRODUCTS:
            return op(*args, **kwargs)
        began = self._clock()
        result = op(*args, **kwargs)
        self.seconds += self._clock() - began
        for one in tensors_within(result):
            one.untyped_storage().vramgov_product = True  # type: ignore[attr-defined]
            self._bytes += one.nbytes
        return result

    @staticmethod
    def _is_product(value: Any) -> bool:
        is_plain = type(value) is Tensor and value.layout is torch.strided
        return is_plain and hasattr(value.untyped_storage(), "vramgov_product")

    def kept_bytes(self) -> int:
        return 0 if self._is_written else self._bytes


def _agree(first: Tensor, second: Tensor) -> bool:
    """Up to the order in which a card's kernels add."""
    if first.shape != second.shape or first.layout is not torch.strided:
        return False
    with _torch.unobserved():
        if dryrun.active() or torch.equal(first, second):
            return True
        if not (first.is_floating_point() and first.is_cuda):
            return False
        scale = torch.linalg.vector_norm(first, dtype=torch.float32 if first.itemsize < 4 else None)
        error = torch.linalg.vector_norm(first - second, dtype=scale.dtype)
        return bool(error <= 8 * torch.finfo(first.dtype).eps * scale)
