"""A governor in a loop that a framework owns: it makes the gradients, and the framework does the
rest."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _arguments, _core, _torch
from .._batch.batch import Batch
from .._batch.tree import map_tensors
from .._core import InvalidInput
from .._distributed.choice import data_parallel_of
from .._engine.accumulated import ByParameter, deliver, scale, take
from .._engine.engine import GradientEngine
from .._engine.options import read_options
from .._engine.retry_loop import Outcome
from .._engine.whole_step import protect_step
from .._memory.transfers import to_device
from .._savings.summary import Plan
from .._split.function import loss_and_extras
from ..policy import Size

OPTIONS = ("budget", "host_budget", "spill_dir", "policy", "split", "savings", "run_dir")


def check_options(options: dict[str, Any]) -> None:
    """Now, and not when training begins."""
    if unknown := sorted(options.keys() - OPTIONS):
        raise InvalidInput(
            f"{unknown[0]} is not an option here: there are {', '.join(OPTIONS)}. The framework "
            "keeps its own schedule, clipping and checkpoints."
        )
    read_options(**{name: value for name, value in options.items() if name != "run_dir"})


def unsupported(engine: str) -> InvalidInput:
    return InvalidInput(
        f"vramgov's adapters do not support {engine}. They work on one device, and with "
        "DistributedDataParallel under torchrun; vramgov.Governor also takes FSDP2 in a loop of "
        "your own. `vramgov run` can still cap such a job's memory."
    )


class _HandOver(torch.autograd.Function):
    """A loss whose gradients have been made already, and are handed over in its backward pass."""

    @staticmethod
    def forward(context: Any, loss: Tensor, hand_over: Callable[[Tensor], None]) -> Tensor:
        context.hand_over = hand_over
        return loss.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[None, None]:
        hand_over, context.hand_over = context.hand_over, None
        if hand_over is None:
            raise InvalidInput("A governed loss allows one backward pass.")
        hand_over(factor.reshape(()))
        return None, None


class FrameworkGovernor:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        scaler: torch.amp.GradScaler | None,
        options: dict[str, Any],
    ) -> None:
        if isinstance(model, nn.DataParallel):
            raise unsupported("DataParallel")
        if any(map(_torch.is_fully_sharded, model.modules())):
            raise unsupported("FSDP")
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # beneath a framework's wrapper
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        options = options.copy()
        run_dir = options.pop("run_dir", None)
        parallel = data_parallel_of(model)
        _arguments.check_training(parallel.module, optimizer, None, self._scaler, None, False)
        read = read_options(**options)
        self._is_vouched = read.split == "always"
        self._engine = GradientEngine(parallel, optimizer, self._scaler, read)
        self._engine.gradients.are_lent = True
        self._engine.telemetry.open(run_dir, self.device)
        self._update = self._engine.new_update(optimizer, None) if optimizer else None
        self._hooks = self._update.follow_steps_of_others() if self._update else []
        self._unprotect_step = protect_step(optimizer)
        #: The batches whose gradients it has made.
        self.steps = 0
        #: Whether the user's own code starts the backward pass, and so may weigh each rank's loss
        #: differently. The ranks' gradients are then averaged only in that pass.
        self.user_runs_backward = False
        #: How many samples the framework puts in a batch, if that is known.
        self.batch_size = 0
        self._has_rows_for_each_sample = False
        self._before_loss = ExitStack()
        self.infers_before_loss = False
        # Since the figures were last asked for: sizes, micro-batches and whether with savings.
        self._seen: set[tuple[int, int, bool]] = set()
        self._peak_bytes = 0

    @property
    def device(self) -> torch.device:
        return self._engine.device

    @property
    def plan(self) -> Plan | None:
        """The savings in use; nothing while splitting is enough."""
        return self._engine.plan

    @property
    def budget(self) -> int | str | None:
        return self._engine.budget.value

    @budget.setter
    def budget(self, value: Size | None) -> None:
        self._engine.set_budget(value)

    @contextmanager
    def before_loss(self) -> Iterator[None]:
        """Keeps passes without gradients within the budget, as when a trainer generates."""
        modules = {*self._engine.model.modules()}

        def on_call(module: nn.Module, _: Any) -> None:
            if module in modules and not torch.is_grad_enabled():
                hook.remove()
                self.infers_before_loss = True
                self._before_loss.enter_context(self._engine.serving_inference())

        with self._before_loss:
            hook = nn.modules.module.register_module_forward_pre_hook(on_call)
            self._before_loss.callback(hook.remove)
            yield

    def loss(
        self,
        batch: Any,
        function: Callable[[Any], Any],
        weight: float,
        roots: Sequence[Any] = (),
        identity: Hashable = None,
        starts_anew: bool = False,
    ) -> tuple[Tensor | None, Any]:
        """The batch's loss and extras. The gradients are made now, for the loss times the `weight`
        that the framework is expected to give it. The loss's backward pass corrects that if need
        be, and adds them to those that are there. If it `starts_anew`, the framework clears those
        between the forward and the backward pass."""
        engine, parallel = self._engine, self._engine.parallel
        self._before_loss.close()
        if self._update is None:
            raise InvalidInput("This governor has no optimizer, so it can only map().")
        if parallel.native_feature:  # DDP's own reducer must see the framework's backward pass
            output = function(map_tensors(Tensor, partial(to_device, device=self.device), batch))
            loss, extras = loss_and_extras(output)
            return loss, extras
        fresh: ByParameter = {}
        for parameter in engine.gradients.optimized if starts_anew else ():
            parameter.grad = None
        with engine.step(batch, function, self.steps + 1, trains=True) as parts:
            self._check_rows(parts)
            gradients = engine.gradients
            # Hooks see a gradient as the framework weighs it, before the ranks average it.
            hooked = gradients.trained if _torch.gradient_hooks(gradients.trained) else []
            must_wait = engine.accumulated.set_aside(gradients.parameters) or bool(hooked)
            must_wait |= self.user_runs_backward
            must_average = parallel.is_asked_to_sync and must_wait
            parallel.defers = must_wait or not parallel.is_asked_to_sync
            gradients.defers_hooks = bool(hooked)
            try:
                outcome = engine.compute(parts, function, self._update, weight, roots, identity)
                outcome = engine.end_step(outcome, parts)
                fresh = {**take(gradients.parameters), **outcome.foreign_gradients}
            except BaseException:
                gradients.clear()
                raise
            finally:
                engine.accumulated.give_back(fresh)
        inner, gradients.inner = gradients.inner, {}
        deliver({} if starts_anew else inner)
        if outcome.loss is None:
            return None, outcome.value
        self._count(outcome)
        scaler = self._scaler
        made_for = scaler.scale(torch.full((), weight, device=self.device)) if scaler else weight

        def hand_over(factor: Tensor) -> None:
            scale(fresh, factor / made_for)
            leaves = list(fresh)
            for leaf in leaves if hooked else ():
                fresh[leaf] = _torch.run_gradient_hooks(leaf, fresh[leaf])
            deliver(fresh)
            for leaf in leaves if hooked else ():
                _torch.run_accumulation_hooks(leaf)
            if must_average:
                parallel.average()

        return _HandOver.apply(outcome.loss.detach().requires_grad_(), hand_over), outcome.value

    def map(
        self,
        batch: Any,
        function: Callable[[Any], Any],
        roots: Sequence[Any] = (),
        identity: Hashable = None,
    ) -> Any:
        engine = self._engine
        with torch.no_grad(), engine.step(batch, function, self.steps, trains=False) as parts:
            self._check_rows(parts)
            outcome = engine.compute(parts, function, roots=roots, identity=identity)
            return engine.end_step(outcome, parts).value

    def _check_rows(self, batch: Batch) -> None:
        """A last batch may be short, and a data set's one item may be a whole batch."""
        self._has_rows_for_each_sample |= batch.samples > self.batch_size > 1
        if self._has_rows_for_each_sample:
            batch.note_rows_for_each_sample(self._is_vouched)

    @property
    def allocated_bytes(self) -> int:
        return self._engine.memory.usage().allocated_bytes

    def is_crowded(self, first_bytes: int) -> bool:
        """By the outputs of an evaluation that began with so many allocated."""
        return _core.outputs_must_leave(self.allocated_bytes, first_bytes, self._engine.budget.room)

    def _count(self, outcome: Outcome) -> None:
        self.steps += 1
        has_savings = self._engine.savings.executor is not None
        self._seen.add((max(outcome.pieces), len(outcome.pieces), has_savings))
        self._peak_bytes = max(self._peak_bytes, outcome.peak_bytes)

    def figures(self) -> dict[str, float]:
        """For a framework's loggers: the extremes since it last asked, and all events so far."""
        figures: dict[str, float] = {}
        if self._seen:
            sizes, pieces, savings = zip(*self._seen, strict=True)
            figures = {
                "vramgov/micro_batch": min(sizes),
                "vramgov/pieces": max(pieces),
                "vramgov/savings": int(any(savings)),
                "vramgov/peak_gib": round(self._peak_bytes / 2**30, 3),
            }
        self._seen, self._peak_bytes = set(), 0
        events = self._engine.telemetry.events
        return figures | {"vramgov/retries": events["retry"], "vramgov/waits": events["wait"]}

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._unprotect_step()
        self._engine.close()
