"""Records the operators that a function runs on a few samples, for the core to judge."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core, _torch
from .._batch.batch import Batch
from .._batch.tree import Tree
from .._engine.job import Job, read_loss
from .calls import LONGEST_LITERAL, Call, View, literals, tensors_in, view_of
from .describe import describe_call, describe_tensor, draws, epsilon
from .exits import Exits
from .neutral import forward_only, probing
from .recipe import Location, Refusal, caller
from .signature import Signature

_TORCH = Path(torch.__file__).parent
_NOT_THE_USERS = (f"{_TORCH}/", f"{Path(__file__).parents[1]}/")
# These read values only to raise an error about them.
_VALIDATORS = (f"{_TORCH}/distributions/", f"{_TORCH}/nn/functional.py")
# Generators start from this, so that one that the function seeds itself stands out.
_TELLTALE_SEED = 0x5EED_0F_7E57


@dataclass(frozen=True)
class Origin:
    """Where one of the core's operators came from."""

    call: int
    location: Location
    source: str  # for people
    compiled: bool


class Trace(_torch.DispatchMode):
    """Making one runs the function, and undoes all that it changed."""

    def __init__(
        self,
        job: Job,
        batch: Batch,
        level: float,
        *,
        shapes_only: bool = False,
        with_norms: bool = False,
        second_call: bool = False,
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.origins: list[Origin] = []
        self.returns: list[tuple[int, nn.Module, int]] = []  # after so many operators, nth return
        self.signature = Signature()
        self.exits = Exits()
        self.epsilon = 0.0
        self.has_compiled_code = False
        self.reseeds = False
        self.reads_its_attributes = False  # with `second_call`: tensors that the first call stored
        self.samples = batch.samples
        self._job = job
        self._shapes_only = shapes_only
        self._with_norms = with_norms
        self._operators: list[_core.Operator] = []
        self._made: set[int] = set()  # storages
        self._views: set[View] = set()
        self._stored: set[int] = set()
        self._written: dict[View, tuple[Tensor, Tensor]] = {}  # from outside, with what they held
        self._modules = set(job.rig.model.modules())
        self._returns_of: Counter[nn.Module] = Counter()
        self._outside_frames = sum(map(_torch.enters_compiled_code, _torch.frames()))

        job.enter("forward pass", batch.samples, batch.elements_per_sample)
        try:
            if second_call:
                with probing(level), forward_only():
                    job.forward(batch.tree, batch.tree.leaves)
                changes = job.rig.state.attributes.changes()
                self._stored = {
                    _torch.storage_id(one) for change in changes for one in tensors_in(change.value)
                }
            self._record(batch, level)
        finally:
            torch.clear_autocast_cache()
            for tensor, before in reversed(self._written.values()):
                _torch.copy_each([tensor], [before])
            job.undo()
        self.written = [tensor for tensor, _ in self._written.values()]
        self._written.clear()

    def for_core(self, with_attributes: bool = False) -> _core.Trace:
        trained = [_torch.storage_id(one) for one in self._job.rig.gradients.leaves()]
        kept = self._kept + (self.stored_in_attributes if with_attributes else [])
        return _core.Trace(self.samples, self._seeds, trained, self._operators, self._outputs, kept)

    def _record(self, batch: Batch, level: float) -> None:
        job, state = self._job, self._job.rig.state
        for generator in state.generators:
            generator.manual_seed(_TELLTALE_SEED)
        with ExitStack() as stack:
            stack.enter_context(nn.modules.module.register_module_forward_hook(self._on_return))
            if self._shapes_only:
                stack.enter_context(_torch.shapes_only())
            leaves = job.rig.place(batch.tree.leaves, copy=True)
            for i in batch.tensors:
                leaves[i] = leaves[i].contiguous()
            self.leaves = {view_of(leaves[i]): i for i in batch.tensors}
            self._made.update(view.storage for view in self.leaves)
            self._seeds = [describe_tensor(leaves[i]) for i in batch.tensors]
            for context in (probing(level), forward_only(), self):
                stack.enter_context(context)
            # Attention in evaluation mode runs other operators under any function mode.
            if all(one.training for one in self._modules if isinstance(one, nn.MultiheadAttention)):
                stack.enter_context(self.exits)
            self._depth = _torch.dispatch_depth()
            output = job.function(batch.tree.build(leaves))

        outputs, self.constants = output_leaves(read_loss(output) if job.training else output)[1:]
        self._outputs = list(map(describe_tensor, outputs))
        self.output_shapes = [tuple(one.shape) for one in outputs]
        self.output_dtypes = tuple(one.dtype for one in outputs)
        self._kept: list[_core.TensorView] = []
        self.stored_in_attributes: list[_core.TensorView] = []
        self.stored_numbers: dict[tuple[nn.Module, str], float] = {}
        for module, name, value, registered in state.attributes.changes():
            found = self._kept if registered else self.stored_in_attributes
            found += map(describe_tensor, tensors_in(value))
            if isinstance(value, (int, float)):
                self.stored_numbers[module, name] = value

    def _on_return(self, module: nn.Module, *_: object) -> None:
        if module in self._modules:
            if _torch.dispatch_depth() == self._depth and not self._in_compiled_code():
                self.returns.append((len(self.origins), module, self._returns_of[module]))
            self._returns_of[module] += 1

    def _in_compiled_code(self) -> bool:
        return sum(map(_torch.enters_compiled_code, _torch.frames())) > self._outside_frames

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_function_modes():
            return self._run(_torch.schema(func), args, kwargs or {})

    def _run(self, schema: _torch.Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if schema.name.startswith(("prim::", "profiler::")):
            return schema.op(*args, **kwargs)
        given = schema.bind(args, kwargs)
        self.signature.add(schema, args, kwargs)
        inputs = [
            (name, position, item)
            for name, value in given.items()
            for position, item in enumerate(value if type(value) in (list, tuple) else (value,))
            if isinstance(item, Tensor)
        ]
        for name, _, tensor in inputs:
            self._note_input(tensor, written=name in schema.written and not schema.is_view)
        if draws(schema, given):
            self._note_generator(given.get("generator"))
        arguments = {name: self._stand_in(schema, value) for name, value in given.items()}
        described = [
            _core.Argument(name, position, name in schema.written, describe_tensor(tensor))
            for name, position, tensor in inputs
        ]

        result = schema.op(*args, **kwargs)
        views = tuple(map(view_of, tensors_in(result)))
        self._views.update(views)
        # A fake view of a real tensor has a storage of its own.
        is_view = schema.is_view and all(
            one.storage == _torch.storage_id(inputs[0][2]) for one in views
        )
        location = caller(schema.op)
        if not is_view and (views or not location[1].co_filename.startswith(_VALIDATORS)):
            aliased = {_torch.storage_id(one) for name, _, one in inputs if name in schema.written}
            self._made.update({view.storage for view in views} - aliased)
            self._operators.append(
                describe_call(schema, given, described, result, self._with_norms)
            )
            compiled = self._in_compiled_code()
            self.has_compiled_code |= compiled
            self.origins.append(Origin(len(self.calls), location, _source(), compiled))
            floats = (one for one in tensors_in(result) if one.is_floating_point())
            self.epsilon = max([self.epsilon, *(epsilon(schema, one) for one in floats)])
        self.calls.append(Call(schema, arguments, views, literals(schema, given)))
        return result

    def _note_input(self, tensor: Tensor, written: bool) -> None:
        view = view_of(tensor)
        if view.storage in self._made:
            return
        self.reads_its_attributes |= view.storage in self._stored
        if view not in self._views and not tensor.is_leaf and not self._stored:
            raise Refusal(
                f"the function uses a tensor{_source()} that was computed from parameters outside "
                "it, and only one backward pass can go through that"
            )
        if written and not self._shapes_only and view not in self._written:
            self._written[view] = (tensor, tensor.clone())

    def _note_generator(self, generator: torch.Generator | None) -> None:
        state = self._job.rig.state
        if generator is None:
            self.reseeds |= state.generators[0].initial_seed() != _TELLTALE_SEED
        elif generator.initial_seed() != _TELLTALE_SEED:
            self.reseeds = True  # or it is new to us, which the next trace tells
            state.include_generator(generator)

    def _stand_in(self, schema: _torch.Schema, value: Any) -> Any:
        if type(value) in (list, tuple):
            return [self._stand_in(schema, item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if schema.name == "lift_fresh":
            return value.clone() if value.numel() <= LONGEST_LITERAL else view_of(value)
        return view_of(value) if _torch.storage_id(value) in self._made else value


def output_leaves(output: Any) -> tuple[Tree, list[Tensor], dict[str, Any]]:
    """Its tensors, and by name all else in it, which every piece must return alike."""
    tree = Tree(output, "output", into_objects=True)
    tensors = [leaf for leaf in tree.leaves if isinstance(leaf, Tensor)]
    rest = enumerate(tree.leaves)
    return (
        tree,
        tensors,
        {tree.name(i): repr(one) for i, one in rest if not isinstance(one, Tensor)},
    )


def require_same_constants(left: dict[str, Any], right: dict[str, Any]) -> None:
    for name in () if left == right else left | right:
        if left.get(name) != right.get(name):
            raise Refusal(
                f"the function's {name} is not a tensor, so pieces of it cannot be joined"
            )


def _source() -> str:
    for frame in _torch.frames():
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f" at {frame.f_code.co_filename}:{frame.f_lineno}"
    return ""
