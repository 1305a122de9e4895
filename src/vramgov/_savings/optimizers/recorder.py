"""Tells the core's `ParameterFlow` what a twin's step does, and keeps it from real tensors."""

import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import _core, _torch
from ..._batch.tree import map_tensors, tensors_in
from ..._trace.callers import find_caller
from ..._trace.calls import LONGEST_LITERAL, Refusal
from ..optimizer_state import parts_in
from .twin import Twin

_SHARED = _core.ParameterFlow.SHARED
_READS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero"}
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "data_ptr", "const_data_ptr"}
_MOST_READS = 4096  # a loop may never end on made-up answers


class StepRecorder(TorchFunctionMode):
    def __init__(self, twin: Twin, real: Container[int], answers: Mapping[int, float]) -> None:
        """`real` has the ids of the real parameters. When Python reads from the data of a stand-in
        whose index is in `answers`, it is told that number, or the opposite of the truth."""
        super().__init__()
        self.flow = _core.ParameterFlow()
        self.operators = 0
        self.has_compiled_code = False
        #: How values have left torch in a way that cannot be followed.
        self.export = ""
        #: The first one, since the step may catch it and go on.
        self.refusal: Refusal | None = None
        self._twin, self._real, self._answers = twin, real, answers
        self._reads = 0
        self._pins: list[object] = []
        self._entry: Any = None
        for index, parameter in enumerate(twin.parameters):
            for label, (key, tensor) in enumerate(self._tensors_of(index, parameter)):
                self.flow.own(self._storage(tensor), index, label, key != "step")
        self._gradients = [*map(self._storage, twin.gradients)]

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Refusal(reason)
        raise self.refusal

    @contextmanager
    def recording(self, due: list[int]) -> Iterator[None]:
        self.flow.begin_call(due)
        self._entry = sys._getframe(2)
        try:
            with _torch.BottomMode(self._dispatch), self:
                yield
        finally:
            self._entry = None

    def finish(self) -> list[Tensor]:
        """Returns all the tensors of the stand-ins."""
        found = []
        for index, parameter in enumerate(self._twin.parameters):
            tensors = [tensor for _, tensor in self._tensors_of(index, parameter) if tensor.numel()]
            plain = describe([self._twin.states[parameter], self._twin.gradients[index]])
            self.flow.finish(index, [*map(self._storage, tensors)], hash(plain))
            found += tensors
        return found

    def has_changed_gradients(self) -> bool:
        pairs = zip(self._twin.gradients, self._gradients, strict=True)
        return any(
            gradient is None or self._storage(gradient) != before or self.flow.was_written(before)
            for gradient, before in pairs
        )

    def is_from_parameters(self, value: Any) -> bool:
        return any(self.flow.owner_of(self._storage(it)) != _SHARED for it in parts_in(value))

    def _tensors_of(self, index: int, parameter: Tensor) -> Iterator[tuple[str, Tensor]]:
        own = [("", parameter), ("", self._twin.gradients[index])]
        for key, value in (*own, *self._twin.states[parameter].items()):
            yield from ((key, tensor) for tensor in parts_in(value))

    def _storage(self, tensor: Tensor) -> int:
        with _torch.without_function_modes():
            if not _torch.has_storage(tensor):
                self.refuse("it uses a tensor that is not dense")
            self._pins.append(_torch.pin_storage_id(tensor))
            return _torch.storage_id(tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors, name = tensors_in((args, kwargs)), getattr(func, "__name__", "")
        if any(id(tensor) in self._real for tensor in tensors):
            self.refuse("it reaches parameters other than through its param_groups")
        if name in _EXPORTS and (name.endswith("ptr") or self.is_from_parameters(tensors)):
            self.export = self.export or f"`{name}`{find_caller(self._entry)}"
        return func(*args, **kwargs or {})

    def _dispatch(
        self, schema: _torch.Schema, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if schema.is_view or schema.name.startswith(("prim::", "profiler::")):
            return schema.op(*args, **kwargs)
        self.operators += 1
        given = schema.bind(args, kwargs)
        if schema.name in _READS:
            return self._read(given, schema.op(*args, **kwargs))
        operators = [self._describe(schema, arguments) for arguments in _by_position(schema, given)]
        if any(map(self.flow.writes_outside, operators)):
            caller = find_caller(self._entry)
            self.refuse(f"`{schema.name}`{caller} writes to a tensor that is no parameter's")
        self.has_compiled_code = self.has_compiled_code or find_caller(self._entry).is_compiled
        result = schema.op(*args, **kwargs)
        made = [] if schema.returned else tensors_in(result)
        for position, operator in enumerate(operators):
            results = parts_in(made[position :: len(operators)])
            self.flow.apply(operator, [*map(self._storage, results)])
        return result

    def _describe(self, schema: _torch.Schema, given: dict[str, Any]) -> _core.StepOperator:
        if schema.name == "lift_fresh":
            values = given["self"].flatten()[:LONGEST_LITERAL].tolist()
            return _core.StepOperator(schema.name, hash(repr(values)), False, [])
        operands = [
            _core.StepOperand(self._storage(tensor), name, name in schema.written)
            for name in schema.tensors
            for tensor in parts_in(given[name])
        ]
        constants = id(schema.op), describe(given | {"generator": None})
        return _core.StepOperator(schema.name, hash(constants), schema.random, operands)

    def _read(self, given: dict[str, Any], value: Any) -> Any:
        owner = self.flow.read([*map(self._storage, parts_in(given))])
        if owner not in self._answers:
            return value
        self._reads += 1
        if self._reads > _MOST_READS:
            raise RuntimeError("The step does not end.")
        return not value if type(value) is bool else type(value)(self._answers[owner])


def describe(value: Any) -> str:
    """Its plain values, and the layouts of its tensors."""
    return repr(map_tensors(Tensor, _layout, value))


def _layout(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _by_position(schema: _torch.Schema, given: dict[str, Any]) -> list[dict[str, Any]]:
    """torch's foreach and fused operators keep the positions in their lists apart."""
    first = given[schema.arguments[0]] if schema.arguments else None
    if not (schema.name.startswith(("_foreach_", "_fused_")) and isinstance(first, list | tuple)):
        return [given]
    lists = [name for name, value in given.items() if isinstance(value, list | tuple) and value]
    return [given | {name: given[name][place] for name in lists} for place in range(len(first))]
