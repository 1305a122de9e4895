"""Runs a module's call without values, and leaves nothing behind."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ... import _core, _torch
from ..._batch.tree import Tree
from ..._memory.oom import is_device_fault, release_frames
from ..._trace.abstract import AbstractRecorder
from ..._trace.api_watcher import ApiWatcher
from ..._trace.calls import Refusal, as_view, view_of
from ..._trace.trace import Trace
from .call import ModuleCall


@dataclass
class CallTrace:
    trace: Trace = field(default_factory=lambda: Trace(0))
    weights: dict[int, int] = field(default_factory=dict)  # places in the call's, by storage
    saved: list[int] = field(default_factory=list)  # storages
    input_count: int = 0
    obstacle: str = ""  # to running it in tiles, along any dimension
    is_complete: bool = False

    def saved_tensors(self) -> set[int]:
        """Those that it saves for its backward pass, among its inputs and then its used weights."""
        saved, inputs = set(self.saved), self.trace.leaves
        weights = {place for storage, place in self.weights.items() if storage in saved}
        used = enumerate(self.used_weights(), start=self.input_count)
        return {index for view, index in inputs.items() if view.storage in saved} | {
            index for index, place in used if place in weights
        }

    def used_weights(self) -> list[int]:
        used = {as_view(item).storage for call in self.trace.calls for _, item in call.inputs()}
        return [place for storage, place in self.weights.items() if storage in used]


class _Computed(torch.autograd.Function):
    """Makes a tensor need a gradient without being a leaf, which could not be written to."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor


def footprint_of(call: ModuleCall, blocks: Collection[nn.Module]) -> _core.Footprint:
    """In training, since a reentrant checkpoint needs the same tiles in its run without a graph."""
    needs = [
        tensor.requires_grad or (tensor.is_floating_point() and not torch.is_grad_enabled())
        for tensor in call.inputs
    ]
    with torch.enable_grad():
        traced = trace_call(call, call.inputs, needs, 1)
    trace = traced.trace
    ends = (trace.calls[entry.end - 1] for entry in trace.module_calls if entry.module in blocks)
    boundaries = [view.storage for end in ends for view in end.outputs[:1]]
    on_gpu = call.device.type == "cuda"
    footprint = _core.footprint_of(trace.for_core(), traced.saved, boundaries, on_gpu)
    return footprint if traced.is_complete else footprint.guessed()


def trace_call(
    call: ModuleCall,
    inputs: list[Tensor],
    needs_gradient: Sequence[bool],
    rows: int,
    answers: Sequence[Any] | None = None,
) -> CallTrace:
    """With `answers`, the values that Python reads from the inputs are those."""
    traced, snapshot = CallTrace(input_count=len(inputs)), call.before

    def note_saved(tensor: Tensor) -> None:
        traced.saved.append(view_of(tensor).storage)

    with _isolated(call), torch.autograd.graph.saved_tensors_hooks(note_saved, torch.as_tensor):
        recorder = AbstractRecorder(
            rows, inputs, snapshot.before_write, snapshot.restore_generators, answers
        )
        traced.trace, leaves = recorder.trace, recorder.place(None)
        for leaf, is_needed in zip(leaves, needs_gradient, strict=True):
            with torch.enable_grad():
                _Computed.apply(leaf, torch.empty(0, device="cpu", requires_grad=is_needed))
        weights = {it: recorder.stand_in_for_weight(it, call.device) for it in call.weights}
        traced.weights = {view_of(it).storage: at for at, it in enumerate(weights.values())}
        args, kwargs = arguments = call.arguments(leaves)
        given = Tree(arguments, "arguments")
        try:
            with (
                call.standing_in(weights),
                snapshot.guard(lambda effect: recorder.refuse(f"it has an effect: {effect}")),
                recorder.abstractly(),
                recorder.recording(),
                ApiWatcher(recorder, [*leaves, *weights.values()]),
            ):
                returned = call.forward(*args, **kwargs)
            if recorder.refusal:
                raise recorder.refusal
            traced.is_complete = True
            _note_results(recorder.trace, returned)
            _require_no_traces(call, traced, recorder, given)
        except Refusal as refusal:
            traced.obstacle = str(refusal)
            release_frames(refusal)
        except Exception as error:  # the real call raises it too, if it is the module's own
            if is_device_fault(error):
                raise
            first_line = str(error).partition("\n")[0]
            traced.obstacle = f"it fails ({type(error).__name__}: {first_line})"
            release_frames(error)
    # A refusal's frames lead to the recorder, and to those that hold the real activations.
    recorder.trace.batch_leaves, recorder.refusal = [], None
    return traced


def changes_twice(places: Iterable[str]) -> str:
    return f"it changes {next(iter(places))}, which a checkpoint's second run would do again"


def results_of(returned: Any) -> tuple[Tree, list[Tensor], list[int | None]]:
    """Each tensor once, and where each leaf is among them."""
    tree = Tree(returned, "output", into_objects=True)
    tensors = {id(leaf): leaf for leaf in tree.leaves if isinstance(leaf, Tensor)}
    places = {key: place for place, key in enumerate(tensors)}
    return tree, [*tensors.values()], [places.get(id(leaf)) for leaf in tree.leaves]


@contextmanager
def _isolated(call: ModuleCall) -> Iterator[None]:
    is_grad_enabled = torch.is_grad_enabled()
    with (
        call.settings.applied(),  # which puts torch's cache of parametrized weights back
        torch.inference_mode(False),  # in which composite operators are not taken apart
        torch.set_grad_enabled(is_grad_enabled),
        _torch.without_dispatch_modes(),
        warnings.catch_warnings(),
        torch.compiler.set_stance("force_eager"),
        call.autocast.applied(),
    ):
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            call.before.restore()


def _note_results(trace: Trace, returned: Any) -> None:
    trace.template, tensors, places = results_of(returned)
    trace.outputs = [*map(view_of, tensors)]
    leaves = zip(trace.template.leaves, places, strict=True)
    trace.template.replace([leaf if at is None else (Tensor, at) for leaf, at in leaves])


def _require_no_traces(
    call: ModuleCall, traced: CallTrace, recorder: AbstractRecorder, given: Tree
) -> None:
    """Plain values may change, since each tile can start from the same ones."""
    trace, snapshot = traced.trace, call.before
    if source := snapshot.generators_moved():
        raise Refusal(f"it uses {source}, which no two calls get the same from")
    if trace.trained:
        raise Refusal("it uses a trained tensor that is neither its parameter nor its argument")
    given_storages = {*(view.storage for view in trace.leaves), *traced.weights}
    for storage, view in trace.written().items():
        if storage in given_storages or recorder.is_outside(view):
            raise Refusal("it writes to a tensor that it has not made, such as a running statistic")
    if given.changed_containers():
        raise Refusal("it changes its arguments")
    for change in snapshot.changes():
        trace.changes[change.place] = change.digest
        if not all(map(snapshot.place_of, change.tensors)):  # an older one may change places
            raise Refusal(f"it keeps a tensor in {change.place}")
    if trace.changes and any(operator.caller.is_in_checkpoint for operator in trace.calls):
        raise Refusal(changes_twice(trace.changes))
    results = [view.storage for view in trace.outputs]
    if len({*results} - given_storages) < len(results) or any(
        map(recorder.is_outside, trace.outputs)
    ):
        raise Refusal("it returns a view of an argument or of another result")
    if votes := [read.call for read in trace.reads if read.vote]:
        raise Refusal(f"Python branches{votes[0].caller} on a value of the whole call")
