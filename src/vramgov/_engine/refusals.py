"""Why a wrapped model does not fit, and what would."""

from itertools import chain

from .. import _core
from .._core import DoesNotFit, format_size
from .._savings.executor import PlanExecutor


def below_floor(
    room: _core.Room, needed_bytes: int, cause: str, remedies: list[str], is_measured: bool
) -> DoesNotFit:
    """`needed_bytes` is a budget. Unless it `is_measured`, the step may need more."""
    budget_binds = room.cap_bytes <= room.ceiling_bytes
    limit = f"The budget of {format_size(room.budget_bytes)}"
    if not budget_binds:
        limit = f"The {format_size(room.ceiling_bytes + room.overhead_bytes)} that can be had"
    floor = "at least " * (not is_measured) + format_size(needed_bytes)
    context = f", with {format_size(room.overhead_bytes)} for the CUDA context"
    first = "Raise the budget to " if budget_binds else "Make room for "
    first += "more than " * (not is_measured) + format_size(needed_bytes)
    refusal = DoesNotFit(
        f"{limit} is below the floor of {floor}{context * bool(room.overhead_bytes)}, which is set "
        f"by {cause}. {', or '.join(chain([first], remedies))}."
    )
    refusal.needed_bytes = needed_bytes if is_measured else None
    return refusal


def below_weights(executor: PlanExecutor, room: _core.Room) -> DoesNotFit | None:
    """If the budget is less than what can never leave the device. Any other is tried, since only
    a step shows what the job needs."""
    situation = executor.sizes.situation(room.calm_bytes)
    floor, cause = executor.sizes.floor(executor.model, situation)
    if floor.staying_bytes - situation.other_bytes + situation.slice_bytes <= room.cap_bytes:
        return None
    needed_bytes = _core.StepFloor(floor.bytes, 0, situation.on_gpu, False).budget_bytes(room)
    refusal = below_floor(room, needed_bytes, cause, [], is_measured=False)
    refusal.args = (f"{refusal} With that much, the first step measures what its batch needs.",)
    refusal.needed_bytes = needed_bytes
    return refusal
