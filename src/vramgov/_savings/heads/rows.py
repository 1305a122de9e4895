"""Rules for what takes or rearranges rows. Each is done to the formula's operands instead."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .operators import Call, extend, is_axis, is_tensor, require, rules
from .reductions import reduced
from .terms import Formula, Operand


def _rearranged(
    formula: Formula, likes: Sequence[Tensor], axis: int, pick: Callable[[Tensor], Any]
) -> list[Formula]:
    terms = formula.with_rows(pick)
    parts = [Formula(*pair, axis, formula.device) for pair in zip(terms, likes, strict=True)]
    if torch.is_grad_enabled() or not formula.term.needs_gradient:
        return parts
    return [extend(part, Tensor.detach, [part.term]) for part in parts]


def _reshape(call: Call) -> Formula:
    formula = call.first
    if (like := call.on(formula.like)) is formula.like:
        return formula
    require(like.dtype == formula.like.dtype)
    if like.shape == formula.like.shape:
        return _rearranged(formula, [like], formula.axis, lambda tensor: [tensor])[0]
    require(formula.axis == formula.like.ndim - 1 and like.shape[-1:] == (formula.classes,))
    rows = like.shape[:-1]
    return _rearranged(formula, [like], len(rows), lambda it: [it.reshape(*rows, it.shape[-1])])[0]


def _permute(call: Call) -> Formula:
    formula = call.first
    sizes = [2 if dim == formula.axis else 1 for dim in range(formula.like.ndim)]
    axis = call.on(torch.empty(sizes, device="meta")).shape.index(2)
    return _rearranged(formula, [call.on(formula.like)], axis, lambda it: [call.on(it)])[0]


def _take_rows(position: int, call: Call) -> Any:
    """`position` is that of the dimension among the arguments."""
    formula, dim = call.first, call.get(position, "dim", 0)
    require(type(dim) is int and not is_axis(formula, dim))
    require(not any(map(is_tensor, call.values[1:])))
    likes = call.on(formula.like)
    is_one = isinstance(likes, Tensor)
    has_lost_one = (likes if is_one else likes[0]).ndim < formula.like.ndim
    axis = formula.axis - (has_lost_one and dim % formula.like.ndim < formula.axis)
    if is_one:
        return _rearranged(formula, [likes], axis, lambda it: [call.on(it)])[0]
    return tuple(_rearranged(formula, likes, axis, call.on))


def _reorder_rows(position: int, call: Call) -> Formula:
    formula, dims = call.first, call.get(position, "dims")
    dims = call.args[1:] if call.name == "flip" and type(dims) is int else dims
    dims = [dims] if type(dims) is int else dims
    require(dims and not any(is_axis(formula, dim) for dim in dims))
    like = torch.empty_like(formula.like)
    return _rearranged(formula, [like], formula.axis, lambda it: [call.on(it)])[0]


def _index_select(call: Call) -> Any:
    formula, dim, index = call.first, call.get(1, "dim"), call.get(2, "index")
    require(type(dim) is int and type(index) is Tensor and index.ndim == 1)
    return _getitem(
        call._replace(args=(formula, (*[slice(None)] * (dim % formula.like.ndim), index)))
    )


def _getitem(call: Call) -> Any:
    formula, index = call.first, call.args[1]
    parts = [_as_index(part) for part in (index if isinstance(index, tuple) else (index,))]
    used = sum(map(_dimensions_of, parts))
    require(used <= formula.like.ndim)
    if formula.axis < formula.like.ndim - 1:
        require(all(type(part) is slice for part in parts))
        require(parts[formula.axis : formula.axis + 1] in ([], [slice(None)]))
        return _rearranged(
            formula, [call.on(formula.like)], formula.axis, lambda it: [call.on(it)]
        )[0]
    if not any(part is Ellipsis for part in parts):
        parts += [slice(None)] * (formula.like.ndim - used)
    elif parts[-1] is Ellipsis:
        require(used < formula.like.ndim)
        parts.append(slice(None))
    *rows, classes = parts
    picks_rows = any(isinstance(part, Tensor) for part in rows)
    if isinstance(classes, Tensor):
        require(classes.dtype in (torch.int32, torch.int64) and classes.ndim)
        return _pick(formula, rows, classes.to(formula.device), picks_rows)
    require(type(classes) is slice or (type(classes) is int and not picks_rows))
    result = _rows_of(formula, rows, picks_rows)
    if classes == slice(None):
        return result
    result = extend(result, lambda tile: tile[:, classes], [result.term])
    like = result.like[..., classes]
    return result._replace(like=torch.empty_like(like) if picks_rows else like)


def _as_index(part: Any) -> Any:
    part = torch.tensor(part) if isinstance(part, list | range) and len(part) else part
    require(part is None or part is Ellipsis or type(part) in (int, slice, Tensor))
    return (
        int(part) if type(part) is Tensor and not part.ndim and part.dtype != torch.bool else part
    )


def _dimensions_of(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return part is not None and part is not Ellipsis


def _rows_of(formula: Formula, rows: list[Any], is_copy: bool) -> Formula:
    index = (*rows, slice(None))
    shapes = []

    def pick(tensor: Tensor) -> list[Tensor]:
        shapes.append((part := tensor[index]).shape)
        return [part]

    (result,) = _rearranged(formula, [formula.like], 0, pick)
    like = (
        formula.like.new_empty(*shapes[0][:-1], formula.classes) if is_copy else formula.like[index]
    )
    return result._replace(like=like, axis=like.ndim - 1)


def _pick(formula: Formula, rows: list[Any], classes: Tensor, picks_rows: bool) -> Any:
    """`logits[rows, tokens]` gives a class for each row, and `logits[:, tokens]` some for all."""
    if not picks_rows:
        require(classes.ndim == 1)
        formula, index = _rows_of(formula, rows, False), Operand(classes.clone(), has_rows=False)
        return reduced(formula, lambda tile, some: tile[:, some], [formula.term, index])
    require(all(isinstance(part, Tensor) for part in rows))
    formula = _rows_of(formula, rows, True)
    require(classes.shape == formula.row_shape)
    index = Operand(classes.long().where(classes >= 0, classes + formula.classes)[..., None], True)
    return reduced(formula, lambda tile, at: tile.gather(1, at)[:, 0], [formula.term, index])


ROWS = rules(
    ("view reshape flatten unflatten squeeze unsqueeze contiguous", _reshape),
    ("transpose swapaxes permute movedim t T mT", _permute),
    ("narrow select unbind", partial(_take_rows, 1)),
    ("split split_with_sizes chunk tensor_split", partial(_take_rows, 2)),
    ("flip", partial(_reorder_rows, 1)),
    ("roll", partial(_reorder_rows, 2)),
    ("__getitem__", _getitem),
    ("index_select", _index_select),
)
