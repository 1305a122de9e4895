"""The governor for PyTorch Lightning. See docs/frameworks.md."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torchmetrics import Metric

from ._adapters.effects import Joiner, replaced
from ._adapters.guest import Guest, check_options, unsupported

_STEPS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


class _Skipped(BaseException):
    """`training_step` has returned nothing."""


class GovernorCallback(Callback):
    """The options are a governor's `budget`, `policy`, `split`, `savings` and `run_dir`."""

    def __init__(self, **options: Any) -> None:
        check_options(options)
        self._options = options
        self._exits = ExitStack()
        #: From the first step of `fit`, `validate`, `test` or `predict` to its end.
        self.governor: Guest | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if type(strategy) not in (SingleDeviceStrategy, DDPStrategy):
            raise unsupported(f"Lightning's {type(strategy).__name__}")
        if stage == "fit" and not pl_module.automatic_optimization:
            raise unsupported("manual optimization (use a vramgov.Governor in training_step)")
        steps = {
            name: partial(self._step, trainer, name, Joiner(name == "training_step"))
            for name in _STEPS
        }
        step_optimizer = partial(_step_after_closure, strategy.optimizer_step)
        self._exits.enter_context(replaced(strategy, **steps, optimizer_step=step_optimizer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._exits.close()
        self.governor = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self.teardown(trainer, pl_module, "")

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        every, step = vars(trainer)["log_every_n_steps"], trainer.global_step
        if self.governor is not None and every and step % every == 0 and step != self._logged:
            self._logged = step
            for logger in trainer.loggers:
                logger.log_metrics(self.governor.figures(), step - 1)

    _logged = 0

    def _open(self, trainer: Trainer) -> Guest:
        if self.governor is None:
            assert trainer.strategy.model is not None
            optimizer = trainer.optimizers[0] if trainer.state.fn == "fit" else None
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            guest = Guest(trainer.strategy.model, optimizer, scaler, self._options)
            self.governor = self._exits.enter_context(guest)  # type: ignore[assignment]
            modules = trainer.lightning_module.modules()
            self._metrics = {one: one.clone() for one in modules if isinstance(one, Metric)}
        assert self.governor is not None
        return self.governor

    def _step(self, trainer: Trainer, name: str, joiner: Joiner, batch: Any, *rest: Any) -> Any:
        module, guest, trains = (
            trainer.lightning_module,
            self._open(trainer),
            name == "training_step",
        )
        if trains and trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            guest.drop_gradients()  # which Lightning does only after the forward pass
        calls = _Calls()

        def on_piece(piece: Any) -> tuple[Any, Any]:
            calls.begin()
            with getattr(trainer.precision_plugin, _STEPS[name])():
                output = getattr(module, name)(piece, *rest)
            if trains and output is None:
                raise _Skipped
            loss = output.get("loss") if isinstance(output, Mapping) else output
            return loss if trains else None, (output, calls.end())

        try:
            with ExitStack() as stack:
                stack.enter_context(replaced(module, log=partial(calls.log, module.log)))
                for metric, twin in self._metrics.items():
                    stack.enter_context(calls.standing_in(metric, twin))
                _, (output, arguments) = joiner.run(guest, batch, on_piece)
        except _Skipped:
            return None
        calls.make(arguments)
        return output


class _Result:
    """Stands for what an earlier call returns."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Calls:
    """Of `self.log` and of metrics, which are put off until the whole batch has run."""

    def begin(self) -> None:
        self._targets: list[Callable[..., Any]] = []
        self._arguments: list[Any] = []
        self._results: dict[int, Any] = {}

    def end(self) -> list[Any]:
        arguments, self._arguments, self._results = self._arguments, [], {}
        return arguments

    def log(
        self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any
    ) -> None:
        made = (_Result(index) for index, one in self._results.items() if one is value)
        self._note(lambda it: log(name, it, *args, **kwargs), next(made, value))

    def standing_in(self, metric: Metric, twin: Metric) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._note(metric, *args, **kwargs)
            twin.reset()
            result = self._results[len(self._targets) - 1] = twin(*args, **kwargs)
            return result

        return replaced(metric, forward=forward, update=partial(self._note, metric.update))

    def _note(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._targets.append(target)
        self._arguments.append((dict(enumerate(args)), kwargs))

    def make(self, arguments: list[Any]) -> None:
        results: list[Any] = []
        for target, (args, kwargs) in zip(self._targets, arguments, strict=True):
            given = (results[it.index] if isinstance(it, _Result) else it for it in args.values())
            results.append(target(*given, **kwargs))


def _step_after_closure(
    step: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
) -> Any:
    """Savings that the closure brings in must be there when the optimizer's step begins."""
    first = [closure()]
    return step(optimizer, lambda: first.pop() if first else closure(), *args, **kwargs)
