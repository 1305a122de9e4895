"""The governor for Hugging Face's `Trainer` and its subclasses. See docs/frameworks.md."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from transformers import Trainer

from ._adapters.effects import Joiner, replaced
from ._adapters.guest import Guest, check_options, unsupported
from ._arguments import read_split
from ._batch import Batch, Cut
from ._core import InvalidInput
from .accelerate import check_engine

T = TypeVar("T", bound=Trainer)
_MARK = "_vramgov_adapter"


def govern(trainer: T, **options: Any) -> T:
    """Makes `trainer` adapt to memory in training and evaluation, in place.

    The options are a governor's `budget`, `policy`, `split`, `savings` and `run_dir`.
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
    # TRL's own kernel for the output layer hides its operators, so the numbers must decide.
    is_opaque = any(one.__module__ == "trl.trainer.sft_trainer" for one in type(trainer).__mro__)
    if is_opaque and read_split(options.get("split")) == ("auto", None):
        options["split"] = _by_rows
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
        self._joiners = {True: Joiner(trains=True), False: Joiner(trains=False)}
        for name in "train", "evaluation_loop", "compute_loss", "prediction_step", "log":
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

    _evaluation_loop = _train

    def _open(self, model: torch.nn.Module, trains: bool) -> Guest:
        if self.guest is None:
            optimizer = self._trainer.optimizer if trains else None
            optimizer = getattr(optimizer, "optimizer", optimizer)
            self.guest = Guest(model, optimizer, self._trainer.accelerator.scaler, self.options)
        return self.guest

    def _compute_loss(
        self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        wants_outputs = any(args[:1]) or kwargs.get("return_outputs")
        is_training = self._trainer.is_in_train and torch.is_grad_enabled()
        if self._is_inside or wants_outputs or not is_training:
            return compute(model, inputs, *args, **kwargs)
        guest = self._open(model, trains=True)
        return self._run(guest, True, inputs, lambda it: (compute(model, it, *args, **kwargs), ()))[
            0
        ]

    def _prediction_step(
        self, predict: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        count = trainer._get_num_items_in_batch([inputs], trainer.args.device)

        def on_piece(piece: Any) -> tuple[Any, Any]:
            loss, *rest = predict(model, piece, *args, **kwargs)
            return loss, rest

        with self._scope(), replaced(trainer, _get_num_items_in_batch=lambda *_: count):
            loss, rest = self._run(self._open(model, trains=False), False, inputs, on_piece)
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

        with replaced(self, _is_inside=True):
            with replaced(accelerator, gather_for_metrics=note):
                loss, (rest, whole) = joiner.run(guest, batch, on_piece)
            if whole and (joiner.was_split or accelerator.num_processes > 1):
                # One more call, on one sample, does the bookkeeping with the whole batch's values.
                before.restore()
                values = iter(whole)
                with (
                    replaced(accelerator, gather_for_metrics=lambda *_: gather(next(values)[0])),
                    guest.without_trace(),
                ):
                    function(_by_rows(batch, 1)[0])
        return loss, rest

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.guest is not None and "loss" in logs:
            logs.update(self.guest.figures())
        return log(logs, *args, **kwargs)


class _Tallies:
    """A trainer's counters and tables of metrics, as they were."""

    def __init__(self, trainer: Any) -> None:
        self._attributes = attributes = vars(trainer)
        self._numbers = {key: one for key, one in attributes.items() if type(one) in (int, float)}
        self._tables = {
            key: _copied(one)
            for key, one in attributes.items()
            if key.endswith("metrics") and isinstance(one, dict)
        }
        self._is_touched = False

    def restore(self) -> None:
        if self._is_touched:
            self._attributes.update(self._numbers)
            self._attributes.update({key: _copied(one) for key, one in self._tables.items()})
        self._is_touched = True


def _copied(table: Any) -> Any:
    twin = copy.copy(table)
    for key, one in table.items():
        twin[key] = _copied(one) if isinstance(one, dict) else copy.copy(one)
    return twin


def _by_rows(root: Any, size: int) -> list[Any]:
    batch = Batch(root)
    if batch.obstacle:
        return [batch.tree.build(batch.tree.leaves)]
    starts = range(0, batch.samples, size)
    cuts = [Cut(range(one, min(one + size, batch.samples)), {}) for one in starts]
    return [tree.build(leaves) for tree, leaves in batch.pieces(cuts)]
