"""Parameters that live in host memory, with their gradients and optimizer state.

The parameter itself moves, so `state_dict()`, clipping and accumulation see ordinary tensors.
During a forward pass, a module's attribute gives a copy on the device instead.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _signals, _torch
from .._core import Home, InvalidInput
from .aliases import Aliases
from .mover import Mover
from .storage import LEAST_MOVED_BYTES


@dataclass(eq=False)
class WeightGroup:
    """The large parameters of one block."""

    index: int
    block: nn.Module | None  # none for all the rest, which stays on the device
    parameters: list[nn.Parameter] = field(default_factory=list)
    home: Home = Home.device
    may_move: bool = False  # false once a forward pass has written to it
    is_aliased: bool = False  # by something that could not follow it
    is_parked: bool = False  # it is on the device, and a profiled step streams it from there

    @property
    def is_movable(self) -> bool:
        return self.may_move and not self.is_aliased

    @property
    def is_copied(self) -> bool:
        """Whether a forward pass computes with copies of its parameters."""
        return self.is_parked or self.home is not Home.device


class Weights:
    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        mover: Mover,
        optimizer: Optimizer | None,
        can_step: Callable[[Tensor], bool],
        reachable: list[Tensor],
    ) -> None:
        """`reachable` are the tensors that the model's code can find."""
        self._mover = mover
        self._optimizer = optimizer
        self.moves = self._reunited_at = 0
        self.groups = [WeightGroup(0, None)]
        self.group_of: dict[Tensor, WeightGroup] = {}
        self.first = next(model.parameters(), None)
        stay = {
            weight
            for module in model.modules()
            if _must_stay(module)
            for weight in module.parameters()
        }
        self.first_owner: dict[Tensor, nn.Module] = {
            weight: block for block in reversed(blocks) for weight in block.parameters()
        }
        for module in model.modules():
            if _names_data(module):  # it may keep what it gets
                near = [module, *module.children()]
                stay.update(weight for each in near for weight in each.parameters(recurse=False))
        # A forward pass would find a view of an offloaded weight in host memory.
        viewed = {
            _torch.storage_id(tensor)
            for tensor in reachable
            if type(tensor) is Tensor and _torch.has_storage(tensor)
        }
        plain = [*filter(_is_plain, model.parameters())]
        users = Counter(map(_torch.storage_id, plain))  # weights may be tied through `.data`
        viewed.update(storage for storage, count in users.items() if count > 1)
        stay.update(weight for weight in plain if _torch.storage_id(weight) in viewed)
        for block in blocks:
            group = WeightGroup(len(self.groups), block, may_move=True)
            for weight in block.parameters():
                is_free = weight not in self.group_of and weight not in stay and _is_plain(weight)
                if is_free and (not weight.requires_grad or can_step(weight)):
                    self._add(weight, group)
            if group.parameters:
                self.groups.append(group)
        for weight in model.parameters():
            if weight not in self.group_of:
                self._add(weight, self.groups[0])

    def _add(self, parameter: nn.Parameter, group: WeightGroup) -> None:
        group.parameters.append(parameter)
        self.group_of[parameter] = group

    @property
    def trained(self) -> list[Tensor]:
        return [weight for weight in self.group_of if weight.requires_grad]

    def is_away(self, parameter: Any) -> bool:
        group = self.group_of.get(parameter)
        return group is not None and group.home is not Home.device

    def is_copied(self, parameter: Any) -> bool:
        group = self.group_of.get(parameter)
        return group is not None and group.is_copied

    def tensors_of(self, parameter: Tensor) -> Iterator[Tensor]:
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad
        yield from (
            tensor for tensor in self.state_of(parameter).values() if torch.is_tensor(tensor)
        )

    def all_tensors(self) -> Iterator[Tensor]:
        return (tensor for parameter in self.group_of for tensor in self.tensors_of(parameter))

    def resident_bytes(self) -> int:
        device, is_lower = self._mover.device, self._mover.is_lower
        return sum(
            tensor.nbytes
            for parameter in self.group_of
            for tensor in self.tensors_of(parameter)
            if tensor.layout is torch.strided and tensor.device == device and not is_lower(tensor)
        )

    def can_leave(self, group: WeightGroup, aliases: Aliases) -> bool:
        """Notes whether some alias keeps it on the device."""
        if group.may_move and group.home is Home.device:
            tensors = (tensor for weight in group.parameters for tensor in self._moving(weight))
            placed = (tensor for tensor in tensors if self._is_on_device(tensor))
            group.is_aliased = not all(map(aliases.can_follow, placed))
        return group.is_movable

    def check_aliases(self) -> None:
        aliases = Aliases(self._mover.on_gpu)
        for group in self.groups:
            self.can_leave(group, aliases)

    def settle(self, homes: list[Home]) -> None:
        """What leaves goes first, to make room, unless host memory needs room first."""
        aliases = Aliases(self._mover.on_gpu)
        moves = [
            (group, home)
            for group, home in zip(self.groups, homes, strict=True)
            if home is not group.home and (home is Home.device or self.can_leave(group, aliases))
        ]
        returning = [group for group, home in moves if home is Home.device]
        self._mover.synchronize()
        for group, home in (pair for pair in moves if pair[1] is not Home.device):
            while returning and self._mover.tier.room_bytes(0) < self._bytes_to_send(group):
                self.move_group(returning.pop(), Home.device, aliases)
            self.move_group(group, home, aliases)
        for group in returning:
            self.move_group(group, Home.device, aliases)

    def move_group(self, group: WeightGroup, home: Home, aliases: Aliases) -> None:
        if home is not Home.device:
            group.home = home  # even if only some of it has left
        for parameter in group.parameters:
            self._move(parameter, home is not Home.device, aliases)
        group.home = home

    def _bytes_to_send(self, group: WeightGroup) -> int:
        tensors = (tensor for weight in group.parameters for tensor in self.tensors_of(weight))
        return sum(tensor.nbytes for tensor in tensors if not self._mover.is_in_tier(tensor))

    def adopt_away(self) -> None:
        """Notes the groups that another executor has left offloaded."""
        aliases = Aliases(self._mover.on_gpu)
        for group in self.groups:
            if group.is_movable and all(map(self._mover.is_in_tier, group.parameters)):
                self.move_group(group, Home.streamed, aliases)

    def bring_the_rest(self) -> None:
        """To the device, where a group that is not offloaded belongs."""
        aliases = Aliases(self._mover.on_gpu)
        for group in self.groups:
            if group.home is Home.device:
                self.move_group(group, Home.device, aliases)

    def reunite_gradients(self) -> None:
        """A graph from before a parameter has moved leaves its gradient in the old place."""
        if self._reunited_at != self.moves:
            self._reunited_at = self.moves
            for parameter in self.group_of:
                if parameter.grad is not None and parameter.grad.device != parameter.device:
                    parameter.grad = self._moved(parameter.grad, self.is_away(parameter))
            self._mover.synchronize()

    def repair(self) -> None:
        """`model.to()` moves parameters, or makes new tensors for them."""
        if (
            self.first is not None
            and not self.first.is_cpu
            and self.first.device != self._mover.device
        ):
            raise InvalidInput(
                f"The model was moved to {self.first.device} while its savings were set up for "
                f"{self._mover.device}. Move it first, or pass device= to wrap or the Governor."
            )
        for group in self.groups:
            if group.home is not Home.device and not all(
                map(self._mover.is_lower, group.parameters)
            ):
                aliases = Aliases(self._mover.on_gpu)
                group.is_aliased = not all(map(aliases.can_follow, group.parameters))
                self.move_group(group, Home.device if group.is_aliased else group.home, aliases)

    def _moving(self, parameter: Tensor) -> list[Tensor]:
        """It, its gradient, and the optimizer's state of its shape."""
        tensors = (
            tensor for tensor in self.tensors_of(parameter) if tensor.shape == parameter.shape
        )
        return [*{id(tensor): tensor for tensor in tensors}.values()]

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device == self._mover.device and not self._mover.is_lower(tensor)

    def _move(self, parameter: Tensor, away: bool, aliases: Aliases) -> None:
        """All or nothing. The tensors stay the same objects, and their aliases follow."""
        mover, moves = self._mover, []
        for tensor in self._moving(parameter):
            # From another device, it leaves its aliases behind as it would in `model.to()`.
            is_ours = tensor.device == mover.device or mover.is_in_tier(tensor)
            # On the CPU an offloaded tensor can be used where it is.
            if is_ours and not (mover.on_gpu or aliases.can_follow(tensor)):
                continue
            data = _torch.data_of(tensor)
            if (copy := self._moved(data, away)) is not data:
                moves.append((tensor, copy, is_ours))
            del data  # or it would count as an alias
        mover.synchronize()
        with _signals.uninterruptible():
            for tensor, copy, is_ours in moves:
                if is_ours:
                    aliases.repoint(tensor, copy)
                else:
                    _torch.set_data(tensor, copy)
        self.moves += 1

    def _moved(self, tensor: Tensor, away: bool) -> Tensor:
        mover = self._mover
        if not away:
            return tensor if self._is_on_device(tensor) else tensor.to(mover.device, copy=True)
        if tensor.is_cpu:
            return tensor if mover.is_in_tier(tensor) else mover.copy_to_lower(tensor)
        mover.send(tensor, lower := mover.lower_like(tensor, is_lasting=True))
        return lower

    def state_of(self, parameter: Tensor) -> dict[str, Any]:
        state = self._optimizer.state.get(parameter) if self._optimizer else None
        return state if isinstance(state, dict) else {}


def _must_stay(module: nn.Module) -> bool:
    """An RNN has its own list of its weights, DataParallel checks where they are, and these
    embeddings write theirs or are sparse."""
    is_special = getattr(module, "sparse", False) is True or getattr(module, "max_norm", None)
    is_fixed = isinstance(module, nn.RNNBase | nn.DataParallel)
    return is_fixed or (bool(is_special) and hasattr(module, "weight"))


def _names_data(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "data" in code.co_names


def _is_plain(parameter: nn.Parameter) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.layout is torch.strided
        and parameter.nbytes >= LEAST_MOVED_BYTES
        and parameter.untyped_storage().nbytes() == parameter.nbytes
    )
