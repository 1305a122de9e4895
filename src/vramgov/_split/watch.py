"""Watches one piece's forward pass, and corrects its reductions."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core import SiteKind
from .._memory.transfers import to_device
from .calls import LONGEST_LITERAL, numbers
from .recipe import Location, Recipe, Refusal, caller
from .replay import Guard
from .signature import Signature, quick_hash


class Watch:
    """A context for one forward pass. See core/split/separation.h for the arithmetic.

    Python sees each operator at about the cost of a small one, so a `quick` watch starts only at
    the recipe's marker, and knows the operators before it by a hash of their names.
    """

    def __init__(
        self,
        recipe: Recipe,
        share: float,
        totals: dict[int, Tensor],
        quick: bool = False,
        all_numbers: bool = False,
    ) -> None:
        method = recipe.method
        sites = () if recipe.weighs_by_targets else method.sites
        self._recipe = recipe
        self._share = share
        self._totals = totals
        self._is_quick = quick and not method.reads_numbers and quick_hash() is not None
        self._hasher = quick_hash() if self._is_quick else None
        self._all_numbers = all_numbers or method.reads_numbers
        self._sites = {key: (i, kind) for i, (key, kind) in enumerate(sites)}
        self._site_ops = {location[0] for location, _ in self._sites}
        self._calls_from: dict[Location, int] = defaultdict(int)
        self._returns = 0
        self._signature = Signature()
        self._unscaled: list[tuple[Tensor, float | Tensor]] = []
        self._exits = ExitStack()

        self._marker = method.marker if sites else None
        self._past_marker = self._marker is None
        self._read: set[int] = set()
        self._piece: Sequence[Any] = ()

        self.unmet_guards: dict[int, list[Guard]] = {}  # by operator
        sees_counting = not self._is_quick and (
            recipe.runs_uncompiled or not method.has_compiled_code
        )
        for program in (recipe.programs or {}).values() if sees_counting else ():
            for guard in program.guards:
                self.unmet_guards.setdefault(guard.op, []).append(guard)
        self.counts: dict[int, Tensor] = {}
        self.numbers: list[float] = []
        self.quick_hash: int | None = None

    @property
    def met_all_sites(self) -> bool:
        return not self._sites

    @property
    def signature(self) -> int:
        value = self._signature.value(ordered=not self._recipe.trusting)
        if self._recipe.method.has_compiled_code and not self._recipe.runs_uncompiled:
            return hash((value, _torch.compiled_graphs()))  # its operators are hidden
        return value

    def over(self, piece: Sequence[Any]) -> "Watch":
        self._piece = piece
        return self

    def __enter__(self) -> None:
        if self._recipe.runs_uncompiled:
            self._exits.enter_context(torch.compiler.set_stance("force_eager"))
        if self._marker:
            hook = self._marker[0].register_forward_hook(self._module_returned, prepend=True)
            self._exits.callback(hook.remove)
        if not self._is_quick or (self._past_marker and self._sites):
            self._start_mode()
        if self._hasher:
            self._hasher.start()

    def _start_mode(self) -> None:
        beside_compiled = self._recipe.method.has_compiled_code
        self._exits.enter_context(_torch.observer(self.dispatch, beside_compiled))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._hasher:
            self.quick_hash = self._hasher.stop()
        self._exits.close()
        self._scale_gradients()
        if isinstance(error, NotImplementedError) and "HigherOrderOperator" in str(error):
            raise Refusal("the function uses an operator that takes functions, such as torch.cond")

    def _module_returned(self, *_: object) -> None:
        if self._marker and self._returns == self._marker[1]:
            self._past_marker = True
            if self._is_quick:
                self._start_mode()
        self._returns += 1

    def dispatch(self, op: _torch.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._unscaled:
            self._scale_gradients()
        schema = _torch.schema(op)
        self._signature.add(schema, args, kwargs)
        if guards := self.unmet_guards.get(id(op)):
            given = schema.bind(args, kwargs)
            guards[:] = [one for one in guards if not one.admits(schema, given, self._piece)]
        result = schema.call(*args, **kwargs)
        correcting = self._past_marker and bool(self._site_ops)
        if self._recipe.method.reads_numbers:
            self._follow_python(schema, args, result)
        if schema.is_view or not (correcting or self._all_numbers):
            return result

        site = None
        if correcting and id(op) in self._site_ops:
            location = caller(op)
            site = self._sites.pop((location, self._calls_from[location]), None)
            self._calls_from[location] += 1
        if isinstance(result, Tensor) and result.is_floating_point() and schema.name != "arange":
            factor = 1.0
            if site and schema.name in ("mul", "div"):  # its number follows the piece's size
                follows = (site[1] is SiteKind.GROWS) == (schema.name == "mul")
                factor = 1 / self._share if follows else self._share
            self.numbers += [factor * one for one in numbers(schema, schema.bind(args, kwargs))]
        return self._correct(*site, args[0], result) if site else result

    def _follow_python(self, schema: _torch.Schema, args: tuple[Any, ...], result: Any) -> None:
        """Besides as operands, what Python read can come back as a tensor or as a slice's end."""
        if type(result) is int:
            self._read.update((result - 1, result, result + 1))
        elif schema.name == "slice" and len(args) > 3 and args[1] != 0 and args[3] in self._read:
            self.numbers.append(args[3])
        elif schema.name == "lift_fresh" and result.ndim and result.numel() <= LONGEST_LITERAL:
            values = result.flatten().tolist()
            if values != list(range(len(values))) and not result.is_complex():
                self.numbers += values

    def _correct(self, site: int, kind: SiteKind, first_input: Tensor, result: Any) -> Any:
        if kind is SiteKind.GROWS or kind is SiteKind.SHRINKS:
            factor = 1 / self._share if kind is SiteKind.GROWS else self._share
            if isinstance(result, tuple):  # a loss, and something for its backward
                return self._scale(result[0], factor), *result[1:]
            return self._scale(result, factor)

        if kind is SiteKind.MEAN_OF_TARGETS:
            count = result[1].to(torch.float64, copy=True)
        elif kind is SiteKind.MEAN_OF_ROWS:
            count = result.new_full((), first_input.numel(), dtype=torch.float64)
        else:
            count = result.double() * (self._share if kind is SiteKind.AVERAGE else 1)
        self.counts[site] = count
        total = self._totals.get(site)
        if total is None:
            return result
        total = to_device(total, count.device)

        if kind is SiteKind.MEAN_OF_TARGETS:
            # Autograd divides by the second result, so the gradient needs no other correction.
            mean, targets = result
            targets.copy_(total * self._share)
            return mean.copy_(mean.where(count != 0, 0) * (count / total / self._share)), targets
        if kind is SiteKind.MEAN_OF_ROWS:
            mean = result if first_input.numel() else result.zero_()
            return self._scale(mean, count / total / self._share)
        return result.copy_(total)

    def _scale(self, result: Tensor, factor: float | Tensor) -> Tensor:
        if not result.is_floating_point():
            return result.double() * factor
        self._unscaled.append((result, factor))
        return result.mul_(factor)

    def _scale_gradients(self) -> None:
        """Autograd gives a result its node only after the operator has returned it."""
        for result, factor in self._unscaled:
            if result.grad_fn is not None:
                result.grad_fn.register_prehook(
                    lambda grads, by=factor: tuple(
                        grad if grad is None else (grad * by).to(grad.dtype) for grad in grads
                    )
                )
        self._unscaled.clear()


def same_numbers(left: list[float], right: list[float]) -> bool:
    if left == right:
        return True
    return len(left) == len(right) and all(
        math.isclose(one, other, rel_tol=1e-12) or (math.isnan(one) and math.isnan(other))
        for one, other in zip(left, right, strict=True)
    )
