"""What torch's functions make of formulas, and the rules for those that keep their shape.

A rule gives a formula, several, or real results, and raises `Unknown` if it needs real values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _torch
from ..._trace.callers import own_operators
from .terms import Formula, Operand, Term, snapshot

_MOST_STEPS = 64
_CASTS = "to type type_as float double half bfloat16 long int bool cpu cuda"
# Python's operators, and functions of which torch does not say that they are pointwise.
_POINTWISE = (
    "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ __pow__ "
    "__rpow__ __neg__ __abs__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __invert__ "
    "multiply divide subtract negative absolute clip log_sigmoid masked_fill isfinite special_entr "
    "special_xlogy special_expit square softplus clone"
)
_AUGMENTED = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_READS = {
    "tolist",
    "item",
    "__repr__",
    "__format__",
    "__float__",
    "__int__",
    "__bool__",
    "__matmul__",
}
_SAVE_NOTHING = {*f"{_CASTS} add sub rsub neg clone masked_fill where detach".split()}
_SCALINGS = "mul", "div", "truediv", "rmul"  # which save nothing of a tensor beside a number


class Unknown(Exception):
    pass


class Call(NamedTuple):
    """With a formula in the place of each lazy argument."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> Formula:
        require(bool(self.args) and isinstance(self.args[0], Formula))
        first: Formula = self.args[0]
        return first

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def on(self, first: Any) -> Any:
        return self.function(first, *self.args[1:], **self.kwargs)

    def on_behalf(self, first: Any) -> Any:
        """As the program's own call, which a micro-batch may have to weight."""
        with own_operators(False):
            return self.on(first)

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def set(self, position: int, name: str, value: Any) -> "Call":
        if position < len(self.args):
            return self._replace(args=(*self.args[:position], value, *self.args[position + 1 :]))
        return self._replace(kwargs=self.kwargs | {name: value})


Rule = Callable[[Call], Any]


def require(condition: object) -> None:
    if not condition:
        raise Unknown


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | Formula)


class Step:
    """A call with its tensors taken out, under the autocast that it was made in."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self._function, self._names = call.function, [*call.kwargs]
        self._values = [Tensor if is_tensor(value) else value for value in call.values]
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._has_graph = torch.is_grad_enabled()

    def __call__(self, *tensors: Tensor) -> Any:
        given = (it.detach() if it.requires_grad and not self._has_graph else it for it in tensors)
        values = [next(given) if value is Tensor else value for value in self._values]
        split = len(values) - len(self._names)
        kwargs = dict(zip(self._names, values[split:], strict=True))
        if not self._autocast[2]:
            return self._function(*values[:split], **kwargs)
        with torch.autocast(*self._autocast, cache_enabled=False):
            return self._function(*values[:split], **kwargs)


def extend(
    formula: Formula,
    step: Callable[..., Any],
    inputs: Sequence[Term | Operand],
    is_saved: bool = False,
    is_differentiable: bool = True,
) -> Formula:
    depth = 1 + max(node.depth for node in inputs if isinstance(node, Term))
    require(depth <= _MOST_STEPS)
    needs = (
        it.needs_gradient if isinstance(it, Term) else it.tensor.requires_grad for it in inputs
    )
    needs_gradient = is_differentiable and torch.is_grad_enabled() and any(needs)
    term = Term(step, tuple(inputs), needs_gradient, is_saved and needs_gradient, depth)
    return formula._replace(term=term)


def operand_of(formula: Formula, value: Any) -> Term | Operand:
    """For a tensor that broadcasts to the formula's shape."""
    like, axis = formula.like, formula.axis
    if isinstance(value, Formula):
        require((value.like.shape, value.axis, value.device) == (like.shape, axis, formula.device))
        return value.term
    require(type(value) in (Tensor, nn.Parameter) and _torch.has_storage(value))
    require(value.ndim <= like.ndim and (value.device == formula.device or not value.ndim))
    shape = (1,) * (like.ndim - value.ndim) + value.shape
    require(all(size in (1, full) for size, full in zip(shape, like.shape, strict=True)))
    tensor = snapshot(value)
    if tensor.numel() == shape[axis]:
        return Operand(tensor.flatten() if tensor.ndim else tensor, has_rows=False)
    return Operand(tensor.expand(formula.shape_with(shape[axis])), has_rows=True)


def pointwise(call: Call) -> Formula:
    """Also for what works along the classes, and gives a value for each."""
    tensors = [*filter(is_tensor, call.values)]
    formula = next(value for value in tensors if isinstance(value, Formula))
    require(not call.kwargs.get("inplace"))
    inputs = [operand_of(formula, value) for value in tensors]
    step, samples = Step(call, formula.device), []
    for value, node in zip(tensors, inputs, strict=True):
        if isinstance(node, Term):
            samples.append(
                torch.empty(0, formula.classes, dtype=value.like.dtype, device=formula.device)
            )
        elif node.has_rows:
            samples.append(node.tensor.new_empty(0, node.tensor.shape[formula.axis]))
        else:
            samples.append(node.tensor.detach())
    with own_operators(False):
        sample = step(*samples)
    require(isinstance(sample, Tensor) and sample.shape == (0, formula.classes))
    require(sample.device == formula.device and sample.layout is torch.strided)
    if sample is samples[0] and call.name in _CASTS.split():
        return formula
    name = call.name.strip("_")
    is_saved = not (name in _SAVE_NOTHING or (name in _SCALINGS and len(tensors) == 1))
    result = extend(formula, step, inputs, is_saved, sample.is_floating_point())
    return result._replace(like=torch.empty_like(formula.like, dtype=sample.dtype))


def _cast(call: Call) -> Any:
    if isinstance(other := call.get(1, "other"), Formula):
        other = torch.empty(0, dtype=other.like.dtype, device=other.device)
        call = call.set(1, "other", other)
    if not isinstance(call.args[0], Formula):
        return call.on(call.args[0])
    if isinstance(other, Tensor):
        call = Call(Tensor.to, "to", (call.first, other.device, other.dtype), {})
    return pointwise(call)


def _detach(call: Call) -> Formula:
    formula = call.first
    detached = extend(formula, Tensor.detach, [formula.term], is_differentiable=False)
    return detached._replace(like=formula.like.detach())


def _like(call: Call) -> Any:
    """These take no values from their input."""
    like = call.first.like
    return call.on(torch.empty((), dtype=like.dtype, device=call.first.device).expand(like.shape))


def _broadcast(call: Call) -> Any:
    formulas = [value for value in call.args if isinstance(value, Formula)]
    shapes = [(value.like if isinstance(value, Formula) else value).shape for value in call.args]
    shape = torch.broadcast_shapes(*shapes)
    require(all(formula.like.shape == shape for formula in formulas))
    return tuple(it if isinstance(it, Formula) else it.expand(shape) for it in call.args)


def is_axis(formula: Formula, dim: Any) -> bool:
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    return type(dim) is int and dim in (formula.axis, formula.axis - formula.like.ndim)


def _along_classes(call: Call) -> Formula:
    require(is_axis(call.first, call.get(1, "dim")))
    return pointwise(call.set(1, "dim", -1))


def rules(*groups: tuple[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in groups for name in names.split()}


_RULES = rules(
    (_POINTWISE, pointwise),
    (_CASTS, _cast),
    ("detach", _detach),
    ("new_empty new_zeros new_ones new_full new_tensor zeros_like ones_like full_like", _like),
    ("broadcast_tensors", _broadcast),
    ("softmax log_softmax softmin cumsum logcumsumexp", _along_classes),
)


def _schemas(name: str) -> list[_torch.Schema]:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return [_torch.schema(getattr(packet, overload)) for overload in overloads]


@functools.cache
def pointwise_rule(name: str) -> Rule | None:
    if name in _RULES or name.endswith("_"):
        return _RULES.get(name)
    schemas = _schemas(name)
    is_pointwise = any(it.pointwise for it in schemas) and not any(it.random for it in schemas)
    return pointwise if is_pointwise else None


@functools.cache
def write_rule(name: str) -> Rule | None:
    """It gives the formula of the first argument after the write."""
    if name == "__setitem__":
        return _set_item
    is_write = name in _AUGMENTED or (name.endswith("_") and pointwise_rule(name[:-1]) is pointwise)
    return _in_place if is_write else None


def only_reads(call: Call) -> bool:
    """Whether it neither writes to a lazy argument nor gives a view of one."""
    if call.name in ("to", "cpu"):
        sample = torch.empty(0, dtype=call.args[0].dtype, device=call.args[0].device)
        return call.on(sample) is not sample
    if call.name in ("copy_", "__setitem__"):
        return type(call.args[0]) is Tensor
    is_written = "out" in call.kwargs or call.kwargs.get("inplace")
    return not is_written and _makes_new_values(call.name)


@functools.cache
def _makes_new_values(name: str) -> bool:
    if name in _READS or name in _POINTWISE.split():
        return True
    schemas = [] if name.endswith("_") or name in _RULES or name == "data" else _schemas(name)
    is_shared = (it.is_view or it.written.intersection(it.arguments[:1]) for it in schemas)
    return bool(schemas) and not any(is_shared)


def _in_place(call: Call) -> Formula:
    formula, function = call.first, call.function

    def on_a_copy(tile: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(tile.clone(), *args, **kwargs)

    name = _AUGMENTED.get(call.name, call.name)
    return pointwise(call._replace(function=on_a_copy, name=name))._replace(like=formula.like)


def _set_item(call: Call) -> Formula:
    """Of a number, where a mask says or in some classes of all rows."""
    formula, index, value = call.first, *call.args[1:]
    require(type(value) in (int, float, bool))
    ndim = formula.like.ndim
    if (
        is_tensor(index)
        and (like := index.like if isinstance(index, Formula) else index).dtype == torch.bool
    ):
        require(like.shape == formula.like.shape[: like.ndim])
        require(like.ndim == ndim or like is index)
        mask = index if like.ndim == ndim else index.reshape(*like.shape, *[1] * (ndim - like.ndim))
    else:
        require(type(index) is tuple and index and formula.axis == ndim - 1)
        *rows, classes = index
        require(all(part is Ellipsis or type(part) is slice for part in rows))
        require(rows in ([...], [slice(None)] * (ndim - 1)))
        require(type(classes) in (int, slice, list, Tensor) and getattr(classes, "ndim", 0) < 2)
        mask = torch.zeros(formula.classes, dtype=torch.bool, device=formula.device)
        mask[classes] = True
    return _in_place(Call(Tensor.masked_fill_, "masked_fill", (formula, mask, value), {}))
