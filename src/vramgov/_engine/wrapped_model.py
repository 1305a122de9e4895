"""Keeps a model within its budget in the user's own training loop."""

import gc
import logging
import weakref
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _arguments, _compact, _core, _memory, _torch
from .._core import Aim, Demand, DoesNotFit, format_size
from .._memory.limit import Limit
from .._memory.oom import is_out_of_memory, release_frames
from .._savings.host_budget import HostBudget
from .._savings.manager import SavingsManager, SavingsState
from .._savings.summary import describe_pass, describe_peak, list_savings, summarise
from .._signals import rescue_interrupts
from .._telemetry.oom_report.reporter import OomReporter
from .whole_step import protect_step

log = logging.getLogger("vramgov")

Budget = int | str | None

_PAGE_BYTES = 2 << 20
#: Models in compact mode. Weak both ways, since an optimizer's hooks may lead to its model.
compacted: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Optimizer]]" = (
    weakref.WeakKeyDictionary()
)


class WrappedModel:
    """It owns the limit, and asks the savings manager for a profile or a plan before each step."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        budget: Budget,
        host: _core.HostBudget,
        device: torch.device,
        compact: bool,
    ) -> None:
        """Raises `DoesNotFit`, and leaves the model as it was, if its weights show the need."""
        self.model, self.optimizer, self.device = model, optimizer, device
        self.host, self._host_budget = host, HostBudget(device, host)
        self._budget = budget
        self._memory = _memory.attach(device, may_fall_back=False)
        self._savings = SavingsManager(model, optimizer, device, self._memory, own_loop=True)
        self._state = SavingsState()
        self._oom_reporter = OomReporter(model, optimizer, device, self._memory)
        self._gauge = _core.RoomGauge(_arguments.read_policy(None))
        self._inputs: list[Tensor] = []  # of the last iteration, without their values
        self._without_gradient: list[Tensor] = []  # when it began
        self._awaits_backward = False
        self._spilling = ExitStack()  # open during a planned step
        self._limit = Limit(self._memory, None, stands=True)
        self._close_limit = weakref.finalize(self, self._limit.close)
        self._close_limit.atexit = False
        try:
            if self._limit.outer_bytes < _core.UNLIMITED:
                gc.collect()  # a model that was dropped while wrapped has its budget until then
            room = self._read_room(budget)
            if compact and optimizer is not None:
                self._check_compact_floor(budget)  # rounding cannot be undone
                _compact.make_compact(model, optimizer)
                compacted[model] = weakref.ref(optimizer)
            self.executor = self._savings.prepare()
            self._memory.adopt(self.executor.weights.all_tensors())
            self._check_floor(budget, room)
        except BaseException:
            self._close_limit()
            self._host_budget.close()
            raise
        self._savings.engage().set_owner(self)
        self._unprotect_step = protect_step(optimizer)

    def start(self) -> None:
        """Brings the model to its device, and puts the budget into force."""
        room = self._read_room(self._budget)
        if any(_torch.true_device(weight) != self.device for weight in self.model.parameters()):
            self._savings.arrive(self._profiling_room_bytes(room), self._aim)
        self._enforce(self._budget, room)

    def set_budget(self, budget: Budget, host: _core.HostBudget) -> None:
        self._spilling.close()
        if self._state.profile and self._state.profile.is_partial and budget != self._budget:
            self._state.profile = None
        room = self._read_room(budget)
        before, self._host_budget = self._host_budget, HostBudget(self.device, host)
        before.close()
        try:
            self._check_floor(budget, room)
        except DoesNotFit:
            self._host_budget.close()
            self._host_budget = HostBudget(self.device, self.host)
            raise
        self.host = host
        self._enforce(budget, room)

    def close(self) -> None:
        self._spilling.close()
        with self._limit.lifted():
            try:
                self.executor.remove()
            except BaseException:
                self._savings.leave_device(self._state)
                raise
        self._unprotect_step()
        self._close_limit()
        self._host_budget.close()
        self._savings.segments.close()

    @property
    def yields_to_governor(self) -> bool:
        """It is there for compact mode alone, which stays until `unwrap`."""
        return self.model in compacted and self._budget is None

    def before_iteration(self, inputs: list[Tensor]) -> None:
        rescue_interrupts()
        state, trained = self._state, self.executor.weights.trained
        self._inputs = [torch.empty_like(t, device="meta") for t in inputs if _is_plain(t)]
        self._without_gradient = [parameter for parameter in trained if parameter.grad is None]
        self._awaits_backward = True
        state.accumulates |= len(self._without_gradient) < len(trained)
        elements = sum(tensor.numel() for tensor in inputs)
        room = self._read_room(self._budget)
        demand = Demand(1, elements, 0, self._profiling_room_bytes(room))
        self._spilling.close()
        if not self._savings.needs_profile(state, demand):
            self._follow(room)
        if self._savings.needs_profile(state, demand):  # the plan may have shown it
            state.profile = None
            self._savings.begin_profile(state, demand, self._aim, samples=1)
        else:
            self._allow_spilling(room)

    def after_backward(self) -> None:
        """The pass may have been another model's, so this looks at the gradients."""
        missing = self._without_gradient
        self._awaits_backward &= bool(missing) and all(weight.grad is None for weight in missing)
        if not self._awaits_backward:
            self._spilling.close()

    @property
    def awaits_backward(self) -> bool:
        return self._awaits_backward

    def on_failure(self, error: BaseException, block: nn.Module | None, in_backward: bool) -> None:
        """Makes the next plan leaner, or raises `DoesNotFit` if none is and the budget is why."""
        refused_bytes = self.executor.refused_bytes()
        self._spilling.close()
        if not is_out_of_memory(error, refused=refused_bytes > 0):
            return
        if self._state.profile is None:
            self._savings.note_failed_profile()
        if self._savings.tighten(self._state):
            return
        cap_bytes = self._cap_bytes(self._budget)
        if isinstance(self._budget, int) and refused_bytes and cap_bytes <= self._limit.outer_bytes:
            self._oom_reporter.examine(error, "backward pass" if in_backward else "forward pass")
            release_frames(error)
            for parameter in self._without_gradient if in_backward else ():
                parameter.grad = None
            cause = f"{describe_pass(self.model, block, in_backward)} on this batch"
            # A request within the cap is refused when the GPU's cache is fragmented.
            floor_bytes = refused_bytes if refused_bytes > cap_bytes else cap_bytes + _PAGE_BYTES
            raise self._refusal(self._budget, floor_bytes, cause) from None

    @property
    def _aim(self) -> Aim:
        if isinstance(self._budget, int):
            return Aim.fit
        return Aim.thrifty if self._budget is None else Aim.least

    def _enforce(self, budget: Budget, room: _core.Room) -> None:
        self._budget, cap_bytes = budget, self._cap_bytes(budget)
        if isinstance(budget, int):
            self._savings.segments.turn_on()
        with self._limit.lifted():
            if self._state.profile is not None:
                self._follow(room)
            elif self._memory.usage().allocated_bytes > cap_bytes:
                self._savings.leave_device(self._state)
        if self._state.profile is None:
            self._savings.tile_until_profiled(_demand(room), self._aim)
        self._limit.rest(cap_bytes)

    def _follow(self, room: _core.Room) -> None:
        if self._savings.follow(self._state, _demand(room), self._aim, even_if_short=True):
            log.info("New plan: %s.", list_savings(summarise(self.executor)) or "no savings")

    def _allow_spilling(self, room: _core.Room) -> None:
        """A planned step cannot be run again, so what it needs beyond its plan spills."""
        cap_bytes = self._cap_bytes(self._budget)
        if self.device.type == "cuda" or cap_bytes < _core.UNLIMITED:
            self._spilling.callback(self._note_spill, self._memory.usage().peak_spilled_bytes)
            self._spilling.enter_context(self._limit.scope(cap_bytes))
            self._limit.allow_spill(min(self._limit.spill_room_bytes(), room.ceiling_bytes))

    def _note_spill(self, earlier_peak_bytes: int) -> None:
        if (peak_bytes := self._memory.usage().peak_spilled_bytes) > earlier_peak_bytes:
            log.info("A step outgrew its plan, and %s spilled.", format_size(peak_bytes))
            self._savings.tighten(self._state)
            self._memory.release_cache()
            self._memory.restart_peak()

    def _read_room(self, budget: Budget) -> _core.Room:
        return self._limit.read_room(self._gauge, _size_bytes(budget), new_step=True)

    def _cap_bytes(self, budget: Budget) -> int:
        return self._gauge.cap(_size_bytes(budget))

    def _profiling_room_bytes(self, room: _core.Room) -> int:
        """Without a size nothing refuses the CPU's tensors, so half of the RAM is left free."""
        is_limited = self.device.type == "cuda" or isinstance(self._budget, int)
        return room.calm_bytes if is_limited else room.calm_bytes // 2

    def _check_floor(self, budget: Budget, room: _core.Room) -> None:
        self._savings.require_room(room.ceiling_bytes)
        if not isinstance(budget, int):
            return
        situation, profile = (
            self._savings.situation(self._state, _demand(room)),
            self._state.profile,
        )
        if profile is None or self._savings.could_tile_more(room.calm_bytes):
            floor_bytes, cause = self.executor.sizes.floor(self.model, situation)
        else:
            least = profile.planner.plan(situation, Aim.least)
            floor_bytes = least.least_room_bytes(situation.on_gpu)
            cause = describe_peak(self.model, profile, least)
        if floor_bytes > self._cap_bytes(budget):
            raise self._refusal(budget, floor_bytes, cause)

    def _check_compact_floor(self, budget: Budget) -> None:
        floor_bytes = self._memory.usage().allocated_bytes + _compact.step_bytes(
            self.device, self.model.parameters()
        )
        for weight in self.model.parameters():
            narrow_bytes = 2 * weight.numel()
            floor_bytes += narrow_bytes - weight.nbytes * (
                _torch.true_device(weight) == self.device
            )
            floor_bytes += (narrow_bytes + _compact.state_bytes(weight)) * weight.requires_grad
        if isinstance(budget, int) and floor_bytes > self._cap_bytes(budget):
            raise self._refusal(budget, floor_bytes, "compact weights, gradients and state")

    def _refusal(self, budget: int, floor_bytes: int, cause: str) -> DoesNotFit:
        overhead_bytes = self._memory.supply().overhead_bytes
        context = f", with {format_size(overhead_bytes)} for the CUDA context"
        refusal = DoesNotFit(
            f"The budget of {format_size(budget)} is below the floor of at least "
            f"{format_size(floor_bytes + overhead_bytes)}{context * bool(overhead_bytes)}, which "
            f"is set by {cause}. Raise the budget, or use a smaller batch."
        )
        if hasattr(self, "executor"):
            self.executor.add_host_figures(refusal)
            self.executor.add_obstacle_to_tiles(refusal)
        self._oom_reporter.explain(refusal, self._inputs, budget)
        return refusal


def _size_bytes(budget: Budget) -> int:
    return budget if isinstance(budget, int) else _core.UNLIMITED


def _demand(room: _core.Room) -> Demand:
    """The manager plans the user's loop for the largest batch that it has seen."""
    return Demand(1, 1, 0, room.calm_bytes)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
