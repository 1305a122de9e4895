"""Calls of the user's function that leave nothing behind."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._batch.batch import Batch
from .._batch.tree import Tree
from .._distributed.channel import RankFailed
from .._memory.oom import is_collective_failure, is_device_fault, is_out_of_memory, release_frames
from .._state import Snapshot
from .._trace.abstract import AbstractRecorder
from .._trace.api_watcher import ApiWatcher
from .._trace.calls import Refusal, view_of
from .._trace.recorder import Recorder
from .._trace.trace import Listing, Trace
from .function import BatchFunction, Returned
from .neutral import Neutral, forward_only


@dataclass
class Tracer:
    """Serves one attempt. Each of its calls ends with the snapshot's state restored."""

    function: BatchFunction
    snapshot: Snapshot
    apart: Callable[[], AbstractContextManager[Any]]  # from the other ranks
    calls: int = 0

    def abstractly(self, batch: Batch, answers: Sequence[Any] | None = None) -> Trace:
        """The call is stopped before anything that could not be undone."""
        snapshot = self.snapshot
        recorder = AbstractRecorder(
            batch.samples,
            batch.tree.leaves,
            snapshot.before_write,
            snapshot.restore_generators,
            answers,
        )
        leaves = recorder.place(self.function.device)
        for index in batch.listings:
            leaves[index] = _Sealed(batch.tree.name(index), batch.samples, recorder)

        api_watcher = ApiWatcher(recorder, leaves)

        @contextmanager
        def watch() -> Iterator[None]:
            with (
                snapshot.guard(
                    lambda effect: recorder.refuse(f"the function has an effect: {effect}")
                ),
                recorder.abstractly(),
                recorder.recording(),
                api_watcher,
            ):
                yield

        with self.undone(batch):
            returned = self.function.call(batch.tree, leaves, watch())
            if recorder.refusal:
                raise recorder.refusal
            if source := snapshot.generators_moved():
                raise Refusal(f"the function uses {source}, which no two calls get the same from")
            return self._finish(recorder, returned, leaves)

    def really(self, batch: Batch) -> Trace:
        """For a function that the user vouches for."""
        recorder = Recorder(batch.samples, batch.tree.leaves, self.snapshot.before_write)
        leaves = recorder.place(self.function.device)
        with self.undone(batch), Neutral(), forward_only():
            returned = self.function.call(batch.tree, leaves, recorder.recording())
            return self._finish(recorder, returned, leaves)

    @contextmanager
    def undone(self, batch: Batch) -> Iterator[None]:
        """An error of the function's own becomes a refusal: the real call will raise it, if the
        whole batch does."""
        self.calls += 1
        with ExitStack() as stack:
            stack.callback(self.snapshot.restore)
            stack.enter_context(self.apart())
            stack.enter_context(warnings.catch_warnings())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            warnings.simplefilter("ignore")
            torch.clear_autocast_cache()
            try:
                yield
            except Exception as error:
                raise_if_not_the_functions(error)
                raise failure_on(batch.samples, error) from None

    def _finish(self, recorder: Recorder, returned: Returned, leaves: list[Any]) -> Trace:
        trace = recorder.trace
        if self.function.trains and returned.loss is None:
            raise Refusal("the function returns no loss for this batch")
        written = trace.written()
        trace.written_leaves = tuple(
            leaf for view, leaf in trace.leaves.items() if view.storage in written
        )
        trace.kept = [view for view in written.values() if recorder.is_outside(view)]
        trace.template, tensors = take_apart(returned, [leaves[i] for i in trace.written_leaves])
        trace.outputs = list(map(view_of, tensors))
        marks: dict[int, Any] = {id(tensor): Tensor for tensor in tensors}
        marks |= {id(leaf): Listing(i) for i, leaf in enumerate(leaves) if type(leaf) is _Sealed}
        trace.template.replace([marks.get(id(leaf), leaf) for leaf in trace.template.leaves])
        for change in self.snapshot.changes():
            trace.changes[change.place] = change.digest
            trace.kept += map(view_of, change.tensors)
        return trace


def take_apart(returned: Returned, written: list[Tensor]) -> tuple[Tree, list[Tensor]]:
    """All that a call hands back, with the batch's tensors that it has written to."""
    tree = Tree((*returned, written), "output", into_objects=True)
    return tree, [leaf for leaf in tree.leaves if isinstance(leaf, Tensor)]


def raise_if_not_the_functions(error: Exception) -> None:
    is_fatal = is_device_fault(error) or is_collective_failure(error)
    is_fatal |= isinstance(error, RankFailed)
    if is_fatal or is_out_of_memory(error, refused=False):
        raise error


def failure_on(samples: int, error: Exception) -> Refusal:
    first_line = str(error).partition("\n")[0]
    refusal = Refusal(
        f"the function fails on {samples} sample{'s' * (samples > 1)} "
        f"({type(error).__name__}: {first_line})"
    )
    release_frames(error)
    return refusal


class _Sealed(Sequence[Any]):
    """Stands for a list or an array that has an item for each sample."""

    __slots__ = ("_name", "_recorder", "_samples")

    def __init__(self, name: str, samples: int, recorder: AbstractRecorder) -> None:
        self._name, self._samples, self._recorder = name, samples, recorder

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, _: Any) -> NoReturn:
        self._recorder.refuse(f"Python reads the items of {self._name}, and may mix them")

    def __getattr__(self, name: str) -> NoReturn:
        if self._recorder.is_recording:
            self[name]
        raise AttributeError(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` would give the function another answer than for the list."""
        return self[0] if self._recorder.is_recording else _Sealed
