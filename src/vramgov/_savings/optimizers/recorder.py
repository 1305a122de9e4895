"""Tells the core's `ParameterFlow` what a twin's step does, and keeps it from real tensors.

An operator on a tensor without values does not run. Python gets no number from such a tensor:
`item()` gives a tensor, whose uses are operators again, and `Branches` says what is true.
"""

import math
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import _core, _torch
from ..._batch.tree import map_tensors, tensors_in
from ..._torch import HollowTensor
from ..._trace.callers import find_caller
from ..._trace.calls import LONGEST_LITERAL, Refusal
from ..optimizer_state import parts_in
from .branches import Branches
from .frames import call_untraced
from .hollow import hollow_result, layouts_in, result_views
from .twin import BLANK_STORAGE, Twin

_SHARED = _core.ParameterFlow.SHARED
_NEVER_DUE = _SHARED - 1
_QUESTIONS = {"__bool__", "is_nonzero", "equal", "allclose"}
_READS = {"_local_scalar_dense", *_QUESTIONS}
_POINTERS = {"data_ptr", "const_data_ptr", "untyped_storage"}
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "apply_", "map_", *_POINTERS}
_MOST_COMPUTED_ELEMENTS = 256


class StepRecorder(TorchFunctionMode):
    def __init__(self, twin: Twin, real: Container[int], branches: Branches) -> None:
        """`real` has the ids of the real parameters."""
        super().__init__()
        self.flow = _core.ParameterFlow()
        self.operators = 0
        self.has_compiled_code = False
        #: The first one, since the step may catch it and go on.
        self.refusal: Refusal | None = None
        #: Is given the step's caller when a parameter's data is first used in a call.
        self.on_turn: Callable[[Any], None] | None = None
        self._twin, self._real, self._branches = twin, real, branches
        self._pins: dict[int, object] = {}
        self._overwritten: set[int] = set()  # real storages, by operators that have not run
        self._function = ""
        self._scalars: list[Tensor] = []  # which that function has read, as for `alpha=`
        self._turns = 0
        self._entry: Any = None
        self.flow.own(BLANK_STORAGE, _NEVER_DUE, 0, True)
        for index, parameter in enumerate(twin.parameters):
            for label, (key, tensor) in enumerate(self._tensors_of(index, parameter)):
                if id(tensor) not in twin.shared:
                    self.flow.own(self.storage(tensor), index, label, key != "step")
        self._gradients = [*map(self.storage, twin.gradients)]

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Refusal(reason)
        raise self.refusal

    @contextmanager
    def recording(self, due: list[int]) -> Iterator[None]:
        self.flow.begin_call(due)
        self._entry, self._turns = sys._getframe(2), 0
        try:
            with _torch.BottomMode(self._dispatch), self:
                yield
        finally:
            self._entry = None

    def finish(self) -> None:
        for index, parameter in enumerate(self._twin.parameters):
            tensors = [tensor for _, tensor in self._tensors_of(index, parameter) if tensor.numel()]
            plain = describe([self._twin.states[parameter], self._twin.gradients[index]])
            self.flow.finish(index, [*map(self.storage, tensors)], hash(plain))

    def has_changed_gradients(self) -> bool:
        pairs = zip(self._twin.gradients, self._gradients, strict=True)
        return any(
            gradient is None or self.storage(gradient) != before or self.flow.was_written(before)
            for gradient, before in pairs
        )

    def is_from_parameters(self, value: Any) -> bool:
        return any(self.flow.owner_of(self.storage(it)) != _SHARED for it in parts_in(value))

    def storage(self, tensor: Tensor) -> int:
        if isinstance(tensor, HollowTensor):
            return tensor.stands_for.storage
        with _torch.without_function_modes():
            if not _torch.has_storage(tensor):
                self.refuse("it uses a tensor that is not dense")
            if (storage := _torch.storage_id(tensor)) not in self._pins:
                self._pins[storage] = _torch.pin_storage_id(tensor)
            return storage

    def _tensors_of(self, index: int, parameter: Tensor) -> Iterator[tuple[str, Tensor]]:
        own = [("", parameter), ("", self._twin.gradients[index])]
        for key, value in (*own, *self._twin.states[parameter].items()):
            yield from ((key, tensor) for tensor in parts_in(value))

    def _lacks_values(self, tensors: list[Tensor]) -> bool:
        return any(
            isinstance(it, HollowTensor) or self.storage(it) in self._overwritten for it in tensors
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_untraced(self._call, func, args, kwargs or {})

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        tensors = args if name == "__get__" else tensors_in((*args, *kwargs.values()))
        if any(id(tensor) in self._real for tensor in tensors):
            self.refuse("it reaches parameters other than through its param_groups")
        if name == "__get__":
            return func(*args)
        if self._twin.is_hollow and name in _EXPORTS:
            if name in _POINTERS or self._lacks_values(parts_in(tensors)):
                self._refuse_export(name)
        elif (name in _QUESTIONS or name == "item") and self._lacks_values(parts_in(tensors)):
            if name != "item" or tensors[0].dtype is torch.bool:
                return self._answer(parts_in(tensors))
            kind = torch.float64 if tensors[0].is_floating_point() else torch.int64
            return tensors[0].reshape(()).to("cpu", kind, copy=True)
        self._function = name
        try:
            result = func(*args, **kwargs)
        finally:
            self._function = ""
        if self._scalars:
            self._refuse_export(name)
        if func == _torch.DATA_DESCRIPTOR.__set__ and isinstance(args[0], HollowTensor):
            args[0].stands_for = args[1].stands_for
        return result

    def _refuse_export(self, name: str) -> NoReturn:
        self.refuse(f"`{name}`{find_caller(self._entry)} takes values outside torch")

    def _answer(self, tensors: list[Tensor]) -> bool:
        owner = self.flow.read([*map(self.storage, tensors)])
        if owner == _SHARED:
            self.refuse(f"it branches{find_caller(self._entry)} on a draw or a tensor of its own")
        self._note_turn()
        try:
            return self._branches.answer(owner)
        except Refusal as refusal:
            self.refuse(str(refusal))

    def _note_turn(self) -> None:
        if self.on_turn and self._turns != self.flow.turns:
            self._turns = self.flow.turns
            try:
                self.on_turn(self._entry)
            except Refusal as refusal:
                self.refuse(str(refusal))

    def _dispatch(
        self, schema: _torch.Schema, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if schema.name.startswith(("prim::", "profiler::")):
            return schema.op(*args, **kwargs)
        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        tensors = tensors_in((*args, *kwargs.values()))
        wrapper = next(filter(_torch.is_wrapper, tensors), None)
        parts = tensors if wrapper is None else parts_in(tensors)
        if schema.is_view and not any(isinstance(it, HollowTensor) for it in parts):
            return schema.op(*args, **kwargs)
        lacks_values = self._lacks_values(parts)
        if lacks_values and wrapper is not None and not schema.written:
            with _torch.BottomMode(self._dispatch):  # only its class knows what it returns
                return _torch.dispatch_to(wrapper, schema, args, kwargs)
        if schema.is_view:
            return hollow_result(schema, given)
        self.operators += 1
        if schema.name in _READS:
            return self._read_scalar(parts[0]) if lacks_values else schema.op(*args, **kwargs)
        lacks_values = lacks_values or bool(self._scalars) or self._is_left_out(schema, given)
        operators = [self._describe(schema, arguments) for arguments in _by_position(schema, given)]
        if _takes_scalars(schema):
            self._scalars.clear()
        if any(map(self.flow.writes_outside, operators)):
            caller = find_caller(self._entry)
            self.refuse(f"`{schema.name}`{caller} writes to a tensor that is no parameter's")
        if lacks_values:
            result = hollow_result(schema, given)
            for name in schema.written:
                self._overwritten.update(map(self.storage, _parts(given.get(name))))
        else:
            result = schema.op(*args, **kwargs)
        if not (self._twin.is_hollow or self.has_compiled_code):
            self.has_compiled_code = find_caller(self._entry).is_compiled
        made = [] if schema.returned else tensors_in(result)
        for position, operator in enumerate(operators):
            results = [part for it in made[position :: len(operators)] for part in _parts(it)]
            self.flow.apply(operator, [*map(self.storage, results)])
        self._note_turn()
        return result

    def _is_left_out(self, schema: _torch.Schema, given: dict[str, Any]) -> bool:
        """Though its operands have values: it would draw, or take memory."""
        if not self._twin.is_hollow or schema.random:
            return self._twin.is_hollow
        if schema.pointwise or schema.written or schema.name == "lift_fresh":
            return False
        view = result_views(schema, given)
        return type(view) is _torch.View and math.prod(view.sizes) > _MOST_COMPUTED_ELEMENTS

    def _read_scalar(self, tensor: Tensor) -> float:
        """For an argument of the next operator. An integer could be a size."""
        if not (self._function and tensor.is_floating_point()):
            self._refuse_export(self._function or "item")
        self._scalars.append(tensor)
        return 1.0

    def _describe(self, schema: _torch.Schema, given: dict[str, Any]) -> _core.StepOperator:
        if schema.name == "lift_fresh":
            values = given["self"].flatten()[:LONGEST_LITERAL].tolist()
            return _core.StepOperator(schema.name, hash(repr(values)), False, [])
        operands = [
            _core.StepOperand(self.storage(tensor), name, name in schema.written)
            for name in schema.tensors
            for tensor in _parts(given.get(name))
        ]
        operands += [_core.StepOperand(self.storage(it), "", False) for it in self._scalars]
        constants = id(schema.op), *given, repr(layouts_in([*given.values()]))
        return _core.StepOperator(schema.name, hash(constants), schema.random, operands)


def describe(value: Any) -> str:
    """Its plain values, and the layouts of its tensors."""
    return repr(map_tensors(Tensor, layouts_in, value))


def _parts(value: Any) -> list[Tensor]:
    return [value] if type(value) is HollowTensor else parts_in(value)


def _takes_scalars(schema: _torch.Schema) -> bool:
    """No size of its result depends on them."""
    return bool(schema.pointwise or schema.written or schema.name.startswith(("_foreach_", "full")))


def _by_position(schema: _torch.Schema, given: dict[str, Any]) -> list[dict[str, Any]]:
    """torch's foreach and fused operators keep the positions in their lists apart."""
    first = next(iter(given.values()), None)
    if not (schema.name.startswith(("_foreach_", "_fused_")) and isinstance(first, list | tuple)):
        return [given]
    lists = [name for name, value in given.items() if isinstance(value, list | tuple) and value]
    return [given | {name: given[name][place] for name in lists} for place in range(len(first))]
