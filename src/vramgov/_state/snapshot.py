"""The state that a function can reach, saved so that a call of it can be undone."""

import functools
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .._core import Error, ReachLevel, Walk, format_size
from .._signals import uninterruptible
from . import irreversible
from .bytecode import names_of
from .catalog import ARRAY_TYPES, CACHE, Catalog, is_opaque
from .containers import Change, Difference, differences, name_in, place_of
from .generators import GENERATOR_TYPES, GeneratorState, default_generators
from .guard import Guard, functions_of
from .origin import Origin
from .tensors import SMALL_BYTES, TensorCopies
from .writes import WriteWatcher

_MOST_ARRAY_BYTES = 16 << 20
_IMMUTABLE = (Tensor, tuple, frozenset, np.generic)  # or, for a tensor, watched by other means
_MOST_REMEMBERED = 1 << 16


class StateTracker:
    """Takes snapshots, and remembers from one to the next what it has learned of the code."""

    def __init__(self, device: torch.device, caller_watches_data: bool = False) -> None:
        self.device = device
        #: Otherwise, code that may write through `.data` has to run under a dispatch mode.
        self.caller_watches_data = caller_watches_data
        self.catalog = Catalog()
        self.written_tensors: set[int] = set()
        #: Functions that have run although no name led to them.
        self.hidden_functions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._generators: list[Any] = []

    def snapshot(self, roots: Iterable[Any]) -> "Snapshot":
        if len(self.written_tensors) > _MOST_REMEMBERED:
            self.written_tensors.clear()
        self._generators = self._generators or default_generators(self.device)
        return Snapshot(self, [*roots], self._generators)

    def reachable_tensors(self, roots: Iterable[Any]) -> list[Tensor]:
        with _torch.unobserved():
            return [tensor for _, tensor in self.walk([*roots]).tensors(0, only_buffers=False)]

    @property
    def users_code_takes_pointers(self) -> bool:
        """In any branch of the code that walks have met."""
        return "data_ptr" in self.catalog.user_names

    def walk(self, roots: list[Any]) -> Walk:
        """A walk finds code, whose names may lead further."""
        names = self.catalog.names
        while True:
            generation, walk = names.generation, Walk(self.catalog)
            for root in roots:
                walk.add(root, ReachLevel.user)
            for root in (*_torch.global_module_hooks(), *(self.hidden_functions or ())):
                walk.add(root, ReachLevel.named)
            if self.catalog.reads_environment:
                walk.add(vars(os.environ)["_data"], ReachLevel.named)
            if names.generation == generation:
                return walk


class Snapshot:
    """It keeps what it has saved alive until it is dropped."""

    def __init__(self, tracker: StateTracker, roots: list[Any], generators: list[Any]) -> None:
        #: The first irreversible thing that has happened under a guard.
        self.irreversible = ""
        self._tracker, self._catalog = tracker, tracker.catalog
        #: The first thing read under a guard that a second call would find changed: a clock.
        self.unrepeatable_input = ""
        #: How code under a guard has got at a tensor's memory, where no operator shows a write.
        self.pointer_use = ""
        #: Code has run under a guard whose other branches `may_be_irreversible` does not cover.
        self.has_run_unread_code = False
        #: What its guards have taken.
        self.guard_seconds = 0.0
        self._seeding = ""
        self._arrays: dict[int, tuple[Any, Any, str]] = {}
        self._array_digest = 0
        self._possible_effect = ""
        self._unobservable: dict[str, str] = {}  # effects, by the variable that leads to each
        self._reported = 0
        self._covered: set[int] = set()  # ids of the user's code whose variables are saved
        self._covered_count = 0
        with _torch.unobserved():
            self._generators = GeneratorState(generators)
            self._walk = tracker.walk(roots)
            self._tensors = TensorCopies(self._walk, tracker.written_tensors)
            self._take_in()

    def _take_in(self) -> None:
        """What the walk has found since the last call, and cannot save by itself."""
        found = self._walk.reported[self._reported :]
        self._reported += len(found)
        for value, level, parent, key in found:
            kind = type(value)
            if issubclass(kind, GENERATOR_TYPES):
                self._generators.add(value)
                if isinstance(value, np.random.Generator) and "spawn" in self._catalog.user_names:
                    self._add_unobservable("a generator's spawn()", parent, key)
            elif issubclass(kind, ARRAY_TYPES):
                self._add_array(value, level, parent, key)
            elif level == ReachLevel.user and (effect := _unobservable_effect(value)):
                self._add_unobservable(effect, parent, key)
        self._tensors.update(self._catalog.assigns_data)

    def _add_array(self, value: Any, level: int, parent: int, key: Any) -> None:
        is_numpy = isinstance(value, np.ndarray)
        if id(value) in self._arrays or (is_numpy and not value.flags.writeable):
            return
        size_bytes = value.nbytes if is_numpy else memoryview(value).nbytes
        if size_bytes <= (_MOST_ARRAY_BYTES if level >= ReachLevel.named else SMALL_BYTES):
            copy = _copy_array(value)
            self._arrays[id(value)] = value, copy, name_in(self._walk, parent, key)
            if level >= ReachLevel.named:
                self._array_digest += zlib.crc32(_raw(copy))
        elif level == ReachLevel.user:
            effect = f"a use of an array of {format_size(size_bytes)}, which is too large to copy"
            self._add_unobservable(effect, parent, key)

    def _add_unobservable(self, effect: str, parent: int, key: Any) -> None:
        effect = f"{effect} ({name_in(self._walk, parent, key)})"
        self._possible_effect = self._possible_effect or effect
        while parent >= 0:
            kind, _, _, grandparent, own_key = self._walk.describe(parent)
            if kind.name not in ("dict", "sequence") and key not in ("func", "args", "__self__"):
                break
            parent, key = grandparent, own_key
        self._unobservable.setdefault(key if isinstance(key, str) else "", effect)

    @property
    def may_be_irreversible(self) -> str:
        """Why the code could have an irreversible effect, even in a branch not taken yet."""
        if self._possible_effect:
            return self._possible_effect
        effects = self._catalog.effects
        for code in self._walk.codes if effects else ():
            if id(code) in effects:
                return f"{effects[id(code)]}, in {code.co_filename}:{code.co_firstlineno}"
        for value, level, parent, key in self._walk.reported:
            if level == ReachLevel.user and (effect := self._catalog.possible_effect(value)):
                return f"{effect}, through {name_in(self._walk, parent, key)}"
        return self._possible_write_through_data()

    def _possible_write_through_data(self) -> str:
        is_named = "data" in self._catalog.user_names and not self._tracker.caller_watches_data
        for code in self._walk.codes if is_named else ():
            if names_of(code).may_write_through_data:
                return f"a write through `.data`, in {code.co_filename}:{code.co_firstlineno}"
        return ""

    @property
    def digest(self) -> int:
        """Of the plain values that the code can read. A guard adds those that it finds."""
        return (self._walk.digest() + self._array_digest) % (1 << 64)

    @property
    def tensor_digest(self) -> int:
        """Of the identities and versions of the tensors that are not parameters."""
        return self._walk.tensor_digest()

    @property
    def computed_tensors(self) -> list[Tensor]:
        """The reachable ones that have a graph."""
        return self._tensors.computed

    @property
    def copied_bytes(self) -> int:
        return self._tensors.bytes_on(self._tracker.device)

    @contextmanager
    def guard(
        self,
        on_irreversible: Callable[[str], None],
        watch_tensors: bool = False,
        allows_pointers: bool = True,
    ) -> Iterator[None]:
        """Watches this thread. What the code reaches is saved before it can change, and
        `on_irreversible` is called before the first effect that `restore` could not undo.
        It may raise to prevent the effect. If it returns, the watching ends."""
        # A write through `.data` has no version to show it.
        watch_tensors |= bool(self._possible_write_through_data())
        self._tensors.is_watched = watch_tensors

        def report(description: str) -> None:
            on_irreversible(description)
            self.irreversible = self.irreversible or description

        guard = Guard(self, report, allows_pointers)
        writes = WriteWatcher(self._tensors, self._generators.add)
        with _torch.BottomMode(writes.dispatch) if watch_tensors else nullcontext():
            try:
                guard.start()
                yield
            finally:
                is_intact = guard.stop()
                guard.forget_abort()
                self.guard_seconds += guard.seconds
                if not is_intact and not self.irreversible:
                    self.irreversible = "a profiler that was started within the call"

    def before_code(self, frame: FrameType, origin: Origin) -> str:
        """Saves what a function can reach, before it runs. Returns an effect that it may have and
        that no hook would see."""
        code, names = frame.f_code, self._catalog.names
        generation, size = names.generation, self._walk.size()
        self._catalog.learn_code(code, frame.f_globals)
        functions: list[Any] = []
        if origin in (Origin.USER, Origin.INSTALLED) and not self._covers(code):
            functions = functions_of(frame)
            self._covered.update(map(id, (code, *names_of(code).nested)))
        if functions or names.generation != generation:
            with _torch.unobserved():
                for function in functions:
                    self._tracker.hidden_functions.add(function)
                    self._walk.add(function, ReachLevel.named)
                while names.generation != generation:
                    generation = names.generation
                    self._walk.extend()
                if self._walk.size() > size or self._catalog.assigns_data or self._walk.reported:
                    self._take_in()
        self.has_run_unread_code |= origin is Origin.INSTALLED
        if id(code) in self._catalog.cached_code:
            return "a new entry in a function's cache"
        if origin is not Origin.USER:
            return ""
        used = names_of(code)
        is_data_watched = self._tensors.is_watched or self._tracker.caller_watches_data
        if used.may_write_through_data and not is_data_watched:
            return "a write through `.data`"
        for name, effect in self._unobservable.items():
            if not name or name in used.variables or name in used.attributes:
                return effect
        return ""

    def _covers(self, code: Any) -> bool:
        for reached in self._walk.codes[self._covered_count :]:
            self._covered.update(map(id, (reached, *names_of(reached).nested)))
            self._covered_count += 1
        return id(code) in self._covered

    def note_input(self, description: str) -> None:
        self.unrepeatable_input = self.unrepeatable_input or description

    def note_seeding(self, description: str) -> None:
        self._seeding = self._seeding or description

    def note_pointer(self, description: str) -> None:
        self.pointer_use = self.pointer_use or description

    def before_write(self, tensor: Tensor) -> None:
        """Copies a tensor that is about to be written in place, unless it has a copy."""
        with _torch.unobserved():
            self._tensors.before_write(tensor)

    def changes(self) -> list[Change]:
        with _torch.unobserved():
            found = [change for changed in differences(self._walk) for change in changed.changes()]
            written = {id(tensor): tensor for tensor in self._tensors.written()}
            for tensor in written.values():
                found.append(Change(self.place_of(tensor) or "an older tensor", 0, [tensor]))
        for value, copy, place in self._arrays.values():
            if (contents := _raw(value)) != _raw(copy):
                found.append(Change(f"the array {place}", hash(contents)))
        return found

    def place_of(self, value: Any) -> str:
        """Where the code finds it, for people. Empty if the code cannot reach it."""
        index = self._walk.record_of(value)
        return place_of(self._walk, index) if index >= 0 else ""

    def generators_moved(self) -> str:
        """What the call has drawn or read that neither torch's generators nor `digest` cover."""
        return self._generators.moved() or self._seeding or self.unrepeatable_input

    def restore(self, generators: bool = True) -> None:
        with _torch.unobserved():
            lost = self._tensors.uncopied_writes()
            self._undo()
            self._tensors.restore()
            self._walk.written(accept=True)
            _put_arrays([(value, copy) for value, copy, _ in self._arrays.values()])
            if generators:
                self._generators.restore()
            if lost:
                place = self.place_of(lost[0])
                raise Error(
                    f"The call cannot be undone: it wrote in place to {place} "
                    f"({format_size(lost[0].numel() * lost[0].itemsize)}), which no earlier call "
                    "did, so there was no copy. From now on it is copied before each call."
                )

    def _undo(self) -> list[Difference]:
        found = differences(self._walk)
        for difference in reversed(found):
            difference.undo()
        return found

    def uncopied(self) -> list[Tensor]:
        """The reachable tensors whose values it does not have."""
        found = self._walk.tensors(0, only_buffers=False)
        return [tensor for _, tensor in found if id(tensor) not in self._tensors.copied]

    def copy(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """As they are now. Returns those that it could copy."""
        with _torch.unobserved():
            dense = [tensor for tensor in tensors if _torch.is_dense(tensor) and tensor.numel()]
            self._tensors.copy_together(dense)
        return dense

    def cannot_rewind(self) -> str:
        """A tensor that has been written in place, and has no copy or a new history."""
        with _torch.unobserved():
            for tensor in self._tensors.new_versions():
                if id(tensor) not in self._tensors.copied or not tensor.is_leaf:
                    return self.place_of(tensor)
        return ""

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Everything is as it was at the snapshot. Afterwards it is as it is now, whatever has
        changed meanwhile. The caller checks the tensors that are `uncopied`."""
        with _torch.unobserved():
            generators, tensors = self.generator_state(), self._tensors.as_they_are_now()
            arrays = [(value, _copy_array(value)) for value, _, _ in self._arrays.values()]
            versioned = [tensor for tensor in tensors.copied_tensors() if not tensor.is_inference()]
            versions = [*map(_torch.version, versioned)]
        undone: list[Difference] | None = None
        try:
            with uninterruptible(), _torch.unobserved():
                undone = self._undo()
                self._tensors.restore()
                self._generators.restore()
                _put_arrays([(value, copy) for value, copy, _ in self._arrays.values()])
            yield
        finally:
            with uninterruptible(), _torch.unobserved():
                if undone is not None:
                    self._undo()
                    for difference in undone:
                        difference.redo()
                tensors.restore()
                _torch.set_versions(versioned, versions)
                generators.restore()
                _put_arrays(arrays)

    def restore_generators(self) -> None:
        with _torch.unobserved():
            self._generators.restore()

    def generator_state(self) -> GeneratorState:
        """Of the same generators, as they are now."""
        with _torch.unobserved():
            return GeneratorState(self._generators.generators)


def _copy_array(values: Any) -> Any:
    return np.array(values) if isinstance(values, np.ndarray) else values[:]


def _put_arrays(copies: list[tuple[Any, Any]]) -> None:
    for values, copy in reversed(copies):
        if _raw(values) != _raw(copy):
            values[... if isinstance(values, np.ndarray) else slice(None)] = copy


def _raw(values: Any) -> bytes:
    return bytes(values) if isinstance(values, bytearray) else bytes(values.tobytes())


def _unobservable_effect(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, dict | list | tuple | set):  # the walk has left its items alone
        items = dict.values(value) if isinstance(value, dict) else value
        if len(value) > Walk.MOST_FOLLOWED_ITEMS and not isinstance(next(iter(items)), _IMMUTABLE):
            return f"a use of {len(value)} objects, which are too many to save"
    if kind is CACHE and not hasattr(value.__wrapped__, "__code__"):
        return "a use of a cache whose new entries cannot be seen"
    if kind is functools.partial and type(value.func) is type(print):
        return irreversible.builtin_effect(value.func)
    if kind is not FunctionType and is_opaque(kind):
        return f"a use of a {kind.__name__}, which cannot be rewound"
    return ""
