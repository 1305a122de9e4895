"""What saving and resuming need from whoever decides where a run's tensors live."""

from typing import Protocol

from torch import Tensor


class StatePlacement(Protocol):
    def spare_ram_bytes(self, peak_bytes: int) -> int:
        """The RAM that a save may take, beside a step with that peak."""

    def make_room(self, size_bytes: int) -> object:
        """Before that much optimizer state is restored."""

    def place_state(self, parameter: Tensor, state: Tensor) -> Tensor:
        """A copy of some of the optimizer's state, on the device where the parameter's belongs."""

    def hold_budget(self) -> None:
        """Sets the limit that holds between steps, for the tensors that there are now."""
