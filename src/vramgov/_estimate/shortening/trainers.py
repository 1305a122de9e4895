"""Shortens the epochs and the accumulation of Trainer, Lightning and Accelerate.

Their loaders shorten themselves. What is left is to bring on the evaluation and the checkpoint that
a count of steps would, and to stop once the epochs repeat.
"""

import functools
import itertools
import math
from collections.abc import Generator
from functools import partial
from typing import Any

from ..._batch.tree import tensors_in
from ..._torch import Patch
from .loop import Loop
from .loop_state import LoopState
from .shortener import Shortener
from .startup import when_imported

_ACCUMULATED = 2  # from the second batch on, the gradients are there and every batch is the same
_STEPS_BEFORE_EVALUATION = 2
_BY_EPOCH = ("BackboneFinetuning", "StochasticWeightAveraging")


def install(run: Shortener) -> None:
    when_imported("transformers.trainer", partial(_adapt_trainer, run))
    when_imported("accelerate.accelerator", partial(_adapt_accelerator, run))
    for package in "lightning.pytorch", "pytorch_lightning":
        when_imported(package, partial(_adapt_lightning, run))


class _Epochs:
    def __init__(self, run: Shortener, owner: str, count: int | None) -> None:
        self._run = run
        self.loop = Loop(run, f"{owner}'s epochs", itertools.repeat(None), count)
        self.loop.takes_batches = False
        self._rounds: Generator[Any] = self.loop.run(last_item=None)  # type: ignore[assignment]
        self._training: LoopState | None = None
        self.has_another()

    def has_another(self) -> bool:
        self._training = None
        return next(self._rounds, self) is not self

    def is_in_last_round(self) -> bool:
        """Of an epoch that is shortened. Ask after each batch of training."""
        inner = itertools.dropwhile(lambda loop: loop is not self.loop, self._run.loops)
        self._training = self._training or next(itertools.islice(inner, 1, None), None)
        return self._training is not None and self._training.is_last

    def close(self) -> None:
        self._rounds.close()


def _adapt_accelerator(run: Shortener, module: Any) -> None:
    def replace(accumulate: Any) -> Any:
        @functools.wraps(accumulate)
        def accumulate_fewer(accelerator: Any, *models: Any) -> Any:
            times = accelerator.gradient_accumulation_steps
            if times > _ACCUMULATED and accelerator.step % times == 1 and not run.is_patient:
                accelerator.step += times - _ACCUMULATED
                run.has_shortened = True
            return accumulate(accelerator, *models)

        return accumulate_fewer

    Patch(module.Accelerator, "accumulate", replace).install()


def _adapt_trainer(run: Shortener, module: Any) -> None:
    class Callback(module.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self._epochs = _Epochs(run, "the Trainer", state.num_train_epochs)
            self._first_step = state.global_step

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step - self._first_step == _STEPS_BEFORE_EVALUATION:
                control.should_evaluate |= args.eval_strategy == "steps"
                control.should_save |= args.save_strategy == "steps"
            control.should_epoch_stop |= self._epochs.is_in_last_round()

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= not self._epochs.has_another()

        def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self._epochs.close()

    def replace_train(train: Any) -> Any:
        @functools.wraps(train)
        def train_shortened(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            trainer.remove_callback(Callback)
            trainer.add_callback(Callback)
            trainer.args.eval_delay = 0
            _accumulate_fewer(run, trainer)
            return train(trainer, *args, **kwargs)

        return train_shortened

    def replace_evaluation(evaluate: Any) -> Any:
        @functools.wraps(evaluate)
        def evaluate_with_flushes(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            run.rounds_between_flushes = trainer.args.eval_accumulation_steps or math.inf
            try:
                return evaluate(trainer, *args, **kwargs)
            finally:
                run.rounds_between_flushes = math.inf

        return evaluate_with_flushes

    Patch(module.Trainer, "train", replace_train).install()
    Patch(module.Trainer, "evaluation_loop", replace_evaluation).install()


def _accumulate_fewer(run: Shortener, trainer: Any) -> None:
    """The Trainer holds all of a step's batches on the device, so those left out still count."""
    settings = trainer.args
    if (times := settings.gradient_accumulation_steps) <= _ACCUMULATED or run.is_patient:
        return
    settings.gradient_accumulation_steps, run.has_shortened = _ACCUMULATED, True
    if settings.max_steps > 0:
        settings.max_steps = math.ceil(settings.max_steps * times / _ACCUMULATED)
    take = trainer.get_batch_samples
    held: list[Any] = []

    def take_and_hold(*args: Any, **kwargs: Any) -> Any:
        batches, items = take(*args, **kwargs)
        if not held:
            tensors = tensors_in(batches[-1:]) * (times - _ACCUMULATED)
            held.extend(tensor.new_empty(tensor.shape) for tensor in tensors)
        return batches, items

    trainer.get_batch_samples = take_and_hold


def _adapt_lightning(run: Shortener, package: Any) -> None:
    class Callback(package.Callback):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, model: Any) -> None:
            count = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
            self._epochs = _Epochs(run, "Lightning", count)
            self._interval = trainer.val_check_batch
            if 1 < (trainer.check_val_every_n_epoch or 0) <= (count or math.inf):
                trainer.check_val_every_n_epoch = 1

        def on_train_epoch_start(self, trainer: Any, model: Any) -> None:
            trainer.val_check_batch = self._interval
            if trainer.accumulate_grad_batches > _ACCUMULATED and not run.is_patient:
                trainer.accumulate_grad_batches, run.has_shortened = _ACCUMULATED, True

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            if self._epochs.is_in_last_round():
                trainer.val_check_batch = 1

        def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
            if self._epochs.has_another():
                return
            trainer.should_stop, trainer.fit_loop.min_epochs = True, 0
            trainer.fit_loop.epoch_loop.min_steps = None
            for name in {type(callback).__name__ for callback in trainer.callbacks} & {*_BY_EPOCH}:
                run.add_gap(f"The epoch in which {name} starts may not have been reached.")

        def on_train_end(self, trainer: Any, model: Any) -> None:
            self._epochs.close()

    def replace(fit: Any) -> Any:
        @functools.wraps(fit)
        def fit_shortened(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            others = [other for other in trainer.callbacks if not isinstance(other, Callback)]
            trainer.callbacks = [*others, Callback()]
            return fit(trainer, *args, **kwargs)

        return fit_shortened

    Patch(package.Trainer, "fit", replace).install()
