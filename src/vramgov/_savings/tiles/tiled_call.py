"""A module's call in tiles, which the backward pass runs again from the state that it had."""

import contextvars
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _core, _torch
from ..._batch.tree import Tree
from ..._trace.callers import find_caller
from ..copies import WeightCopies
from ..operands import DataLog, Operands
from ..recompute import context_as_it_is
from .call import ModuleCall
from .proof import Answers, Proof
from .run import TileFunction, run_in_tiles
from .tracing import results_of


class TiledCall(TileFunction):
    """Its tensors are the call's inputs, and then the weights that it uses."""

    def __init__(
        self,
        call: ModuleCall,
        proof: Proof,
        copies: WeightCopies,
        scope: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """The tiles run within `scope`."""
        self._call, self._proof, self._copies, self._scope = call, proof, copies, scope
        weights = [*call.weights]
        self._weights = [weights[place] for place in proof.used_weights]
        self._context = context_as_it_is(contextvars.copy_context())
        self._operands: Operands | None = None
        self._result: tuple[Tree, list[int | None]] | None = None
        self._earlier_values: dict[int, Tensor] = {}
        self._is_first_tile, self._is_recomputing = True, False

    def run(self, data_log: DataLog, overwritten: set[int], may_copy: bool) -> Any:
        """The program may write to an input that the module itself would not have saved. The
        profiled step notes those in `overwritten`, and later ones `may_copy` them."""
        call, tiling = self._call, self._proof.tiling
        places = (call.weights[weight][0] for weight in self._weights)
        tensors, call.inputs = [*call.inputs, *(table[name] for table, name in places)], []
        if may_copy and torch.is_grad_enabled():
            tensors = [it.clone() if at in overwritten else it for at, it in enumerate(tensors)]
        tiling = tiling._replace(input_axes=[*tiling.input_axes, *[None] * len(self._weights)])
        with self._scope():
            outputs = run_in_tiles(self, tensors, tiling)
        if any(output.requires_grad for output in outputs):
            others = (tensor for tensor in call.before.uncopied() if tensor not in call.weights)
            self._operands = Operands(data_log, others)
            store = None if _torch.in_backward() else self._copies.store()
            for index, tensor in enumerate(tensors) if store else ():
                note = partial(_keep_earlier, weakref.ref(self), overwritten, index)
                if index not in self._proof.saved:
                    store.watch_writes(tensor, note)  # type: ignore[union-attr]
        assert self._result is not None
        tree, result_places = self._result
        leaves = zip(tree.leaves, result_places, strict=True)
        return tree.build([leaf if place is None else outputs[place] for leaf, place in leaves])

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        call, inputs = self._call, len(tensors) - len(self._weights)
        if self._proof.changes and not self._is_first_tile:
            call.before.restore(generators=False)
        self._is_first_tile = False
        args, kwargs = call.arguments(tensors[:inputs])
        with (
            call.settings.applied() if self._is_recomputing else nullcontext(),
            call.autocast.applied(),
            call.standing_in(dict(zip(self._weights, tensors[inputs:], strict=True))),
            _reading(self._proof.answers, type(call.module).__name__),
        ):
            if self._is_recomputing:
                returned = context_as_it_is(self._context).run(call.forward, *args, **kwargs)
            else:
                returned = call.forward(*args, **kwargs)
        tree, outputs, places = results_of(returned)
        if not self._is_recomputing:
            tree.replace([None if isinstance(leaf, Tensor) else leaf for leaf in tree.leaves])
            self._result = tree, places
        return outputs

    @contextmanager
    def again(self) -> Iterator[None]:
        call = self._call
        for tensor in self._operands.written() if self._operands else ():
            raise _core.Error(
                f"A {type(call.module).__name__} had to run in tiles for lack of memory, but "
                f"{call.before.place_of(tensor)} has changed in place since the forward pass."
            )
        self._is_first_tile = self._is_recomputing = True
        with call.before.rewound(), self._copies.in_use(), self._scope():
            yield

    def saved_input(self, index: int, unpack: Callable[[], Tensor]) -> Tensor:
        return self._earlier_values[index] if index in self._earlier_values else unpack()

    def keep_earlier(self, index: int, values: Tensor) -> None:
        self._earlier_values[index] = values


def _keep_earlier(
    reference: "weakref.ref[TiledCall]", overwritten: set[int], index: int, values: Tensor
) -> None:
    if (call := reference()) is not None:
        overwritten.add(index)
        call.keep_earlier(index, values)


@contextmanager
def _reading(answers: Answers, name: str) -> Iterator[None]:
    """Python reads what it would have read from the whole call, and so takes the same branches."""
    waiting: dict[Hashable, deque[Any]] = defaultdict(deque)
    for place, value in answers:
        waiting[place].append(value)
    operators = {place[0] for place in waiting}  # type: ignore[index]

    def dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if id(op) in operators and (values := waiting.get((id(op), find_caller(None).place))):
            return values.popleft()
        return op(*args, **kwargs)

    with ExitStack() as stack:
        if answers:
            stack.enter_context(_torch.observer(dispatch))
        yield
    if any(waiting.values()):
        raise _core.Error(f"A tile of a {name} has not read the values that its trace did.")
