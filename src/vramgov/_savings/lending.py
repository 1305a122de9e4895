"""Lets code compute with a composite weight whose parts are in host memory.

Looking the weight up gives one like it, made of copies on the device. While its own layer runs,
the attributes hold those copies instead, so that the layer can change its state as it always does.
Both end with the layer's call, so no snapshot of the model sees them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._batch.tree import tensors_in
from .._torch.layout import layout_of
from .copies import WeightCopies
from .forward import ForwardWrapper
from .parts import CompositeLayer, take_apart
from .saved import SavedParts
from .storage import is_weight_copy
from .weights import Weights


class Lender:
    def __init__(self, weights: Weights, copies: WeightCopies) -> None:
        self._weights, self._copies = weights, copies
        self._lent: set[Tensor] = set()  # weights whose attributes hold copies

    def substitute(self, weight: Any) -> Any:
        """For a module's table of parameters."""
        copies = self._copies
        if weight not in self._weights.composite:
            return copies.substitute(weight)
        if not copies.is_serving:
            return weight
        if weight in self._lent:
            if not self._weights.is_copied(weight):
                return weight
            twin = _torch.as_subclass(type(weight), copies.on_device(weight), vars(weight))
        else:
            sources = self._sources(self._weights.composite[weight])
            parts, build = take_apart(weight, lambda part: _torch.memory_id(part) in sources)
            if not parts:
                return weight
            twin = build([self._copy_of(part, sources) for part in parts])
        copies.writes.stands_for(weight, twin)
        return twin

    def call(self, layer: CompositeLayer, forward: Callable[[], Any]) -> Any:
        if not self._copies.is_serving or not (sources := self._sources(layer)):
            return forward()
        with nullcontext() if self._copies.users else self._copies.in_use():
            with self._lending(layer, sources):
                first_node = _torch.latest_node_order() + 1
                outputs = forward()
                contexts = _torch.function_contexts(tensors_in(outputs), first_node)
                for context in () if _torch.is_abstract_run() else contexts:
                    _save_weights_on(context)
            return outputs

    @contextmanager
    def _lending(self, layer: CompositeLayer, sources: dict[int, Tensor]) -> Iterator[None]:
        originals: dict[Tensor, Tensor] = {}  # by copy
        weights = {weight for weight in layer.weights if not _torch.is_wrapper(weight)} - self._lent
        try:
            for table, key, tensor in layer.places():
                if _torch.memory_id(tensor) in sources:
                    copy = self._copy_of(tensor, sources)
                    originals[copy], table[key] = tensor, copy
            self._lent |= weights
            yield
        finally:
            self._lent -= weights
            for table, key, tensor in layer.places() if originals else ():
                table[key] = originals.get(tensor, tensor)

    def _sources(self, layer: CompositeLayer) -> dict[int, Tensor]:
        """Its parts that a pass has copies of, by their memory."""
        parts = filter(self._weights.is_copied, self._weights.parts[layer])
        return {_torch.memory_id(part): part for part in parts}

    def _copy_of(self, tensor: Tensor, sources: dict[int, Tensor]) -> Tensor:
        """Of a part, or of an alias of one."""
        source = sources[_torch.memory_id(tensor)]
        copy: Tensor = self._copies.on_device(source)
        if source is tensor:
            return copy
        with _torch.unobserved():
            alias = copy.detach()  # it shares the version
            _torch.assign_data(alias, layout_of(tensor).over(copy))
        return alias


class LendingForward(ForwardWrapper):
    def __init__(self, lender: Lender, layer: CompositeLayer) -> None:
        super().__init__(layer.module)
        self._lender, self._layer = lender, layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_retired:
            return self._forward(*args, **kwargs)
        call = self._lender.call
        if torch.compiler.is_dynamo_compiling():
            call = torch.compiler.disable(call)
        return call(self._layer, lambda: self._forward(*args, **kwargs))


def _save_weights_on(context: Any) -> None:
    """An `autograd.Function` may keep weights as attributes of its context, where no hook would
    see them. They are saved as `save_for_backward` would, and are back for its `backward`."""
    pack, unpack = _torch.saved_tensor_hooks() or (lambda tensor: tensor,) * 2
    holding = {
        name: value for name, value in vars(context).items() if take_apart(value, is_weight_copy)[0]
    }
    if (saved := SavedParts.of(holding, pack)) is None:
        return
    names = [*holding]
    for name in names:
        delattr(context, name)

    @contextmanager
    def restored(context: Any) -> Iterator[None]:
        nonlocal saved
        if saved is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved weights have "
                "been freed. Specify retain_graph=True the first time."
            )
        vars(context).update(saved.unpack(unpack))
        try:
            yield
        finally:
            saved = saved if _torch.keeps_graph() else None
            for name in names:
                vars(context).pop(name, None)

    _torch.around_function_backward(context, restored)
