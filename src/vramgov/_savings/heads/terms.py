"""Logits as a formula that holds row by row. A row is one position's values for all classes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ..._core import Error
from .head import Head, Product

_MOST_COPIED_BYTES = 16 << 20


class Operand:
    """A real tensor in a formula. One that `has_rows` has the formula's shape, apart from its own
    size along the axis of classes. Every row gets the others whole."""

    def __init__(self, tensor: Tensor, has_rows: bool) -> None:
        self._tensor, self.has_rows, self._version = tensor, has_rows, _torch.version(tensor)

    @property
    def tensor(self) -> Tensor:
        if _torch.version(self._tensor) != self._version:
            raise Error(
                f"A tensor of shape {tuple(self._tensor.shape)} was changed in place after logits "
                "were computed from it, and vramgov works logits out only when they are read. "
                "Change a .clone() of it instead."
            )
        return self._tensor


def snapshot(tensor: Tensor) -> Tensor:
    """The program may write to it before the formula is worked out. For a large one that is an
    error, unless it has no version to show it."""
    is_copied = tensor.is_inference() or tensor.nbytes <= _MOST_COPIED_BYTES
    return tensor.clone() if is_copied else tensor


@dataclass(eq=False, frozen=True)
class Term:
    """A function of tiles of rows by classes, or else a head's product with its one input."""

    function: Callable[..., Any] | Head
    inputs: tuple["Term | Operand", ...]
    needs_gradient: bool
    is_saved: bool = False  # autograd would keep a tensor of its size
    depth: int = 0

    def walk(self, by_gradient: bool = False) -> list["Term | Operand"]:
        """Each after its inputs. `by_gradient`, only those that its gradient goes through."""
        found: dict[Term | Operand, None] = {}
        _visit(self, by_gradient, found)
        return [*found]

    def heads(self, by_gradient: bool = False) -> Iterator[tuple[Head, Operand]]:
        for term in self.walk(by_gradient):
            if isinstance(term, Term) and isinstance(term.function, Head):
                assert isinstance(term.inputs[0], Operand)
                yield term.function, term.inputs[0]


def _visit(node: Term | Operand, by_gradient: bool, found: dict[Term | Operand, None]) -> None:
    if node in found:
        return
    if isinstance(node, Term):
        is_spent = isinstance(node.function, Head) and not node.function.has_graph
        if by_gradient and (is_spent or not node.needs_gradient):
            return
        for source in node.inputs:
            _visit(source, by_gradient, found)
    found[node] = None


class Formula(NamedTuple):
    term: Term
    like: Tensor  # on the meta device, with the layout that the real values would have
    axis: int  # of the classes; past the last if one class has been picked
    device: torch.device

    @staticmethod
    def of(head: Head, product: Product) -> "Formula":
        hidden = product.hidden
        if not head.has_graph:
            hidden = hidden.detach().clone()
        elif not head.weights[0].is_trained:  # or torch itself forbids writing to it
            hidden = snapshot(hidden)
        like = torch.empty(*hidden.shape[:-1], head.classes, dtype=head.dtype, device="meta")
        term = Term(head, (Operand(hidden, True),), head.has_graph)
        return Formula(term, like, like.ndim - 1, hidden.device)

    @property
    def classes(self) -> int:
        return self.like.shape[self.axis]

    @property
    def row_shape(self) -> torch.Size:
        return self.like.shape[: self.axis] + self.like.shape[self.axis + 1 :]

    def shape_with(self, classes: int) -> list[int]:
        return [*self.like.shape[: self.axis], classes, *self.like.shape[self.axis + 1 :]]

    def with_rows(self, pick: Callable[[Tensor], list[Tensor]]) -> list[Term]:
        """`pick` takes or rearranges an operand's rows, in one way or in several."""
        nodes = self.term.walk()
        picked = {
            node: pick(node.tensor) for node in nodes if isinstance(node, Operand) and node.has_rows
        }
        terms = []
        for parts in zip(*picked.values(), strict=True):
            new: dict[Any, Any] = {
                node: Operand(part, True) for node, part in zip(picked, parts, strict=True)
            }
            for node in nodes:
                if isinstance(node, Term):
                    new[node] = replace(node, inputs=tuple(new.get(it, it) for it in node.inputs))
            terms.append(new[self.term])
        return terms

    def without_graph(self) -> "Formula":
        new: dict[Any, Any] = {}
        for node in self.term.walk():
            if isinstance(node, Operand):
                new[node] = Operand(node.tensor.detach(), node.has_rows)
            else:
                function = node.function
                function = function.without_graph() if isinstance(function, Head) else function
                new[node] = Term(
                    function, tuple(new[it] for it in node.inputs), False, depth=node.depth
                )
        return self._replace(term=new[self.term])

    def flatten(self, tensor: Tensor) -> Tensor:
        """To rows by classes."""
        return tensor.movedim(self.axis, -1).reshape(
            self.row_shape.numel(), tensor.shape[self.axis]
        )

    def unflatten(self, tensor: Tensor) -> Tensor:
        """From a value, or several, for each row."""
        shaped = tensor.reshape(self.row_shape + tensor.shape[1:])
        return shaped.movedim(-1, self.axis) if tensor.ndim > 1 else shaped
