"""Savings for the user's own loop."""

import gc
import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _arguments, _compact, _core, _memory, _torch
from ._core import Aim, DoesNotFit, InvalidInput, format_size
from ._memory.limit import Limit
from ._memory.oom import is_out_of_memory, release_frames
from ._savings import eviction
from ._savings.executor import PlanExecutor, executor_of, take_over
from ._savings.host_budget import Folder, HostBudget, read_host_budget
from ._savings.summary import Plan, describe_pass, describe_peak, list_savings, summarise
from ._telemetry.oom_report.reporter import OomReporter
from .policy import Size, read_budget

log = logging.getLogger("vramgov")
M = TypeVar("M", bound=nn.Module)

Budget = int | str | None

_PAGE_BYTES = 2 << 20
_wrappers: "weakref.WeakSet[_Wrapper]" = weakref.WeakSet()
# Weakly both ways, since an optimizer's hooks may lead to its model.
_compacted: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Optimizer]]" = (
    weakref.WeakKeyDictionary()
)


def wrap(
    model: M,
    optimizer: Optimizer | None = None,
    budget: Size | None = None,
    *,
    host_budget: Size | None = None,
    spill_dir: Folder | None = None,
    device: torch.device | str | None = None,
    compact: bool = False,
) -> M:
    """Makes `model` train within `budget` by the cheapest exact savings, in place.

    With no budget it takes those that add at most about a third to the time, and "min" takes all
    that help. Wrapping again changes the budget. See docs/wrap.md.
    """
    _arguments.check_training(model, optimizer, None, None, None)
    wanted = read_budget(budget)
    if compact and optimizer is None:
        raise InvalidInput(
            "compact=True needs the optimizer: wrap(model, optimizer, compact=True)."
        )
    wrapper = _wrapper_of(model)
    host = read_host_budget(host_budget, spill_dir)
    if wrapper is not None and host_budget is None and spill_dir is None:
        host = wrapper.host
    if (
        wrapper is not None
        and optimizer in (None, wrapper.optimizer)
        and compact <= (model in _compacted)
        and wrapper.executor.knows_every_parameter()
    ):
        wrapper.set_budget(wanted, host)
        return model
    if wrapper is not None:
        device, optimizer = device or wrapper.executor.device, optimizer or wrapper.optimizer
        unwrap(model)
    take_over(model)
    _Wrapper(model, optimizer, wanted, host, _arguments.read_device(model, device), compact)
    return model


def unwrap(model: M) -> M:
    """Takes the savings off, lifts the budget, and puts every tensor on the device."""
    if wrapper := _wrapper_of(model):
        wrapper.close()
    if model in _compacted:
        take_over(model)
        _compact.undo_compact(model, _compacted[model]())
        del _compacted[model]
    return model


def plan_of(model: nn.Module) -> Plan | None:
    """The savings that a wrapped or governed model uses; nothing before they have been planned."""
    executor = executor_of(model)
    return summarise(executor) if executor else None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _wrapper_of(model: Any) -> "_Wrapper | None":
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    executor = executor_of(model)
    return executor.owner if executor and executor.model is model else None


class _Wrapper:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        budget: Budget,
        host: _core.HostBudget,
        device: torch.device,
        compact: bool,
    ) -> None:
        self.optimizer = optimizer
        self.host, self._host_budget = host, HostBudget(device, host)
        self._memory = _memory.attach(device, may_fall_back=False)
        self._oom_reporter = OomReporter(model, optimizer, device, self._memory)
        self._inputs: list[Tensor] = []  # of the last round, without their values
        self._gauge = _core.RoomGauge(_arguments.read_policy(None))
        self._profile_scaler = _core.ProfileScaler()
        self._surveyed: set[Tensor] = set()  # the parameters that were trained then
        self._covered: list[Tensor] = []  # last found among them; tensors hash slowly
        self._without_gradient: list[Tensor] = []
        self._awaits_backward = False
        self._accumulates = False
        self._expands = False
        self._budget = budget
        self._limit = Limit(self._memory, None, stands=True)
        self._release = weakref.finalize(self, _release, self._limit)
        self._release.atexit = False
        try:
            if self._limit.outer_bytes < _core.UNLIMITED:
                gc.collect()  # a model that was dropped while wrapped has its budget until then
            room = self._room(budget)
            if compact and optimizer is not None:
                self._check_compact_floor(model, budget, device)  # rounding cannot be undone
                _compact.make_compact(model, optimizer)
                _compacted[model] = weakref.ref(optimizer)
            self.executor = executor = PlanExecutor(model, optimizer, device, self._memory)
            self._memory.adopt(
                t for one in model.parameters() for t in executor.weights.tensors_of(one)
            )
            self._check_floor(budget, self._situation(room), room)
        except BaseException:
            self._release()
            self._host_budget.close()
            raise
        executor.owner, executor.before_round = self, self._before_round
        executor.passes.on_failure = lambda error: self.explain(
            error, executor.passes.place[0], False
        )
        executor.install()
        _wrappers.add(self)
        _backward_watch.start()
        try:
            if any(one.device != device for one in model.parameters()):
                self._set_room(room)
                executor.arrive()
            self._enforce(budget, self._situation(room))
        except BaseException:
            unwrap(model)
            raise

    def set_budget(self, budget: Budget, host: _core.HostBudget) -> None:
        device, room = self.executor.device, self._room(budget)
        before, self._host_budget = self._host_budget, HostBudget(device, host)
        before.close()
        try:
            situation = self._situation(room)
            self._check_floor(budget, situation, room)
        except DoesNotFit:
            self._host_budget.close()
            self._host_budget = HostBudget(device, self.host)
            raise
        self.host = host
        self._enforce(budget, situation)

    def close(self) -> None:
        self._limit.rest(_core.UNLIMITED)
        try:
            self.executor.remove()
        except BaseException:
            self.executor.leave_device()
            self._limit.rest(self._cap_bytes(self._budget))
            raise
        _wrappers.discard(self)
        self._release()
        self._host_budget.close()
        if self._expands and not any(one._expands for one in _wrappers):
            _torch.configure_allocator("expandable_segments:False")

    @property
    def yields(self) -> bool:
        """To a governor: it is there for compact mode alone, which stays until `unwrap`."""
        return self.executor.model in _compacted and self._budget is None

    def _enforce(self, budget: Budget, situation: _core.Situation) -> None:
        executor, cap_bytes = self.executor, self._cap_bytes(budget)
        self._budget = budget
        # Tensors that come and go fragment fixed segments, and the user's loop cannot retry a step.
        if isinstance(budget, int) and executor.mover.on_gpu and not self._expands:
            is_ours = any(one._expands for one in _wrappers)
            self._expands = is_ours or not _torch.uses_expandable_segments()
            _torch.configure_allocator("expandable_segments:True")
        self._limit.rest(_core.UNLIMITED)
        if executor.planner is not None:
            self._follow(situation)
        elif self._memory.usage().allocated_bytes > cap_bytes:
            executor.leave_device()
        self._limit.rest(cap_bytes)

    def _room(self, budget: Budget) -> _core.Room:
        budget_bytes = budget if isinstance(budget, int) else _core.UNLIMITED
        return self._limit.read_room(self._gauge, budget_bytes, new_step=True)

    def _set_room(self, room: _core.Room) -> None:
        """Without a size nothing refuses the CPU's tensors, so half of the RAM is left free."""
        executor = self.executor
        is_refused = executor.mover.on_gpu or isinstance(self._budget, int)
        executor.room_bytes = room.calm_bytes if is_refused else room.calm_bytes // 2
        executor.prefers_device = self._budget != "min"

    def _cap_bytes(self, budget: Budget) -> int:
        return self._gauge.cap(budget if isinstance(budget, int) else _core.UNLIMITED)

    def _situation(self, room: _core.Room, stamp: object = None) -> _core.Situation:
        situation = self.executor.sizes.situation(room.calm_bytes, stamp)
        situation.accumulates, situation.can_retry = self._accumulates, False
        return self._profile_scaler.sized(situation, self._profile_scaler.largest_demand())

    def _check_floor(self, budget: Budget, situation: _core.Situation, room: _core.Room) -> None:
        executor = self.executor
        executor.sizes.require_room(room.ceiling_bytes)
        if not isinstance(budget, int):
            return
        if executor.planner is None:
            floor_bytes, cause = executor.sizes.floor(executor.model, situation)
        else:
            least = executor.planner.plan(situation, Aim.least)
            floor_bytes, cause = (
                least.least_room_bytes(situation.on_gpu),
                describe_peak(executor, least),
            )
        if floor_bytes > self._cap_bytes(budget):
            raise self._refusal(budget, floor_bytes, cause)

    def _check_compact_floor(self, model: nn.Module, budget: Budget, device: torch.device) -> None:
        floor_bytes = self._memory.usage().allocated_bytes + _compact.step_bytes(device)
        for one in model.parameters():
            floor_bytes += 2 * one.numel() - one.nbytes * (one.device == device)
            floor_bytes += (2 * one.numel() + _compact.state_bytes(one)) * one.requires_grad
        if isinstance(budget, int) and floor_bytes > self._cap_bytes(budget):
            raise self._refusal(budget, floor_bytes, "compact weights, gradients and state")

    def _refusal(self, budget: int, floor_bytes: int, cause: str) -> DoesNotFit:
        overhead_bytes = self._memory.supply().overhead_bytes
        context = f", with {format_size(overhead_bytes)} for the CUDA context" * bool(
            overhead_bytes
        )
        refusal = DoesNotFit(
            f"The budget of {format_size(budget)} is below the floor of at least "
            f"{format_size(floor_bytes + overhead_bytes)}{context}, which is set by {cause}. Raise "
            "the budget, or use a smaller batch."
        )
        if hasattr(self, "saver"):
            self.executor.add_host_figures(refusal)
        self._oom_reporter.explain(refusal, self._inputs, budget)
        return refusal

    def _before_round(self, inputs: list[Tensor]) -> None:
        executor, trained = self.executor, self.executor.weights.trained
        elements = sum(one.numel() for one in inputs)
        self._inputs = [torch.empty_like(one, device="meta") for one in inputs if _is_plain(one)]
        self._without_gradient = [one for one in trained if one.grad is None]
        self._awaits_backward = True
        self._accumulates |= len(self._without_gradient) < len(trained)
        is_outgrown = self._profile_scaler.is_outgrown_by(elements)
        room = self._room(self._budget)
        self._set_room(room)
        is_known = _core.are_identical(trained, self._covered) or self._surveyed.issuperset(trained)
        if is_known:
            self._covered = trained
        if executor.planner is not None and is_known and not (executor.has_changed or is_outgrown):
            self._follow(self._situation(room, (len(trained), len(self._without_gradient))))
        else:
            self._profile_scaler.surveyed(1, elements)
            self._surveyed.update(trained)
            executor.survey()
            self._drop_fixed_segments()

    def _follow(self, situation: _core.Situation) -> None:
        executor = self.executor
        assert executor.planner is not None
        aim = {None: Aim.thrifty, "min": Aim.least}.get(self._budget, Aim.fit)  # type: ignore[arg-type]
        executor.room_bytes = situation.room_bytes
        if executor.follow(executor.planner.follow(situation, aim)):
            self._drop_fixed_segments()
            log.info("New plan: %s.", list_savings(summarise(executor)) or "no savings")

    def _drop_fixed_segments(self) -> None:
        """Weights from before `wrap` leave them empty, and one small tensor would pin each."""
        if self._expands:
            torch.cuda.empty_cache()

    def after_backward(self) -> None:
        """It may have been another model's."""
        if self._awaits_backward and self._without_gradient:
            self._awaits_backward = all(one.grad is None for one in self._without_gradient)
        else:
            self._awaits_backward = False

    def after_failed_backward(self, error: BaseException) -> None:
        passes = self.executor.passes
        block, is_reached = passes.place
        if is_reached:
            self.executor.mover.synchronize()
            passes.abandon_round()
        # A plan that saves nothing has no rounds.
        if is_reached or passes.is_open or self._awaits_backward:
            self.explain(error, block if is_reached else None, True)

    def explain(self, error: BaseException, block: nn.Module | None, in_backward: bool) -> None:
        """Makes the next plan leaner, or raises `DoesNotFit` if none is and the budget is why."""
        executor, refused_bytes = self.executor, self.executor.refused_bytes()
        if not is_out_of_memory(error, refused=refused_bytes > 0):
            return
        if executor.planner is None:
            executor.note_failed_survey()
        if executor.planner is not None and executor.planner.failed():
            return
        cap_bytes = self._cap_bytes(self._budget)
        if isinstance(self._budget, int) and refused_bytes and cap_bytes <= self._limit.outer_bytes:
            self._oom_reporter.examine(error, "backward pass" if in_backward else "forward pass")
            release_frames(error)
            for one in self._without_gradient if in_backward else ():
                one.grad = None
            cause = f"{describe_pass(executor.model, block, in_backward)} on this batch"
            # A request within the cap is refused when a card's cache is in fragments.
            floor_bytes = refused_bytes if refused_bytes > cap_bytes else cap_bytes + _PAGE_BYTES
            raise self._refusal(self._budget, floor_bytes, cause) from None


def _release(limit: Limit) -> None:
    limit.close()
    if not [*_wrappers]:  # its length still counts one that is being collected
        _backward_watch.stop()
        _torch.stop_watching_data()


@contextmanager
def _explaining() -> Iterator[None]:
    """The user calls `backward`, so that is the only place where its failure can be seen."""
    wrappers = [] if _torch.in_backward() else [*_wrappers]
    try:
        yield
    except BaseException as error:
        for one in wrappers:
            one.after_failed_backward(error)
        raise
    finally:
        eviction.stop_if_idle()
    for one in wrappers:
        one.after_backward()


_backward_watch = _torch.BackwardWatch(_explaining, eviction.before_backward)
