"""The governor for Hugging Face's `Trainer` and its subclasses. See docs/frameworks.md."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from transformers import Trainer

from ._adapters.effects import Joiner
from ._adapters.guest import Guest, check_options, unsupported
from ._batch.batch import Batch, Cut
from ._core import InvalidInput
from ._torch import replaced
from .accelerate import check_engine

T = TypeVar("T", bound=Trainer)
_MARK = "_vramgov_adapter"
_METHODS = "train", "evaluation_loop", "training_step", "compute_loss", "prediction_step", "log"


def govern(trainer: T, **options: Any) -> T:
    """Makes `trainer` adapt to memory in training and evaluation, in place.

    The options are a governor's `budget`, `host_budget`, `spill_dir`, `policy`, `split`,
    `savings` and `run_dir`.
    """
    if not isinstance(trainer, Trainer):
        raise InvalidInput(f"Expected a transformers.Trainer, not a {type(trainer).__name__}.")
    check_options(options)
    check_engine(trainer.accelerator)
    arguments = trainer.args
    if arguments.n_gpu > 1:
        raise unsupported("DataParallel, which Trainer takes when one process sees several cards")
    if any(part in str(arguments.optim).lower() for part in ("lomo", "layerwise")):
        raise unsupported(f"{arguments.optim}, which steps in the backward pass")
    if arguments.auto_find_batch_size:
        raise InvalidInput("Turn auto_find_batch_size off: the governor keeps your batch size.")
    if _MARK not in vars(trainer):
        vars(trainer)[_MARK] = _Adapter(trainer)
    vars(trainer)[_MARK].options = options
    return trainer


def governor_of(trainer: Trainer) -> Guest | None:
    """While it trains or evaluates. Its `budget` may be set."""
    adapter = vars(trainer).get(_MARK)
    return adapter and adapter.guest


class _Adapter:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.options: dict[str, Any] = {}
        self.guest: Guest | None = None
        self._is_inside = False
        # Of the evaluation that is running:
        self._outputs_leave_every: int | None = None
        self._first_bytes: int | None = 0
        self._joiners = {trains: Joiner(trainer, trains) for trains in (True, False)}
        for name in _METHODS:
            method = getattr(trainer, name)
            ours = functools.partial(getattr(self, f"_{name}"), method)
            setattr(trainer, name, functools.update_wrapper(ours, method))

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """A governor that is opened within it is closed at its end."""
        outer = self.guest
        try:
            yield
        finally:
            if self.guest is not None and outer is None:
                guest, self.guest = self.guest, None
                guest.close()

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._scope():
            return train(*args, **kwargs)

    def _evaluation_loop(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = self._trainer.args
        every = arguments.eval_accumulation_steps
        with (
            replaced(self, _outputs_leave_every=every, _first_bytes=None),
            replaced(arguments, eval_accumulation_steps=every),
        ):
            return self._train(evaluate, *args, **kwargs)

    def _open(self, model: torch.nn.Module, trains: bool) -> Guest:
        if self.guest is None:
            trainer = self._trainer
            optimizer = trainer.optimizer if trains else None
            # TRL's own kernel for the output layer hides its operators.
            is_sft = any(
                one.__module__ == "trl.trainer.sft_trainer" for one in type(trainer).__mro__
            )
            self.guest = Guest(model, optimizer, trainer.accelerator.scaler, self.options, is_sft)
        return self.guest

    def _compute_loss(
        self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        wants_outputs = any(args[:1]) or kwargs.get("return_outputs")
        is_training = self._trainer.is_in_train and torch.is_grad_enabled()
        if self._is_inside or wants_outputs or not is_training:
            return compute(model, inputs, *args, **kwargs)

        def on_piece(piece: Any) -> tuple[Any, None]:
            return compute(model, piece, *args, **kwargs), None

        return self._run(self._open(model, trains=True), True, inputs, on_piece)[0]

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = step(*args, **kwargs)
        if self.guest is None and self._trainer.is_in_train:
            raise unsupported(
                "a training_step that does not ask self.compute_loss for the loss alone"
            )
        return loss

    def _prediction_step(
        self, predict: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        count = trainer._get_num_items_in_batch([inputs], trainer.args.device)

        def on_piece(piece: Any) -> tuple[Any, Any]:
            loss, *rest = predict(model, piece, *args, **kwargs)
            return loss, rest

        with self._scope(), replaced(trainer, _get_num_items_in_batch=lambda *_: count):
            guest = self._open(model, trains=False)
            if self._first_bytes is None:
                self._first_bytes = guest.allocated_bytes
            loss, rest = self._run(guest, False, inputs, on_piece)
            if self._first_bytes:  # the Trainer keeps all outputs on the device, unless told
                is_crowded = guest.is_crowded(self._first_bytes)
                trainer.args.eval_accumulation_steps = (
                    1 if is_crowded else self._outputs_leave_every
                )
        return loss, *rest

    def _run(self, guest: Guest, trains: bool, batch: Any, function: Callable[[Any], Any]) -> Any:
        """A subclass's own metrics are what it has passed through `gather_for_metrics`."""
        trainer, joiner = self._trainer, self._joiners[trains]
        accelerator, before = trainer.accelerator, _Tallies(trainer)
        gather, gathered = accelerator.gather_for_metrics, []

        def note(value: Any, *_: Any, **__: Any) -> Any:
            gathered.append(value)
            return value

        def on_piece(piece: Any) -> tuple[Any, Any]:
            before.restore()
            try:
                loss, rest = function(piece)
                return loss, (rest, [[one] for one in gathered])
            finally:
                gathered.clear()

        log = functools.partial(joiner.put_off, trainer.log)
        with replaced(self, _is_inside=True), replaced(trainer, log=log):
            with replaced(accelerator, gather_for_metrics=note):
                loss, (rest, whole) = joiner.run(guest, batch, on_piece)
            if whole and (guest.is_split or accelerator.num_processes > 1):
                # One more call, on one sample, does the bookkeeping with the whole batch's values.
                before.restore()
                values = iter(whole)
                with (
                    replaced(accelerator, gather_for_metrics=lambda *_: gather(next(values)[0])),
                    guest.without_trace(),
                    joiner.collecting(),
                ):
                    function(_first_sample(batch))
        return loss, rest

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.guest is not None and "loss" in logs and not self._is_inside:
            logs.update(self.guest.figures())
        return log(logs, *args, **kwargs)


class _Tallies:
    """A trainer's counters and tables of metrics, as they were."""

    def __init__(self, trainer: Any) -> None:
        self._attributes = attributes = vars(trainer)
        self._before = attributes.copy()
        self._tables = {
            key: _copied(one)
            for key, one in attributes.items()
            if isinstance(one, dict) and key.endswith("metrics")
        }
        self._is_touched = False

    def restore(self) -> None:
        if self._is_touched:
            before = self._before.items()
            self._attributes.update({key: one for key, one in before if type(one) in (int, float)})
            self._attributes.update({key: _copied(one) for key, one in self._tables.items()})
        self._is_touched = True


def _copied(table: Any) -> Any:
    twin = copy.copy(table)
    for key, one in table.items():
        twin[key] = _copied(one) if isinstance(one, dict) else copy.copy(one)
    return twin


def _first_sample(root: Any) -> Any:
    batch = Batch(root)
    tree = (batch if batch.obstacle else batch.part(Cut(range(1), {}))).tree
    return tree.build(tree.leaves)
