"""What is known of the types and the code that walks have met. `_core.Walk` asks it."""

import array
import builtins
import contextvars
import datetime
import enum
import functools
import gc
import logging
import numbers
import operator
import pathlib
import sys
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator
from contextlib import suppress
from inspect import isdatadescriptor
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .._core import ReachLevel, UsedNames, Walk
from . import irreversible
from .added import added_names
from .bytecode import names_of
from .generators import GENERATOR_TYPES
from .origin import Origin, is_parallel_wrapper, origin_of_class, origin_of_code, origin_of_module

ARRAY_TYPES = (np.ndarray, bytearray, array.array)
_PROTOCOLS = "call enter exit iter next len bool contains missing"
_OPERATORS = "add sub mul truediv floordiv matmul pow mod and or xor"
# Python and torch call these without the code's naming them.
_IMPLICIT_NAMES = (
    *("forward", "backward", "setup_context", "training", "__wrapped__", "__func__"),
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *(f"__{verb}{noun}__" for verb in ("get", "set", "del") for noun in ("", "item", "attr")),
    *(f"__{form}{name}__" for form in ("", "r", "i") for name in _OPERATORS.split()),
    *("__torch_function__", "__torch_dispatch__"),
)
# Many a class's constructor prints, and few run in a step. A guard follows those that do.
_IGNORED_NAMES = ("__init__", "__class__", "__dict__", "__builtins__", "__doc__")
_VALUES = (
    *(numbers.Number, np.generic, torch.device, range, slice, str, bytes, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, operator.itemgetter),
)
CACHE = type(functools.lru_cache(int))
_CONSTANTS = (enum.Enum, torch.dtype, torch.layout, torch.memory_format)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
}
_HOLDERS = (*_WRAPPERS, CACHE, weakref.ref, contextvars.ContextVar, types.MappingProxyType)
_WEAK_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
_OPEN_CONTAINERS = (UserDict, UserList, ChainMap, weakref.WeakKeyDictionary, weakref.WeakSet)
# The runtime's code whose names matter, since it reads the attributes of the user's objects.
_STATEFUL_RUNTIME = ("torch.nn", "torch.ao", "torch.distributions", "torch.optim", "torch.amp")
_PLAIN_RUNTIME = (*_STATEFUL_RUNTIME, "types", "argparse", "collections", "weakref", "threading")
_MOST_FUNCTIONS = 1 << 14


class Catalog:
    """It holds no object of the user's, but for code."""

    tensor_fields = _torch.TENSOR_STATE_FIELDS
    version_field = _torch.VERSION_FIELD
    layout_fields = ("shape", "dtype", "device")

    def __init__(self) -> None:
        self.names = UsedNames()
        self.user_names: set[str] = set()
        self.types: dict[int, int] = {}  # traits, by the id of a type or a module
        # By the id of the code: traits, the uses of free variables and of globals, and the code.
        self.functions: dict[int, tuple[int, Any, Any, CodeType]] = {}
        self.effects: dict[int, str] = {}  # that the user's code names, by the id of the code
        self.cached_code: set[int] = set()  # ids of the user's, under `functools.cache`
        self.assigns_data = self.reads_environment = False
        self._computes_names = False
        self._learned: dict[int, CodeType] = {}
        self._alive: dict[int, weakref.ref[Any]] = {}
        self._possible_effects: dict[int, str] = {}
        # By the id of a library's module or class: a stamp of its table, and the names to save.
        self._library_names: dict[int, tuple[object, list[str]]] = {}
        for name in (*_IGNORED_NAMES, *_torch.MODULE_TABLES_UNUSED_IN_A_STEP):
            self.names.ignore(name)
        for name in (*_IMPLICIT_NAMES, *_torch.MODULE_TABLES):
            self.names.add(name, ReachLevel.named)

    def learn_code(self, code: CodeType, table: dict[str, Any]) -> None:
        """Adds the names that it uses. `table` is its globals."""
        if id(code) in self._learned:
            return
        if len(self._learned) > _MOST_FUNCTIONS:  # a program that compiles code in every step
            for cache in self._learned, self.functions, self.effects:
                cache.clear()
        self._learned[id(code)] = code
        origin = origin_of_code(code.co_filename, table)
        module = str(table.get("__name__"))
        is_stateless = origin is Origin.RUNTIME and not module.startswith(_STATEFUL_RUNTIME)
        if origin is Origin.VRAMGOV or is_stateless or is_parallel_wrapper(module):
            return
        used = names_of(code)
        highest = ReachLevel.user if origin is Origin.USER else ReachLevel.named
        for name, level in used.attributes.items():
            self.names.add(name, min(level, highest))
        if used.assigns_data and not self.assigns_data:
            self.assigns_data = True
            self.names.generation += 1
        if origin is not Origin.USER:
            return
        if not {"environ", "getenv"}.isdisjoint(used.attributes | used.variables):
            self.reads_environment = True
            self.names.generation += 1
        is_new = used.computes_names and not self._computes_names
        if is_new or not self.user_names.issuperset(used.attributes):
            self._computes_names |= used.computes_names
            self.user_names.update(used.attributes)
            self.types.clear()
            self._possible_effects.clear()
            self._library_names.clear()
            self.names.generation += 1
        if effect := self._named_effect(code, table):
            self.effects[id(code)] = effect

    def _named_effect(self, code: CodeType, table: dict[str, Any]) -> str:
        used = names_of(code)
        for name in sorted(used.global_names - table.keys()):
            value = vars(builtins).get(name)
            if callable(value) and (effect := irreversible.possible_effect(value, frozenset())):
                return effect
        for name in sorted(used.imports):
            if name not in sys.modules:
                return f"the module {name}, which is not imported yet"
            if effect := self.possible_effect(sys.modules[name]):
                return effect
        return ""

    def learn_function(self, function: FunctionType) -> tuple[int, Any, Any, CodeType]:
        code, table = function.__code__, function.__globals__
        self.learn_code(code, table)
        origin = origin_of_code(code.co_filename, table)
        cells = [(name, int(ReachLevel.named)) for name in code.co_freevars]
        traits, named_globals = Walk.OURS if origin is Origin.VRAMGOV else Walk.REPORTED, []
        if origin in (Origin.USER, Origin.INSTALLED):
            used = names_of(code)
            highest = ReachLevel.user if origin is Origin.USER else ReachLevel.unnamed
            levels = {name: int(min(level, highest)) for name, level in used.variables.items()}
            named_globals = [(name, levels[name]) for name in sorted(used.global_names)]
            if origin is Origin.USER:
                traits = Walk.USER_CODE
                cells = [(name, levels.get(name, level)) for name, level in cells]
        known = self.functions[id(code)] = traits, tuple(cells), tuple(named_globals), code
        return known

    def learn_module(self, module: ModuleType) -> int:
        origin = origin_of_module(vars(module).get("__name__"), vars(module).get("__file__", ""))
        if origin is Origin.USER:
            return self._note(module, Walk.ATTRIBUTES)
        self.possible_effect(module)  # which learns the functions that the user's code names
        return self._note(module, Walk.REPORTED | Walk.PARTS | Walk.ALL_ATTRIBUTES)

    def learn_type(self, kind: type) -> int:
        traits = self._traits(kind)
        if traits & Walk.ATTRIBUTES and not traits & (Walk.OURS | Walk.TENSOR):
            for base in kind.__mro__:
                if origin_of_class(base) is not Origin.USER:
                    # The adapters defer `log`. If it does run, a guard learns its names.
                    used = self.user_names - {"log"} | {"forward", "__call__"}
                    for name in vars(base).keys() & used:
                        self._learn_member(vars(base)[name])
        return self._note(kind, traits)

    def _learn_member(self, member: Any) -> None:
        member = member.fget if isinstance(member, property) else member
        while isinstance(member, FunctionType):
            self.learn_code(member.__code__, member.__globals__)
            member = vars(member).get("__wrapped__")

    def _note(self, subject: Any, traits: int) -> int:
        key, alive, known, effects = id(subject), self._alive, self.types, self._possible_effects

        def forget(_: Any) -> None:
            for table in alive, known, effects:
                table.pop(key, None)

        if key not in alive:
            alive[key] = weakref.ref(subject, forget)
        known[key] = traits
        return traits

    def _traits(self, kind: type) -> int:
        origin, module = origin_of_class(kind), str(kind.__module__)
        is_users = any(origin_of_class(base) is Origin.USER for base in kind.__mro__)
        traits = Walk.USER_CODE if is_users else 0
        if kind.__dictoffset__:
            traits |= Walk.ATTRIBUTES
        if issubclass(kind, Tensor):
            return traits | Walk.TENSOR | (Walk.PARAMETER if issubclass(kind, nn.Parameter) else 0)
        if issubclass(kind, nn.Module):
            return traits | Walk.MODULE | self._reported_if_effect(kind) | self._all_names(is_users)
        if origin is Origin.VRAMGOV:
            return 0 if issubclass(kind, dict) else Walk.OURS | Walk.PARTS
        if issubclass(kind, _CONSTANTS):
            return Walk.IDENTITY | (traits if is_users else 0)
        if issubclass(kind, _VALUES):
            return Walk.HASHED | self._reported_if_effect(kind)
        if issubclass(kind, (*ARRAY_TYPES, *GENERATOR_TYPES, logging.Logger)):
            return Walk.REPORTED
        if issubclass(kind, (*_HOLDERS, *_WEAK_PROXIES)):
            is_callable = issubclass(kind, (functools.partial, types.BuiltinMethodType, CACHE))
            return Walk.PARTS | Walk.ALL_ATTRIBUTES | (Walk.REPORTED if is_callable else 0)
        if irreversible.is_channel(kind) or is_opaque(kind):
            return Walk.REPORTED
        if issubclass(kind, threading.local):
            return traits & ~Walk.ATTRIBUTES | Walk.PARTS
        if issubclass(kind, set | frozenset | deque):
            return traits | Walk.ITERABLE
        if origin is Origin.RUNTIME and not module.startswith(_PLAIN_RUNTIME):
            return self._reported_if_effect(kind)
        if _slots_of(kind):
            traits |= Walk.PARTS
        is_open = issubclass(kind, _OPEN_CONTAINERS)
        is_namespace = is_users or origin is Origin.RUNTIME
        traits |= Walk.ALL_ATTRIBUTES if is_open else self._all_names(is_namespace)
        return traits | self._reported_if_effect(kind)

    def _all_names(self, applies: bool) -> int:
        return Walk.ALL_ATTRIBUTES if applies and self._computes_names else 0

    def _reported_if_effect(self, kind: type) -> int:
        return Walk.REPORTED if irreversible.type_effect(kind, self.user_names) else 0

    def parts(self, value: Any) -> dict[Any, Any]:
        """What an object holds other than in a `__dict__`."""
        kind = type(value)
        if issubclass(kind, (ModuleType, type)):
            return self._library_parts(value)
        if origin_of_class(kind) is Origin.VRAMGOV:
            return self._public_parts(value)
        if kind is CACHE:
            return {"__wrapped__": value.__wrapped__, "referent": self._results_in(value)}
        for wrapper, names in _WRAPPERS.items():
            if issubclass(kind, wrapper):
                return {name: getattr(value, name) for name in names}
        if issubclass(kind, weakref.ref):
            return {"referent": weakref.ref.__call__(value)}
        if issubclass(kind, _WEAK_PROXIES):
            with suppress(ReferenceError, AttributeError):
                return {"referent": value.__repr__.__self__}
            return {}
        if kind is contextvars.ContextVar:
            with suppress(LookupError):
                return {"value": value.get()}
            return {}
        if kind is types.MappingProxyType:
            return dict(value)
        if issubclass(kind, threading.local):
            return dict(vars(value))
        found = {}
        for slot in _slots_of(kind):
            with suppress(AttributeError):
                found[slot.__name__] = slot.__get__(value)
        return found

    def _library_parts(self, holder: Any) -> dict[Any, Any]:
        """What the program has added to it, and the modules and classes that it names there."""
        table = vars(holder)
        stamp = len(table), next(reversed(table), None)  # a new key comes last
        known = self._library_names.get(id(holder))
        if known is None or known[0] != stamp:
            named = sorted(self.user_names.intersection(table))
            inner = [name for name in named if issubclass(type(table[name]), (ModuleType, type))]
            known = self._library_names[id(holder)] = stamp, [*added_names(holder), *inner]
        return {name: table[name] for name in known[1] if name in table}

    def _public_parts(self, value: Any) -> dict[Any, Any]:
        """Of an object of ours, such as a governor's `steps`."""
        kind, table = type(value), getattr(value, "__dict__", {})
        names = ["__wrapped__"] * ("__wrapped__" in table)
        if "._" not in kind.__module__:
            fields = (name for name, member in vars(kind).items() if isdatadescriptor(member))
            names += sorted(self.user_names.intersection([*table, *fields]))
        return {name: getattr(value, name, None) for name in names}

    def _results_in(self, cache: Any) -> tuple[Any, ...]:
        code = getattr(cache.__wrapped__, "__code__", None)
        if code is None or origin_of_module(cache.__module__) not in (
            Origin.USER,
            Origin.INSTALLED,
        ):
            return ()
        self.cached_code.add(id(code))
        held = [item for item in gc.get_referents(cache) if item is not vars(cache)]
        if cache.cache_parameters()["maxsize"] is None:
            return tuple(result for item in held if type(item) is dict for result in item.values())
        return tuple(item for item in held if not _is_table_of_links(item))

    def possible_effect(self, value: Any) -> str:
        """Of something that the user's code names."""
        if not issubclass(type(value), ModuleType):
            if isinstance(value, FunctionType):
                self.learn_code(value.__code__, value.__globals__)
            return irreversible.possible_effect(value, self.user_names)
        if id(value) not in self._possible_effects:
            self._possible_effects[id(value)] = ""  # modules import each other
            members = vars(value)
            named = (members[name] for name in sorted(members.keys() & self.user_names))
            effects = [*map(self.possible_effect, named)]
            if origin_of_module(members.get("__name__")) is Origin.INSTALLED:
                effects.append(f"the package {members['__name__']}, which may have effects")
            self._possible_effects[id(value)] = next(filter(None, effects), "")
        return self._possible_effects.get(id(value), "")


def is_opaque(kind: type) -> bool:
    """Using one changes it, or may, with no call that a profile hook would see."""
    origin = origin_of_class(kind)
    step = getattr(kind, "__next__", None) if issubclass(kind, Iterator) else None
    if step is not None:
        return origin is Origin.RUNTIME or not isinstance(step, FunctionType)
    if kind.__module__ in ("ctypes", "_ctypes") or kind in (
        operator.attrgetter,
        operator.methodcaller,
    ):
        return True
    call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
    if not isinstance(call, types.WrapperDescriptorType):
        return False
    return origin_of_class(call.__objclass__) in (Origin.INSTALLED, Origin.USER)


def _is_table_of_links(value: Any) -> bool:
    """Such as a bounded cache keeps its order in, which must not be put back."""
    first = next(iter(value.values()), None) if type(value) is dict else value
    return first is None or type(first).__name__ == "_lru_list_elem"


def _slots_of(kind: type) -> list[Any]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
