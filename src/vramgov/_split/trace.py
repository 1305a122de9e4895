"""Records the operators that a function runs on a few samples, for the core to judge."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core, _torch
from .._batch import Batch, to_device
from .._job import Job, read_loss
from .._tree import Tree
from .calls import Call, View, literals, numbers, tensors_in, view_of
from .neutral import forward_only, probing
from .recipe import Location, Refusal, caller
from .signature import Signature

_SHAPE_OPTIONS = {"size", "stride", "repeats", "N", "dtype", "layout", "memory_format"}
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]) + "/")
_TF32_EPSILON = 2.0**-10


@dataclass(frozen=True)
class Origin:
    """Where one of the core's operators came from."""

    call: int
    location: Location
    source: str  # for people
    compiled: bool


class Trace(_torch.DispatchMode):
    def __init__(self, job: Job, batch: Batch, level: float, shapes_only: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.origins: list[Origin] = []
        self.returns: list[tuple[int, nn.Module, int]] = []  # after so many operators, nth return
        self.signature = Signature()
        self.epsilon = 0.0
        self.has_compiled_code = False
        self._job = job
        self._operators: list[_core.Operator] = []
        self._made: set[int] = set()  # storages
        self._written: dict[View, tuple[Tensor, Tensor]] = {}  # from outside, with what they held
        self._undoing = not shapes_only
        self._modules = set(job.rig.model.modules())
        self._returns_of: Counter[nn.Module] = Counter()
        self._record(batch, level, shapes_only)

    def _record(self, batch: Batch, level: float, shapes_only: bool) -> None:
        job, state = self._job, self._job.rig.state
        job.enter("forward pass", batch.samples, batch.elements_per_sample)
        buffers = state.buffers()
        self._outside_frames = sum(map(_torch.enters_compiled_code, _torch.frames()))
        hook = nn.modules.module.register_module_forward_hook(self._module_returned)
        try:
            with _torch.shapes_only(job.rig.model) if shapes_only else nullcontext():
                leaves = to_device(batch.tree.leaves, job.rig.device, copy=True)
                for i in batch.tensors:
                    leaves[i] = leaves[i].contiguous()
                self.leaves = {view_of(leaves[i]): i for i in batch.tensors}
                self._made.update(view.storage for view in self.leaves)
                seeds = [_describe(leaves[i]) for i in batch.tensors]
                with probing(level), forward_only(), self:
                    self._depth = _torch.dispatch_depth()
                    output = job.function(batch.tree.build(leaves))
                kept = [
                    _describe(new)
                    for new, old in zip(state.buffers(), buffers, strict=True)
                    if new is not old and new is not None
                ]
            outputs = returned_tensors(
                Tree(read_loss(output) if job.training else output, "output")
            )
        finally:
            hook.remove()
            torch.clear_autocast_cache()
            for tensor, before in reversed(self._written.values()):
                _torch.copy_each([tensor], [before])
            job.undo()
        self.written = [tensor for tensor, _ in self._written.values()]
        self._written.clear()
        self.output_shapes = [tuple(one.shape) for one in outputs]
        self.output_dtypes = tuple(one.dtype for one in outputs)
        self.plain = _core.Trace(
            batch.samples,
            seeds,
            [_torch.storage_id(one) for one in job.rig.gradients.trained],
            self._operators,
            list(map(_describe, outputs)),
            kept,
        )

    def _module_returned(self, module: nn.Module, *_: object) -> None:
        if module in self._modules:
            if _torch.dispatch_depth() == self._depth and not self._in_compiled_code():
                self.returns.append((len(self.origins), module, self._returns_of[module]))
            self._returns_of[module] += 1

    def _in_compiled_code(self) -> bool:
        return sum(map(_torch.enters_compiled_code, _torch.frames())) > self._outside_frames

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = _torch.schema(func), kwargs or {}
        if schema.name.startswith(("prim::", "profiler::")):
            return func(*args, **kwargs)
        given = schema.bind(args, kwargs)
        self.signature.add(schema, args, kwargs)
        self._job.rig.state.include((), [given.get("generator")])
        inputs = [
            (name, position, item)
            for name, value in given.items()
            for position, item in enumerate(value if type(value) in (list, tuple) else (value,))
            if isinstance(item, Tensor)
        ]
        for name, _, tensor in inputs:
            view = view_of(tensor)
            is_outside = name in schema.written and view.storage not in self._made
            if is_outside and self._undoing and not schema.is_view and view not in self._written:
                self._written[view] = (tensor, tensor.clone())
        arguments = {name: self._stand_in(schema, value) for name, value in given.items()}
        described = [
            _core.Argument(name, position, name in schema.written, _describe(tensor))
            for name, position, tensor in inputs
        ]

        result = func(*args, **kwargs)
        outputs = list(tensors_in(result))
        views = tuple(map(view_of, outputs))
        # A fake view of a real tensor has a storage of its own.
        if not schema.is_view or any(
            one.storage != _torch.storage_id(inputs[0][2]) for one in views
        ):
            aliased = {_torch.storage_id(one) for name, _, one in inputs if name in schema.written}
            self._made.update({view.storage for view in views} - aliased)
            self._add_operator(schema, given, described, outputs, result)
        self.calls.append(Call(schema, arguments, views, literals(schema, given)))
        return result

    def _stand_in(self, schema: _torch.Schema, value: Any) -> Any:
        if type(value) in (list, tuple):
            return [self._stand_in(schema, item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if schema.name == "lift_fresh":
            return value.clone() if value.numel() <= 1024 else view_of(value)
        return view_of(value) if _torch.storage_id(value) in self._made else value

    def _add_operator(
        self,
        schema: _torch.Schema,
        given: dict[str, Any],
        inputs: list[_core.Argument],
        outputs: list[Tensor],
        result: Any,
    ) -> None:
        options = {
            name: _integers(given[name])
            for name in schema.options
            if name not in _SHAPE_OPTIONS and given[name] is not None
        }
        scalars = [float(result)] if type(result) in (int, float) else numbers(schema, given)
        self._operators.append(
            _core.Operator(
                schema.name,
                schema.pointwise,
                schema.random,
                torch.is_grad_enabled(),
                _counts_up(schema, given),
                [] if schema.name == "lift_fresh" else inputs,
                list(map(_describe, outputs)),
                options,
                scalars,
            )
        )
        compiled = self._in_compiled_code()
        self.has_compiled_code |= compiled
        self.origins.append(Origin(len(self.calls), caller(schema.op), _source(), compiled))
        for one in outputs:
            if one.is_floating_point():
                self.epsilon = max(self.epsilon, _epsilon(schema, one))


def returned_tensors(tree: Tree) -> list[Tensor]:
    for i, leaf in enumerate(tree.leaves):
        if not (leaf is None or isinstance(leaf, (Tensor, str))):
            raise Refusal(
                f"the function's {tree.name(i)} is a {type(leaf).__name__}, and only tensors can "
                "be joined from pieces"
            )
    return [leaf for leaf in tree.leaves if isinstance(leaf, Tensor)]


def _describe(tensor: Tensor) -> _core.TensorView:
    number = _core.Number.INTEGER
    if tensor.is_floating_point() or tensor.is_complex():
        number = _core.Number.FLOATING
    elif tensor.dtype == torch.bool:
        number = _core.Number.BOOL
    return _core.TensorView(*view_of(tensor)[:4], tensor.itemsize, number, tensor.requires_grad)


def _counts_up(schema: _torch.Schema, given: dict[str, Any]) -> bool:
    if schema.name == "arange":
        return bool(given.get("start", 0) == 0 and given.get("step", 1) == 1)
    tensor = given.get("self")
    if schema.name != "lift_fresh" or type(tensor) is not Tensor or tensor.dtype != torch.int64:
        return False
    return tensor.ndim == 1 and tensor.tolist() == list(range(len(tensor)))


def _integers(option: Any) -> list[int]:
    if isinstance(option, (list, tuple)):
        return list(map(int, option))
    return [hash(option) if isinstance(option, str) else int(option)]


def _epsilon(schema: _torch.Schema, output: Tensor) -> float:
    if output.is_cuda and output.dtype == torch.float32 and _may_use_tf32(schema.name):
        return _TF32_EPSILON
    return float(torch.finfo(output.dtype).eps) if output.itemsize > 1 else 0.125


def _may_use_tf32(name: str) -> bool:
    if name.endswith("mm"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return "convolution" in name or "rnn" in name


def _source() -> str:
    frames = (
        one for one in _torch.frames() if not one.f_code.co_filename.startswith(_NOT_THE_USERS)
    )
    frame = next(frames, None)
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
