"""Runs torch's RNNs a few sequences at a time. On a GPU all layers and steps are one operator."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core, _torch
from ..._state import GeneratorState
from .operator_tiles import OperatorTiles, is_plain
from .run import TileFunction, Tiling, run_in_tiles

_FUNCTIONS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
#: Saved for each token, layer and direction, or at work in the backward pass. An LSTM has the most.
_VECTORS = 10


class _Options(NamedTuple):
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool


class RecurrentTiles(OperatorTiles):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = func in _FUNCTIONS and not kwargs and self.applies() and is_plain(args[0])
        outputs = self._in_tiles(func, args) if is_ours else None
        return outputs or func(*args, **kwargs or {})

    def _in_tiles(self, func: Any, args: Any) -> tuple[Tensor, ...] | None:
        is_packed = isinstance(args[3], list | tuple)
        inputs, (state, weights, *settings) = args[0], args[1 + is_packed :][:7]
        states = [*state] if func is torch.lstm else [state]
        options, axis = _Options(*settings), 1 if is_packed or not args[8] else 0
        samples, directions = states[0].shape[1], 1 + options.is_bidirectional
        token_bytes = directions * states[-1].shape[2] * inputs.itemsize
        tokens = inputs.shape[:-1].numel()
        places = len(args[1]) * samples if is_packed else tokens
        tiles = self.count_tiles(
            tokens * token_bytes * (_VECTORS * options.layers),
            places * (2 * inputs.shape[-1] * inputs.itemsize + 3 * token_bytes),
        )
        if not (sizes := _core.tile_sizes(samples, -(-samples // tiles)) if tiles else []):
            return None
        sources = [inputs]
        if is_packed:
            mask = torch.arange(samples, device="cpu") < args[1][:, None]
            sources = [_padded(inputs, mask), mask]
        state_axes = [1] * len(states)
        input_axes = [*[axis] * len(sources), *state_axes, *[None] * len(weights)]
        function = _Recurrence(func, options, is_packed, axis == 0, len(states), inputs.device)
        tiling = Tiling(sizes, input_axes, [axis, *state_axes])
        outputs, *states = run_in_tiles(function, [*sources, *states, *weights], tiling)
        return _packed(outputs, sources[1]) if is_packed else outputs, *states


class _Recurrence(TileFunction):
    """Its tensors are the padded input, its mask if it was packed, the states and the weights."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: _Options,
        is_packed: bool,
        is_batch_first: bool,
        states: int,
        device: torch.device,
    ) -> None:
        self._function, self._options, self._states = function, options, states
        self._is_packed, self._is_batch_first = is_packed, is_batch_first
        self._autocast = _torch.Autocast(device)
        generators = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._draws = GeneratorState([torch.default_generator, *generators])

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        values, options = tensors[0], self._options
        mask, rest = (tensors[1], tensors[2:]) if self._is_packed else (None, tensors[1:])
        states, weights = rest[: self._states], rest[self._states :]
        values = values if mask is None else _packed(values, mask)
        # cuDNN's own dropout could not be repeated, so then the layers run one by one.
        runs = options.layers if options.dropout and options.is_training else 1
        options, count = options._replace(layers=options.layers // runs, dropout=0.0), len(weights)
        last_states = []
        for run in range(runs):
            values = torch.dropout(values, self._options.dropout, True) if run else values
            first = [state.chunk(runs)[run] for state in states]
            own = weights[run * count // runs : (run + 1) * count // runs]
            values, *last = self._layers(values, mask, first, own, options)
            last_states.append(last)
        values = values if mask is None else _padded(values, mask)
        return values, *map(torch.cat, zip(*last_states, strict=True))

    def _layers(
        self,
        values: Tensor,
        mask: Tensor | None,
        states: list[Tensor],
        weights: list[Tensor],
        options: _Options,
    ) -> Any:
        state = states if len(states) > 1 else states[0]
        with self._autocast.applied(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            if mask is None:
                return self._function(values, state, weights, *options, self._is_batch_first)
            batch_sizes = mask.sum(1)
            return self._function(values, batch_sizes[batch_sizes > 0], state, weights, *options)

    @contextmanager
    def again(self) -> Iterator[None]:
        now = GeneratorState(self._draws.generators)
        self._draws.restore()
        try:
            yield
        finally:
            now.restore()


def _packed(padded: Tensor, mask: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, mask.flatten().nonzero()[:, 0].to(padded.device))


def _padded(packed: Tensor, mask: Tensor) -> Tensor:
    """The padding repeats real rows, and nothing reads it."""
    places = mask.flatten().cumsum(0) - 1
    return packed.index_select(0, places.to(packed.device)).view(*mask.shape, -1)
